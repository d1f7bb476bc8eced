local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local ty = require("tycho")

local function run(source)
  local output, status = shell.lua(source)
  assert.equal(0, status, output)
  return output
end

describe("under LuaJIT", function()
  it("sets no global, and loads submodules on first use", function()
    local output = run([[
      setmetatable(_G, { __newindex = function(_, name) error("set the global " .. name) end })
      local ty = require("tycho")
      assert(not package.loaded["tycho.nn"] and not package.loaded["tycho.data"])
      assert(#require("tycho.help.members").public() > 500)
      io.write("clean")]])
    assert.equal("clean", output)
  end)

  it("collects, raises errors and calls hooks from inside a hot loop", function()
    local x = ty.ones({ 1 }, { requires_grad = true })
    local total, errors, calls = 0, 0, 0
    local function count()
      calls = calls + 1
    end
    for i = 1, 20000 do
      total = total + math.sqrt(i * i)
      if i % 100 == 0 then
        ty.empty({ 2 ^ 20 })
        errors = errors + (pcall(x.size, x, 2) and 0 or 1)
        local y = x * 2
        y:register_hook(count)
        y:backward()
      end
    end
    assert.same({ 20000 * 20001 / 2, 200, 200 }, { total, errors, calls })
  end)

  it("takes 10,000 different Lua functions, and lets go of them", function()
    local x, alive = ty.ones({ 1 }, { requires_grad = true }), setmetatable({}, { __mode = "k" })
    for i = 1, 10000 do
      local function scale(grad)
        return grad * (i % 2)
      end
      local y = ty.custom_op({
        forward = function(_, value)
          return value
        end,
        backward = function(_, grad)
          return scale(grad)
        end,
      })(x)
      alive[scale] = true
      y:register_hook(scale)
      y:backward()
    end
    assert.equal(5000, x.grad:item())
    jit.flush() -- a trace keeps the functions that it saw
    for _ = 1, 3 do
      collectgarbage()
      x:neg()
    end
    assert.is_nil(next(alive))
  end)

  it("frees an intermediate tensor whose hook refers to it, once backward has run", function()
    local x, alive = ty.ones({ 1 }, { requires_grad = true }), setmetatable({}, { __mode = "k" })
    do
      local y = x * 2
      alive[y] = true
      y:register_hook(function(grad)
        return grad * y
      end)
      y:backward()
    end
    collectgarbage()
    collectgarbage()
    assert.equal(4, x.grad:item())
    assert.is_nil(next(alive))
  end)

  it("frees a dropped model, whose hooks and optimiser refer to it", function()
    local function collect_all()
      jit.flush() -- compiled code keeps the closures that it calls, and what LuaJIT compiles differs between runs
      for _ = 1, 4 do
        collectgarbage()
        ty.ones(1):free()
      end
      return ty.memory_stats().live
    end
    local before = collect_all()
    local function train()
      local model = ty.nn.Sequential(ty.nn.Linear(64, 64))
      model.opt = ty.optim.Adam(model:parameters())
      model.schedule = ty.optim.lr_scheduler.StepLR(model.opt, 1)
      model:register_forward_hook(function(_, _, y)
        model.latest = y
      end)
      model(ty.ones(64)):sum():backward()
      model.opt:step()
    end
    train()
    assert.equal(before, collect_all())
  end)

  it("keeps the memory of a raw pointer, and the library, through collections", function()
    local output = run([[
      local x = require("tycho").full({ 2 ^ 20 }, 7)
      local pointer, y = x:data_ptr(), x + 1
      for name in pairs(package.loaded) do
        if name:find("^tycho") then package.loaded[name] = nil end
      end
      x = nil
      for _ = 1, 8 do
        collectgarbage()
        y:new_zeros(2 ^ 20)
      end
      print(pointer[2 ^ 20 - 1], y:max():item())]])
    assert.equal("7\t8\n", output)
  end)

  it("gives a pointer of each dtype's type, to the first element of a view", function()
    for _, dtype in ipairs({ "float32", "float64", "int64", "int32", "int16", "int8", "uint8" }) do
      local x = ty.zeros({ 2, 3 }, { dtype = dtype })
      x[2]:data_ptr()[1] = 5
      assert.same({ { 0, 0, 0 }, { 0, 5, 0 } }, x:totable())
    end
  end)

  it("notices that backward needs what a raw pointer may have changed", function()
    local x = ty.ones({ 2 }, { requires_grad = true })
    local y = x:exp()
    y:data_ptr()[0] = 0
    expect.error(function()
      y:sum():backward()
    end, "changed in place")
  end)

  it("compares a tensor with anything but another single number without an error", function()
    local x, null = ty.tensor(3), require("ffi").cast("void *", 0)
    for _, other in ipairs({ false, 3, "3", {}, io.stdout, ty.ones(2), ty.Generator(), null }) do
      assert.is_false(x == other)
      assert.is_true(other ~= x)
    end
    assert.is_false(x == nil)
    assert.is_true(x == x)
    expect.error(function()
      assert(x < x)
    end, "x:lt(y)", "item()")
  end)

  it("takes -0 as a whole number in subscripts, counts, factors and seeds", function()
    local zero, x = math.ceil(-0.5), ty.range(1, 3)
    assert.same({ 0 }, x[{ { 1, zero } }].shape)
    assert.same({ 0 }, x:repeat_interleave(zero).shape)
    assert.same({ 1, 2, 3 }, x:index_add(1, x, x, { alpha = zero }):totable())
    assert.equal(0, ty.Generator():manual_seed(zero):initial_seed())
  end)

  it("refuses lists whose later numbers the first item's dtype would change", function()
    for _, mixed in ipairs({ { true, 2 }, { 1LL, 2.5 } }) do
      expect.error(function()
        ty.tensor(mixed)
      end, "dtype")
      assert.equal(mixed[2], ty.tensor(mixed, { dtype = "float32" })[2]:item())
    end
    assert.same({ true, false }, ty.tensor({ true, 0 }):totable())
    assert.same({ 1, 2 }, ty.tensor({ 1LL, 2.5 }, { dtype = "int64" }):totable())
  end)

  it("takes -0 as a whole number in lists and ranges", function()
    local zero = math.ceil(-0.5)
    assert.same({ 0, 2 }, ty.zeros({ zero, 2 }).shape)
    assert.same({ 0 }, ty.zeros(zero).shape)
    assert.same({ 2 }, ty.ones(3):pad({ zero, -1 }).shape)
    assert.same({ "int64", { 0, 1 } }, { ty.range(zero, 1).dtype, ty.arange(zero, 2):totable() })
  end)

  it("reads any NaN as a number", function()
    local x = ty.zeros({ 3 }, { dtype = "float64" })
    require("ffi").fill(x:data_ptr(), 24, 0xFF)
    for _, value in ipairs({ x[1]:item(), x:totable()[2], x:float():sum():item() }) do
      assert.is_true(type(value) == "number" and value ~= value)
    end
  end)

  it("survives finalizers that use tensors, also while the state closes", function()
    local output = run([[
      local function later(fn) local proxy = newproxy(true); getmetatable(proxy).__gc = fn; return proxy end
      _G.first = later(function() pcall(package.loaded.tycho.no_grad, package.loaded.tycho.ones, 2) end)
      local ty = require("tycho")
      local x, sum = ty.ones(3), 0
      for _ = 1, 200 do
        later(function() local six = (x * 2):sum():item(); sum = sum + six; pcall(x.size, x, 9) end)
        assert(ty.ones(2 ^ 20):add(1)[1]:item() == 2)
      end
      collectgarbage()
      print(sum)
      _G.last = later(function() pcall(function() return (x + 1):sum():item() end) end)]])
    assert.equal("1200\n", output)
  end)
end)

devices.each("integers", function(device)
  local folder = shell.folder()

  it("stay exact beyond 2^53 through a copy, a file and printing", function()
    local big = require("ffi").new("int64_t", 2 ^ 53) + 1
    local x = ty.tensor({ big, -big, 1 }, { device = device })
    ty.save(folder .. "/big.safetensors", x:clone())
    local loaded = ty.load(folder .. "/big.safetensors")
    assert.is_true(loaded[1]:item() == big and loaded:totable()[2] == -big)
    assert.matches("{ 9007199254740993, -9007199254740993,", tostring(x), 1, true)
  end)

  it("are Lua numbers wherever they are exact", function()
    local x = ty.range(1, 3, { device = device })
    for _, count in ipairs({ #x, x:size(1), x.shape[1], x:numel(), x[3]:item(), x:argmax():item() }) do
      assert.equal("third", ({ "first", "second", "third" })[count])
    end
  end)
end)

devices.each("two Lua states on two threads", function(device)
  local folder = shell.folder()

  it("train side by side with their own modes, seeds and errors, and close", function()
    local script = shell.write(
      folder .. "/train.lua",
      ([[
      local ty, number, device = require("tycho"), ..., %q
      local nn, F = ty.nn, ty.nn.functional
      ty.manual_seed(number)
      local model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.ReLU(), nn.Linear(64, 3)):to(device)
      local opt, loss = ty.optim.AdamW(model:parameters()), nil
      local draw = ty.compile(function() return ty.randn({ 16, 8 }, { device = device }):tanh() end)
      model[1].weight:register_hook(function(grad) return grad * number end)
      for _ = 1, 200 do
        local x = draw()
        opt:zero_grad()
        loss = F.cross_entropy(model(x), x[{ {}, { 1, 3 } }]:argmax(2))
        loss:backward()
        opt:step()
        assert(not ty.no_grad(model, x).requires_grad)
        assert(select(2, pcall(x.sum, x, 10 + number)):find("dimension " .. 10 + number))
        ty.empty({ 2 ^ 18 }, { device = device })
      end
      return ("%%.9g"):format(loss:item())]]):format(device)
    )
    local alone = run(("for i = 1, 4 do print(loadfile(%q)(i)) end"):format(script))
    assert.same({ alone, 0 }, { shell.run("luajit spec/core/two_states.lua " .. shell.quote(script)) })
  end)
end)
