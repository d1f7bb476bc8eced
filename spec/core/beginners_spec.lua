local expect = require("spec.support.expect")
local members = require("tycho.help.members")
local native = require("tycho.native")
local shell = require("spec.support.shell")
local ty = require("tycho")

local nn = ty.nn

describe("a dot in place of a colon", function()
  local folder = shell.folder()

  local function without_advice(object, names)
    local silent = {}
    for _, name in ipairs(names) do
      for i, arguments in ipairs({ {}, { 1 }, { "text" }, { { 1, 2 } } }) do
        local ok, message = pcall(object[name], unpack(arguments))
        if not ok and not message:find("needs a colon", 1, true) then
          silent[#silent + 1] = ("%s, case %d: %s"):format(name, i, message)
        end
      end
    end
    return silent
  end

  it("is named by every method of a tensor", function()
    assert.same({}, without_advice(ty.ones(2), members.names(native.tensor_methods)))
  end)

  it("is named by every method of the other objects", function()
    local x = ty.ones(2, { requires_grad = true })
    local set, opt = ty.data.TensorDataset(x), ty.optim.SGD({ x })
    local config = { model_type = "gpt2", n_layer = 1, n_embd = 4, n_head = 1, vocab_size = 4 }
    local objects = {
      set,
      opt,
      ty.data.Loader(set),
      ty.data.WeightedRandomSampler({ 1 }, 1),
      ty.data.RecordWriter(folder .. "/records"),
      ty.optim.lr_scheduler.ReduceLROnPlateau(opt),
      ty.amp.GradScaler(),
      ty.distributions.Normal(0, 1),
      ty.distributions.Categorical(ty.ones(2)),
      ty.Generator(),
      ty.Checkpoints(folder, { opt = opt }),
      ty.compile(print),
      ty.timer(),
      (ty.profile(ty.ones, 1)),
      ty.progress(1),
      ty.logging.channel("dots"),
      ty.metrics(folder),
      ty.plot.line({ 1, 2 }),
      ty.tokenizers.new({ model = { type = "BPE", vocab = { a = 0 }, merges = {} } }),
      ty.models.from_config(config),
    }
    for _, name in ipairs(nn.registered()) do
      objects[#objects + 1] = nn[name]
    end
    for _, object in ipairs(objects) do
      local names = {}
      for _, name in ipairs(members.names(object == opt and require("tycho.optim.optimizer") or object, true)) do
        local body = require("tycho.support.methods").bodies[object[name]] or object[name]
        local is_method = debug.getlocal(body, 1) == "self" and name ~= "init" and not name:find("^_")
        names[#names + 1] = is_method and name or nil
      end
      assert.is_true(#names > 0, tostring(object))
      assert.same({}, without_advice(object, names))
    end
  end)

  it("is named when the argument is an object too", function()
    local x, model, Net = ty.ones(2), nn.Sequential(), nn.Module:extend("Net")
    function Net:forward(input)
      return self.head(input)
    end
    for advice, call in pairs({
      ["x:matmul("] = { x.matmul, x },
      ["x:masked_fill("] = { x.masked_fill, x:gt(0), 1 },
      ["model:to()"] = { model.to, x },
      ["model:append("] = { model.append, nn.ReLU() },
      ["model:forward(x)"] = { Net().forward, x },
      ["scaler:step("] = { ty.amp.GradScaler().step, ty.optim.SGD({ x }) },
      ["set:map(fn)"] = { ty.data.TensorDataset(x).map, print },
    }) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, "needs a colon", advice)
    end
  end)

  it("is not suspected of a call that has its colon", function()
    local x = ty.ones(2)
    for _, source in ipairs({ "x:matmul()", "x + nil", "ty.sum(x, 5)" }) do
      local _, message = pcall(load("local x, ty = ...; local y = " .. source), x, ty)
      assert.is_nil(message:find("colon"), message)
    end
    assert.is_nil(x.no_such_field)
  end)
end)

describe("a traceback", function()
  local script = assert(load(
    [[
    local ty = require("tycho")
    local function helper(x)
      local y = x + ty.ones(5)
      return y
    end
    local tools = { ["end"] = helper }
    local function evaluate()
      local y = tools["end"](ty.ones(2))
      return y
    end
    local within = ...
    within(evaluate)
    return]],
    "@user.lua"
  ))

  local function through_layers(fn)
    local Inner = nn.Module:extend("Inner")
    Inner.forward = fn
    ty.no_grad(nn.Sequential(nn.Sequential(Inner())), ty.ones(1))
  end

  local function through_loader(workers, collates)
    return function(fn)
      local set = { size = load("return 1"), get = collates and load("return 1") or fn }
      ty.data.Loader(set, { workers = workers, collate = collates and fn or nil }):iter()()
    end
  end

  for name, within in pairs({
    no_grad = ty.no_grad,
    scope = ty.scope,
    checkpoint = ty.utils.checkpoint,
    profile = ty.profile,
    detect_anomaly = ty.detect_anomaly,
    defer_interrupts = ty.defer_interrupts,
    snapshot = ty.hub.snapshot,
    layers = through_layers,
    get = through_loader(0),
    collate = through_loader(0, true),
    ["a loader's worker"] = through_loader(1),
    autocast = function(fn)
      ty.autocast("bfloat16", fn)
    end,
    compile = function(fn)
      ty.compile(fn)()
    end,
    hook = function(fn)
      local x = ty.ones(1, { requires_grad = true })
      x:register_hook(fn)
      x:sum():backward()
    end,
    ["a worker"] = function(fn)
      ty.Worker(fn):submit():wait()
    end,
  }) do
    it("keeps the user's frames through " .. name, function()
      local _, trace = xpcall(script, debug.traceback, within)
      assert.matches("^[^\n]*user%.lua:3: [^\n]*cannot broadcast[^\n]*\nstack traceback:", trace)
      assert.matches("\n\tuser%.lua:3: in function.*\n\tuser%.lua:8: in function.*\n\tuser%.lua:12: ", trace)
      assert.equal(1, select(2, trace:gsub("\tuser%.lua:8", "")))
    end)
  end

  it("names the functions", function()
    local function outer()
      local function inner()
        error("stop")
      end
      inner()
    end
    assert.matches("in function 'inner'", select(2, xpcall(ty.no_grad, debug.traceback, outer)))
  end)

  it("survives a stack overflow", function()
    local Endless = nn.Module:extend("Endless")
    function Endless:forward(x)
      local function deeper()
        return 1 + deeper()
      end
      return x + deeper() + #self
    end
    expect.error(function()
      ty.no_grad(Endless(), 1)
    end, "stack overflow")
    assert.is_true(ty.is_grad_enabled())
  end)
end)

describe("a shape", function()
  local x = ty.ones(2, 3)

  it("prints its sizes, and equals one with the same", function()
    assert.same(
      { "{ 2, 3 }", "{ 3, 1 }", "{}", "is { 2, 3 }" },
      { tostring(x.shape), tostring(x:stride()), tostring(x:sum():size()), "is " .. x.shape }
    )
    assert.same({ true, false }, { x.shape == (x + 1).shape, x.shape == x:t().shape })
  end)

  it("is a list to all else", function()
    assert.same({ shape = { 2, 3 } }, ty.decode(ty.encode({ shape = x.shape })))
    local layer = nn.Identity()
    layer.seen = x.shape
    assert.is_false(rawequal(layer.seen, layer:clone().seen))
    local reshape = ty.compile(function(y, shape)
      return y:reshape(shape), y.shape
    end)
    for _ = 1, 3 do
      local y, shape = reshape(x, x:t().shape)
      assert.same({ { 3, 2 }, { 2, 3 } }, { y.shape, shape })
      shape[1] = 0
    end
    assert.equal(1, reshape:recording_count())
    assert.is_nil(reshape:explain():find("Lua ran again"))
  end)
end)

describe("Torch7's", function()
  local x = ty.range(1, 6):view(2, 3)

  it("names point to ours", function()
    for source, ours in pairs({
      ["x:cmul(x)"] = "x:mul_(y)",
      ["x:nElement()"] = "x:numel()",
      ["ty.manualSeed(1)"] = "ty.manual_seed",
      ["ty.nn.SpatialConvolution(1, 1, 3, 3)"] = "nn.Conv2d",
      ["ty.nn.ReLU():evaluate()"] = "model:eval()",
    }) do
      expect.error(load(source, "=old.lua", "t", { x = x, ty = ty }), "old.lua:1: ", "Torch7", ours)
    end
  end)

  it("names point only to what exists, and hide none of it", function()
    local source = shell.read("lua/tycho/support/torch7_names.lua"):match("local names = %b{}")
    local owners, count =
      { ["x:"] = native.tensor_methods, ["ty."] = ty, ["nn."] = nn, ["model:"] = nn.Module }, 0
    for owner, name in source:gmatch("(%a+[.:])([%w_]+)") do
      count = count + 1
      assert.is_true(not owners[owner] or owners[owner][name] ~= nil, owner .. name)
    end
    assert.is_true(count > 50)
  end)

  it("names are free for a module's own fields", function()
    local layer = nn.Identity()
    layer.evaluate = false
    assert.is_false(layer.evaluate)
  end)

  it("range { 2 } is { 2, 2 }", function()
    assert.same({ { 2 }, { 5 } }, x[{ {}, { 2 } }]:totable())
    local y = x:clone()
    y[{ { -1 } }] = 0
    assert.same({ { 1, 2, 3 }, { 0, 0, 0 } }, y:totable())
  end)
end)

describe("an index of floats", function()
  it("is described as the user passed it", function()
    local x, index = ty.ones(2, 3), ty.tensor({ 2 })
    for _, name in ipairs({ "index_select", "index_add", "index_copy", "index_fill" }) do
      local last = name == "index_fill" and 1 or name ~= "index_select" and ty.ones(1, 3) or nil
      expect.error(function()
        x[name](x, 1, index, last)
      end, "float32[1];", ":long()")
    end
  end)
end)

describe("another Lua", function()
  it("is told that LuaJIT is needed", function()
    if select(2, shell.run("command -v lua5.4")) ~= 0 then
      return pending("lua5.4 is not installed")
    end
    for _, words in ipairs({ [[-e 'require("tycho")']], [[-e 'require("tycho.nn")']], "lua/bin/tycho" }) do
      assert.matches(
        "needs LuaJIT 2.1, and this is Lua 5.4",
        (shell.run("lua5.4 " .. words .. " </dev/null"))
      )
    end
  end)
end)
