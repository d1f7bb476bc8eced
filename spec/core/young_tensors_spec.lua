local ffi = require("ffi")
local shell = require("spec.support.shell")
local ty = require("tycho")

local MiB = 2 ^ 20

-- Each of these finds the last one's block taken, and so looks for dead tensors.
local function scan()
  for _ = 1, 2 do
    ty.empty({ math.ceil(math.max(MiB, ty.memory_stats("cpu").live / 32) / 4) })
  end
end

local function start_afresh()
  collectgarbage()
  collectgarbage()
  ty.empty_cache("cpu")
  ty.reset_peak_memory_stats("cpu")
  return ty.memory_stats("cpu").live
end

-- Each makes a place for one value, as a function that sets it and one that gets it.
local places = {}

local function field_of(container, key)
  return function(value)
    container[key] = value
  end, function()
    return container[key]
  end
end

function places.array()
  return field_of({ 1, 2, 3 }, 2)
end

function places.large_table()
  return field_of({ unpack({ ("x"):rep(3000):byte(1, -1) }) }, "field")
end

function places.key()
  local set = {}
  return function(value)
    set[next(set) or 0] = nil
    set[value] = true
  end, function()
    return (next(set))
  end
end

function places.weak_tables_strong_side()
  return field_of(setmetatable({}, { __mode = "k" }), "field")
end

function places.table_that_was_weak()
  local container = setmetatable({}, { __mode = "v" })
  return function(value)
    setmetatable(container, nil)[1] = value
  end, function()
    return container[1]
  end
end

function places.closed_upvalue()
  local held
  return function(value)
    held = value
  end, function()
    return held
  end
end

-- By then, the JIT has compiled the assignments.
for name, new_place in pairs({ array = places.array, upvalue = places.closed_upvalue }) do
  places[name .. " written in a hot loop"] = function()
    local set, get = new_place()
    return function(value)
      for i = 1, 200 do
        set(i == 199 and value or i < 199 and i or get())
      end
    end,
      get
  end
end

function places.upvalue_on_a_lost_stack()
  return coroutine.wrap(function()
    local held
    coroutine.yield(function(value)
      held = value
    end, function()
      return held
    end)
  end)()
end

function places.coroutine()
  local resume = coroutine.wrap(function(held)
    while true do
      held = coroutine.yield(held) or held
    end
  end)
  return resume, resume
end

function places.metatable()
  local object = {}
  return function(value)
    setmetatable(object, { value })
  end, function()
    return getmetatable(object)[1]
  end
end

for name, new in pairs({
  ["function"] = function()
    return assert(load(""))
  end,
  userdata = newproxy,
  coroutine = function()
    return coroutine.create(print)
  end,
}) do
  places["environment of a " .. name] = function()
    local object = new()
    return function(value)
      debug.setfenv(object, { value })
    end, function()
      return debug.getfenv(object)[1]
    end
  end
end

function places.string_buffer()
  local buffer
  return function(value)
    local metatable = { value }
    buffer = require("string.buffer").new({ metatable = { metatable } })
    buffer:encode(setmetatable({}, metatable))
  end, function()
    local object = buffer:decode()
    buffer:encode(object)
    return getmetatable(object)[1]
  end
end

