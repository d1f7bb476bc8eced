-- Whatever Lua state a compiled function reads or changes, it gives the eager results; and state that it could
-- reach but does not read costs it nothing.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ffi = require("ffi")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

local function list_of(count, value)
  local list = {}
  for i = 1, count do
    list[i] = value or { i }
  end
  return list
end

local function is_replayed(step)
  return step:recording_count() == 1 and not step:explain():find("again because")
end

devices.each("a compiled function", function(device)
  local function tensor(values)
    return ty.tensor(values, { device = device })
  end

  -- `read` must give 1 until `change` is called, and 5 after.
  local function follows(read, change)
    local step = ty.compile(function(x)
      return x * read()
    end)
    for _ = 1, 6 do -- by when the guards have taken their snapshot
      assert.equal(2, step(tensor({ 2 })):item())
    end
    change()
    for _ = 1, 2 do
      assert.equal(10, step(tensor({ 2 })):item())
    end
    return step
  end

  -- Each is a chunk that sets up, then the expression to read, then the statement that changes it.
  local cases = {
    ["a long list"] = { "local t = list_of(5000, 1)", "t[4000]", "t[4000] = 5" },
    ["a list too long to guard"] = { "local t = list_of(150000, 1)", "t[140000]", "t[140000] = 5" },
    ["a list that C reads"] = { "local t = { { 1 } }", "ty.tensor(t, { device = device })", "t[1][1] = 5" },
    ["options that C reads"] = { "local t = { alpha = 1 }", "zero:add(one, t)", "t.alpha = 5" },
    ["a key that is computed"] = { "local t, n = { k1 = 1 }, 1", "t['k' .. n]", "t.k1 = 5" },
    ["a key that gsub looks up"] = {
      "local t = { k = 1 }",
      "tonumber((('(k)'):gsub('%((.)%)', t)))",
      "t.k = 5",
    },
    ["one key in place of another"] = {
      "local t = { unused = 0 }",
      "t.gain or 1",
      "t.unused, t.gain = nil, 5",
    },
    ["a metatable that comes to be hidden"] = {
      "local meta = {}; local t = setmetatable({}, meta)",
      "getmetatable(t) == meta and 1 or 5",
      "meta.__metatable = false",
    },
    ["an FFI struct"] = { "local s = ffi.new('struct { double v; }', 1)", "s.v", "s.v = 5" },
    ["a proxy's metamethod"] = {
      "local v, p = 1, newproxy(true); getmetatable(p).__index = function() return v end",
      "p.gain",
      "v = 5",
    },
    ["another metatable"] = {
      "local t = setmetatable({}, { __index = { gain = 1 } })",
      "t.gain",
      "setmetatable(t, { __index = { gain = 5 } })",
    },
    ["a coroutine"] = {
      "local v = 1; local co = coroutine.create(function() while true do coroutine.yield(v) end end)",
      "select(2, coroutine.resume(co))",
      "v = 5",
    },
    ["an iterator written in C"] = { "local digit = ('11111155'):gmatch('.')", "tonumber(digit())", "" },
    ["an iterator of Tycho's"] = {
      "local P = ty.nn.PReLU; local model = ty.nn.Sequential(P(), P(), P(), P(), P(), P(), P(5), P(5)); "
        .. "local next_one = model:named_parameters()",
      "#select(2, next_one())",
      "",
    },
    ["an optimiser as text"] = {
      "local opt = ty.optim.SGD({ ty.parameter(ty.ones(1)) }, { lr = 1 })",
      "tonumber(tostring(opt):match('lr = (%d)'))",
      "opt.lr = 5",
    },
    ["a field of a subclass"] = {
      "local Base = ty.nn.Module:extend('Base'); Base.gain = 1; local Sub = Base:extend('Sub'); local m = Sub()",
      "m.gain",
      "Sub.gain = 5",
    },
    ["a schedule's step"] = {
      "local opt = ty.optim.SGD({ ty.parameter(ty.ones(1)) }, { lr = 1 });"
        .. "local schedule = ty.optim.lr_scheduler.ExponentialLR(opt, 0.5)",
      "1 + 4 * schedule.last_epoch",
      "schedule:step()",
    },
    ["a list among an optimiser's options"] = {
      "local opt = ty.optim.Adam({ ty.parameter(ty.ones(1)) }, { betas = { 0.125, 0.5 } })",
      "8 * opt.betas[1]",
      "opt.betas[1] = 0.625",
    },
    ["a group's parameters"] = {
      "local opt = ty.optim.SGD({ ty.parameter(ty.ones(1)) }, { lr = 1 })",
      "4 * #opt.param_groups[1].params - 3",
      "table.insert(opt.param_groups[1].params, ty.parameter(ty.ones(1)))",
    },
    ["an optimiser's state_dict"] = {
      "local opt = ty.optim.SGD({ ty.parameter(ty.ones(1)) }, { lr = 1 })",
      "opt:state_dict().param_groups[1].lr",
      "opt.lr = 5",
    },
    ["a loss scaler that is turned on"] = {
      "local scaler = ty.amp.GradScaler({ init_scale = 5, enabled = false })",
      "scaler:scale(one)",
      "scaler.enabled = true",
    },
    ["a custom operator whose like it also makes"] = {
      "local function make(t) return ty.custom_op({ forward = function(_, x) return x * t[1] end,"
        .. "backward = print }) end; local t = { 1 }; local op = make(t)",
      "op(make({ 1 })(one))",
      "t[1] = 5",
    },
    ["a generator's state"] = {
      "local generator = ty.Generator(1); local first = generator:get_state()",
      "generator:get_state() == first and 1 or 5",
      "generator:manual_seed(2)",
    },
    ["a loader's epoch"] = {
      "local loader = ty.data.Loader(ty.data.TensorDataset(ty.ones(2, 1)))",
      "4 * loader.epoch - 3",
      "for _ = 1, 2 do for _ in loader:iter() do end end",
    },
    ["a field added to a standard library"] = { "", "math.spec_gain or 1", "math.spec_gain = 5" },
    ["a field added to ty"] = { "", "ty.spec_gain or 1", "ty.spec_gain = 5" },
    ["a module named like a library"] = {
      "package.loaded['debug.spec'] = { gain = 1 }",
      "require('debug.spec').gain",
      "package.loaded['debug.spec'].gain = 5",
    },
    ["the environment"] = {
      "pcall(ffi.cdef, 'int putenv(const char *);'); ffi.C.putenv('TYCHO_SPEC_GAIN=1')",
      "tonumber(os.getenv('TYCHO_SPEC_GAIN'))",
      "ffi.C.putenv('TYCHO_SPEC_GAIN=5')",
    },
    ["a hot function"] = {
      "local t = { { 1 } }; local function get() local v for _ = 1, 500 do v = t[1][1] end return v end;"
        .. "for _ = 1, 500 do get() end",
      "get()",
      "t[1][1] = 5",
    },
  }
  for name, case in pairs(cases) do
    it("follows " .. name, function()
      finally(function()
        ty.spec_gain, package.loaded["debug.spec"] = nil, nil
        rawset(math, "spec_gain", nil)
        ffi.cdef("int unsetenv(const char *);")
        ffi.C.unsetenv("TYCHO_SPEC_GAIN")
      end)
      local source = "local ty, ffi, list_of, device, zero, one = ...; %s; return function() return %s end, "
        .. "function() %s end"
      local chunk = assert(loadstring((source:format(unpack(case)):gsub("; ;", ";"))))
      follows(chunk(ty, ffi, list_of, device, tensor({ 0 }), tensor({ 1 })))
    end)
  end

  it("follows a function of Tycho's that is replaced", function()
    local model, linear = nn.Linear(1, 1):to(device), F.linear
    finally(function()
      F.linear = linear
    end)
    local step = ty.compile(model)
    step(tensor({ 1 }))
    function F.linear(x)
      return x * 7
    end
    assert.equal(model(tensor({ 1 })):item(), step(tensor({ 1 })):item())
  end)

  it("is replayed beside data that it does not read, and still sees eval()", function()
    local app =
      { corpus = list_of(150000), position = 0, buffer = ffi.new("int[4]"), model = nn.Dropout(0.5) }
    app.model.vocabulary, app.thread = list_of(150000, 0), coroutine.create(print)
    local step, x =
      ty.compile(function(x)
        return app.model(x)
      end), ty.ones({ 100 }, { device = device })
    for _ = 1, 20 do
      assert.is_true(step(x):eq(0):any():item())
      app.position = app.position + 1
    end
    assert.is_true(is_replayed(step), step:explain())
    app.model:eval()
    assert.is_true(step(x):equal(x))
  end)

  it("is replayed though it makes closures, coroutines and tables of its own", function()
    local step = ty.compile(function(x)
      local total = 0
      for word in ("1 2"):gmatch("%d") do
        local terms = coroutine.wrap(function()
          coroutine.yield({ x * tonumber(word) })
        end)
        total = total + terms()[1]
      end
      return total
    end)
    for i = 1, 3 do
      assert.equal(3 * i, step(tensor({ i })):item())
    end
    assert.is_true(is_replayed(step), step:explain())
  end)

  it("can use an argument as a key, or compare it", function()
    local a, b, c, batch = tensor({ 1 }), tensor({ 1 }), tensor({ 1 }), { tensor({ 1 }) }
    local gains = { [a] = 2, [batch] = 100 }
    local step = ty.compile(function(x, list)
      return x * (gains[x] or rawequal(x, b) and 3 or 1) + list[1] * (gains[list] or 10)
    end)
    for _ = 1, 2 do
      for i, x in ipairs({ c, a, b, tensor({ 1 }) }) do
        assert.equal(({ 11, 12, 13, 11 })[i], step(x, { tensor({ 1 }) }):item())
        assert.equal(({ 101, 102, 103, 101 })[i], step(x, batch):item())
      end
    end
  end)

  it("sees where an argument lies in its storage, and whether it is a buffer", function()
    local whole = tensor({ 1, 2, 3, 4, 5 })
    local step = ty.compile(function(x)
      return x:as_strided({ 1 }, { 1 }, 2) + 10 * x:storage_offset() + (ty.is_buffer(x) and 100 or 0)
    end)
    for first = 1, 3 do
      assert.equal(10 * first - 7, step(whole:narrow(1, first, 3)):item())
    end
    assert.equal(103, step(ty.buffer(whole:narrow(1, 1, 3))):item())
  end)

  it("returns tables that share, and that hide tensors in their metatables", function()
    local hiding = ty.compile(function(x)
      return setmetatable({}, { __index = { y = x * 2 } })
    end)
    local sharing = ty.compile(function(x)
      local t = { x * 2 }
      return t, t
    end)
    for i = 1, 3 do
      assert.equal(2 * i, hiding(tensor({ i })).y:item())
      local a, b = sharing(tensor({ i }))
      assert.same({ true, 2 * i }, { a == b, b[1]:item() })
    end
  end)

  it("is replayed when it returns the table that it was passed", function()
    local step = ty.compile(function(state)
      state.count:add_(1)
      return state
    end)
    local state, other = { count = tensor({ 0 }) }, { count = tensor({ 0 }) }
    for i = 1, 3 do
      assert.same({ true, i }, { step(state) == state, state.count:item() })
    end
    assert.is_true(is_replayed(step), step:explain())
    assert.equal(other, step(other))
  end)

  it("counts, logs and changes its arguments as it would eagerly", function()
    local calls, log, state = 0, {}, { h = tensor({ 0 }) }
    local step = ty.compile(function(held, x)
      calls, log[#log + 1], held.h = calls + 1, x.dtype, held.h + x
      return held
    end)
    for i = 1, 20 do
      assert.equal(state, step(state, tensor({ 2 })))
      assert.same({ i, i, 2 * i }, { calls, #log, state.h:item() })
    end
    assert.equal(1, step:recording_count())
  end)

  it("draws from math.random on every call, and says that its Lua runs again", function()
    local function flip(x)
      return math.random() < 0.5 and x:flip(1) or x * 2
    end
    local step = ty.compile(flip)
    for seed = 1, 20 do
      math.randomseed(seed)
      local wanted = flip(tensor({ 1, 2 })):totable()
      math.randomseed(seed)
      assert.same(wanted, step(tensor({ 1, 2 })):totable())
    end
    assert.truthy(step:explain():find("runs again because it calls math.random", 1, true))
  end)

  it("trains with the same kernels while its Lua runs on every call", function()
    local function train(wrap)
      ty.manual_seed(1)
      local model = nn.Sequential(nn.Linear(8, 512), nn.Dropout(0.1), nn.Tanh(), nn.Linear(512, 1)):to(device)
      local opt, config = ty.optim.AdamW(model:parameters()), ffi.new("double[1]", 1)
      local x, gradients, hidden = ty.randn({ 2048, 8 }, { device = device }), {}, {}
      local step = wrap(function()
        opt:zero_grad()
        local y = model(x * ty.tensor({ config[0] }, { device = device }))
        for _ = 1, 8 do
          y = (y + x:sum(2, { keepdim = true }):expand({ 2048, 512 })):sin()
        end
        hidden[#hidden + 1] = y:detach():mean()
        y:square():mean():backward()
        opt:step()
      end)
      for i = 1, 8 do
        config[0] = 1 / i
        step()
        gradients[i] = model[1].bias.grad
      end
      return step, ty.cat({ model[1].weight:flatten(), ty.cat(gradients), ty.stack(hidden) })
    end
    local _, wanted = train(function(fn)
      return fn
    end)
    local step, got = train(ty.compile)
    expect.close(wanted, got, 1e-3)
    assert.equal(1, step:recording_count())
    assert.truthy(step:explain():find("the FFI data config", 1, true), step:explain())
  end)

  it("follows a field of a table whose other fields keep changing", function()
    local state = { gain = 1 }
    local step = ty.compile(function(x)
      return x * state.gain
    end)
    for call = 1, 12 do
      state.calls, state.gain = call > 6 and call or nil, call > 10 and 5 or 1
      assert.equal(2 * state.gain, step(tensor({ 2 })):item())
    end
    assert.equal(2, step:recording_count())
  end)

  it("gives states that take turns kernels of their own", function()
    local layers, x = { nn.Linear(2, 2):to(device), nn.Linear(2, 2):to(device) }, tensor({ 1, 2 })
    local step = ty.compile(function(layer)
      return layer(x)
    end)
    for call = 1, 40 do
      local layer = layers[call % 2 + 1]
      expect.close(layer(x), step(layer))
    end
    assert.equal(2, step:recording_count())
    assert.truthy(step:explain():find("%([12] calls so far%)"), step:explain())
  end)

  it("leaves a debugger's hook and the JIT as they were", function()
    local function hook() end
    local is_on = jit.status()
    debug.sethook(hook, "r")
    local y = ty.compile(ty.sin)(tensor({ 0 }))
    local after, mask = debug.gethook()
    debug.sethook()
    assert.same({ 0, hook, "r", is_on }, { y:item(), after, mask, (jit.status()) })
  end)

  it("spares from the caller's scope what the function keeps or did not make, on replays too", function()
    local total = tensor({ 0 })
    local step = ty.compile(function(x)
      return ty.keep(ty.keep(x) * 2), total:add_(x), x + 1
    end)
    for call = 1, 3 do
      local x, kept, captured, other
      ty.scope(function()
        x = tensor({ call })
        kept, captured, other = step(x)
      end)
      assert.same({ call, 2 * call, call * (call + 1) / 2 }, { x:item(), kept:item(), captured:item() })
      assert.equal("a freed tensor", tostring(other))
    end
    assert.falsy(step:explain():find("again"))
  end)

  it("replays transforms that it makes itself, of closures over its own tensors", function()
    local func = ty.func
    local step = ty.compile(function(x, scale)
      local function energy(z)
        return (z ^ 3 * scale):sum()
      end
      return func.vmap(energy)(x), func.grad(energy)(x), func.jacfwd(energy)(x), func.hessian(energy)(x)
    end)
    for call = 1, 3 do
      local value, slope, forward_slope, curvature = step(tensor({ 2 }), tensor({ call }))
      assert.same(
        { 8 * call, 12 * call, 12 * call, 12 * call },
        { value:item(), slope:item(), forward_slope:item(), curvature:item() }
      )
    end
    assert.is_true(is_replayed(step), step:explain())
  end)

  it("replays with complex and 64-bit numbers, and follows one that changes", function()
    local turn = 1i
    local step = ty.compile(function(x)
      return (x * (turn * 2) * 3LL).imag
    end)
    for call = 1, 3 do
      assert.equal(6 * call, step(tensor({ call })):item())
    end
    assert.is_true(is_replayed(step), step:explain())
    turn = -turn
    assert.equal(-6, step(tensor({ 1 })):item())
  end)

  it("replays a gradient by an argument that has a history of its own", function()
    local descend = ty.compile(function(x)
      return x - ty.func.grad(ty.square)(x) / 4
    end)
    for call = 1, 3 do
      local start = tensor({ call }):requires_grad_()
      descend(descend(start:square())):backward()
      assert.equal(call / 2, start.grad:item())
    end
    assert.falsy(descend:explain():find("history"), descend:explain())
  end)

  it("draws truncated normal numbers", function()
    local x = ty.compile(nn.init.trunc_normal_)(ty.empty({ 100 }, { device = device }), 0, 1, 1, 2)
    assert.is_true(x:min():item() >= 1 and x:max():item() <= 2 and x:std():item() > 0.1)
  end)
end)