describe("the search for dead young tensors", function()
  it("frees none that a program can reach, as its heap changes at random", function()
    math.randomseed(1)
    local kinds, held, count = {}, {}, 0
    for name in pairs(places) do
      kinds[#kinds + 1] = name
    end
    table.sort(kinds)
    -- A tensor at the end of a chain of places.
    local function tensor_in(item)
      return item.get and tensor_in(item.get()) or item.tensor
    end
    local function new_item()
      count = count + 1
      if math.random(3) == 1 then
        return { tensor = ty.full({ 2 }, count) }
      end
      local set, get = places[kinds[math.random(#kinds)]]()
      set(new_item())
      return { set = set, get = get }
    end
    local wanted = {}
    for turn = 1, os.getenv("TYCHO_TEST_THOROUGH") and 3e5 or 3000 do
      local at, action = math.random(40), math.random(200)
      if held[at] and held[at].set and action % 2 == 0 then
        held[at].set(new_item())
      else
        held[at] = new_item()
      end
      wanted[at] = count
      if action == 1 then
        collectgarbage()
      elseif action < 8 then
        collectgarbage("step", 20 * action)
      end
      coroutine.wrap(turn % 2 == 0 and scan or os.clock)()
      at = math.random(40)
      assert(not held[at] or tensor_in(held[at]):sum():item() == 2 * wanted[at])
    end
    for at, item in pairs(held) do
      assert.equal(2 * wanted[at], tensor_in(item):sum():item())
    end
  end)

  for name, new_place in pairs(places) do
    it("spares a tensor that only this holds, young or old: " .. name:gsub("_", " "), function()
      for _, is_old in ipairs({ false, true }) do
        local set, get = new_place()
        local anchor = is_old and { set, get, unpack({ ("x"):rep(3000):byte(1, -1) }) }
        scan()
        set(ty.full({ 2 }, 7))
        scan()
        assert.same({ 7, 7 }, get():totable(), anchor)
      end
    end)
  end

  it("spares what only the metatable of a basic type holds", function()
    finally(function()
      debug.setmetatable(true, nil)
    end)
    scan()
    debug.setmetatable(true, { ty.ones(2) })
    scan()
    assert.equal(2, debug.getmetatable(true)[1]:sum():item())
  end)

  it("leaves finalizers the tensors that they hold", function()
    local sums = {}
    local function arm(make)
      local x = ty.ones(3)
      make(function()
        sums[#sums + 1] = x:sum():item()
      end)
    end
    start_afresh()
    scan()
    arm(function(finalizer)
      getmetatable(newproxy(true)).__gc = finalizer
    end)
    scan()
    arm(function(finalizer)
      ffi.gc(ffi.new("int[1]"), finalizer)
    end)
    scan()
    start_afresh()
    assert.same({ 3, 3 }, sums)
  end)

  it("spares what only a C callback or a C type's metatable holds", function()
    scan()
    local function wrap(make)
      local x = ty.ones(3)
      return make(function()
        return x:sum():item()
      end)
    end
    local callback = wrap(function(fn)
      return ffi.cast("int (*)(void)", fn)
    end)
    local Callable = wrap(function(fn)
      return ffi.metatype("struct { int unused; }", { __call = fn })
    end)
    scan()
    assert.same({ 3, 3 }, { callback(), Callable()() })
    callback:free()
  end)

  it("takes a dead tensor out of weak tables, and leaves none there freed", function()
    local values, keys = setmetatable({}, { __mode = "v" }), setmetatable({}, { __mode = "k" })
    local kept = ty.ones(2)
    start_afresh()
    scan()
    local function fill()
      values.kept, values.dead, values.wrapped = kept, ty.ones(2), { ty.ones(3) }
      keys[kept], keys[ty.ones(2)] = 1, 2
    end
    for _ = 1, 8 do -- a scan is put off while earlier ones are not paid for, and a new cycle makes all old
      fill()
      scan()
      if not values.dead then
        break
      end
    end
    assert.is_nil(values.dead)
    assert.equal(2, values.kept:sum():item())
    assert.is_true(not values.wrapped or values.wrapped[1]:sum():item() == 3)
    for key in pairs(keys) do
      assert.equal(2, key:sum():item())
    end
  end)

  for name, run in pairs({
    plain = ty.enable_grad,
    ["in ty.scope"] = ty.scope,
    ["in a coroutine"] = function(fn)
      return coroutine.wrap(fn)()
    end,
  }) do
    it("keeps a loop to its live tensors beside a large heap that it writes to: " .. name, function()
      local before = start_afresh()
      run(function()
        local samples, state = {}, {}
        for i = 1, 5e4 do
          samples[i] = { label = i }
        end
        for step = 1, 300 do
          samples[step].seen = { step }
          if step % 100 == 0 then
            samples[1], samples[step] = samples[step], samples[1]
          end
          local pair = { ty.empty({ MiB }), ty.empty({ MiB }) }
          state.last = pair[2]:view(2, -1)
        end
        assert.same({ 300, MiB }, { samples[1].seen[1], state.last:numel() })
      end)
      local peak = ty.memory_stats("cpu").peak - before
      assert.is_true(peak <= 5 * 4 * MiB, peak / MiB)
    end)
  end

  it("frees a long list of tensors that has outlived many scans", function()
    local before = start_afresh()
    local function fill_and_wait()
      local list = {}
      for i = 1, 300 do
        list[i] = ty.empty({ MiB / 16 })
      end
      for _ = 1, 100 do
        scan()
      end
      return #list
    end
    fill_and_wait()
    scan()
    assert.is_true(ty.memory_stats("cpu").live - before < 10 * MiB)
  end)

  it("gives way to full collections if it is turned off", function()
    local output = shell.run([[TYCHO_NO_YOUNG_SCAN=1 luajit -e '
      local ty = require("tycho")
      for _ = 1, 500 do ty.empty({ 2 ^ 20 }) end
      print(ty.memory_stats("cpu").peak / 2 ^ 20)']])
    assert.is_true(tonumber(output) > 12 and tonumber(output) < 200, output)
  end)

  it("leaves the collector's settings alone", function()
    local step_size = collectgarbage("setstepmul", 345)
    scan()
    assert.is_true(collectgarbage("isrunning"))
    assert.equal(345, collectgarbage("setstepmul", step_size))
  end)

  it("lets Lua go on collecting its own garbage", function()
    start_afresh()
    local start, most = collectgarbage("count"), 0
    for i = 1, 2000 do
      local _ = ("x"):rep(1e5) .. i
      scan()
      most = math.max(most, collectgarbage("count"))
    end
    assert.is_true(most < 5 * start, most / start)
  end)
end)
