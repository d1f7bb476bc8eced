-- Where Lua would go on silently with another meaning than the writer's.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, F, optim = ty.nn, ty.nn.functional, ty.optim

describe("== between tensors", function()
  it("is refused for two single numbers", function()
    local y = ty.tensor({ 2, 2 })
    for _, pair in ipairs({ { y[1], y[2] }, { y:sum(), ty.ones(1, 1) }, { ty.buffer(y[1]), y[1] } }) do
      expect.error(function()
        assert(pair[1] ~= pair[2])
      end, "traps_spec.lua", ":item()", "rawequal")
    end
  end)

  it("still tells parameters, larger tensors and handles of one tensor apart", function()
    local a, b = ty.parameter(ty.ones(1)), ty.parameter(ty.ones(1))
    a:sum():backward()
    assert.same(
      { false, false, false, true },
      { a == b, a == ty.ones(1), ty.ones(2) == ty.ones(2), a.grad == a.grad }
    )
  end)
end)

describe("a list with a hole or a stray key", function()
  local p, q = ty.parameter(ty.ones(2, 2)), ty.parameter(ty.ones(2, 2))
  local image = ty.ones(1, 1, 4, 4)
  -- Two items that fit, and what takes a list of them.
  local takers = {
    tensor = { 1, 2, ty.tensor },
    zeros = { 1, 2, ty.zeros },
    cat = { p, q, ty.cat },
    stack = { p, q, ty.stack },
    SGD = { p, q, optim.SGD },
    groups = { { params = { p } }, { params = { q } }, optim.SGD },
    Sequential = { nn.ReLU(), nn.Tanh(), nn.Sequential },
    LayerNorm = { 2, 2, nn.LayerNorm },
  }
  for name, source in pairs({
    row = "ty.tensor({ { 1, 2 }, list })",
    pad = "F.pad(image, list)",
    kernel = "nn.Conv2d(1, 1, list)",
    milestones = "optim.lr_scheduler.MultiStepLR(optim.SGD({ p }), list)",
    inputs = "ty.grad((p * q):sum(), list)",
    outputs = "ty.grad(list, { p })",
    sample = "ty.distributions.Normal(0, 1):sample(list)",
    plot = "ty.plot.line(list)",
    Normalize = "ty.image.transforms.Normalize(list, 1)",
    clip = "nn.utils.clip_grad_norm_(list, 1)",
  }) do
    local names = { ty = ty, nn = nn, F = F, optim = optim, p = p, q = q, image = image }
    local of_tensors = name == "inputs" or name == "outputs" or name == "clip"
    local take = assert(load("local list = ...; " .. source, "=case", "t", names))
    takers[name] = { of_tensors and p or 1, of_tensors and q or 2, take }
  end

  for name, taker in pairs(takers) do
    it("is refused by " .. name, function()
      local a, b, take = unpack(taker)
      take({ a, b })
      for text, list in pairs({
        ["item 3 of 4 is nil"] = { a, b, [4] = b },
        ["item 2 of 3 is nil"] = { a, nil, b },
        ["counting starts at 1"] = { [0] = a, a, b },
        ['the key "extra"'] = { a, b, extra = "text" },
        ["the key 1.5"] = { a, b, [1.5] = a },
        ["item 3 of 3 is nil"] = { a, b, n = 3 },
      }) do
        expect.error(function()
          take(list)
        end, text)
      end
    end)
  end

  it("is no table.pack, and no list that was filled backwards", function()
    local backwards = {}
    for i = 5, 1, -1 do
      backwards[i] = i
    end
    assert.same({ 1, 2, 3, 4, 5 }, ty.tensor(backwards):totable())
    assert.same({ 1, 2 }, ty.tensor({ 1, 2, n = 2 }):totable())
  end)

  it("stops a Sequential, which would pass over the later layers", function()
    local model = nn.Sequential(nn.ReLU(), nn.ReLU(), nn.ReLU(), nn.ReLU(), nn.Tanh())
    model[3] = nil
    expect.error(function()
      model(p)
    end, "item 3 of 5 is nil", "table.remove")
  end)
end)

describe("a whole number that float32 would change", function()
  it("needs a dtype", function()
    for _, data in ipairs({ 16777217, { { 1, -16777217 } }, { 0.5, 1700000000001 }, { 1, 2LL ^ 60 + 1 } }) do
      expect.error(function()
        ty.tensor(data)
      end, "would change", '{ dtype = "int64" }')
    end
    expect.error(function()
      ty.full({ 2 }, 16777217)
    end, "16777217", "dtype")
    assert.equal(16777217, ty.tensor({ 16777217 }, { dtype = "int64" }):item())
    assert.equal(16777216, ty.full({}, 16777217, { dtype = "float32" }):item())
  end)

  it("is none that float32 holds, and none too large for a double to count", function()
    expect.close({ 2 ^ 40, -1e9, 1e18, 1e30 }, ty.tensor({ 2 ^ 40, -1e9, 1e18, 1e30 }), 1e-7)
    expect.close(-1e30, ty.full({}, -1e30), 1e-7)
  end)
end)

devices.each("a uint8 index", function(device)
  it("must be called a mask or positions", function()
    local x = ty.tensor({ { 3, 1 }, { 2, 4 } }, { device = device })
    local key = ty.ones({ 2 }, { dtype = "uint8", device = device })
    for _, source in ipairs({ "return x[key]", "return x[{ {}, key }]", "x[key] = 0", "x:index_put({ key }, 0)" }) do
      expect.error(assert(load(source, "=case", "t", { x = x, key = key })), ":bool() or :long()")
    end
    assert.same({ { 3, 1 }, { 2, 4 } }, x[key:bool()]:totable())
    assert.same({ { 3, 1 }, { 3, 1 } }, x[key:long()]:totable())
  end)
end)

describe("a view", function()
  it("refuses the nil of x.shape[-1]", function()
    local x = ty.ones(2, 3)
    expect.error(function()
      x:view(-1, x.shape[-1])
    end, "argument 3 is nil", "x:size(-1)")
  end)

  it("that had to be a copy is refused once its image has changed", function()
    local image = ty.ones(1, 2, 2, 2):contiguous({ memory_format = "channels_last" })
    local flat, copy = image:view(-1), image:reshape(-1)
    local half = flat:narrow(1, 1, 4)
    assert.equal(8, flat:sum():item())
    image:zero_()
    for _, use in ipairs({ ty.exp, ty.sum, flat.totable }) do
      expect.error(function()
        use(half)
      end, "the image has changed", "reshape()")
    end
    assert.same({ 8, 0 }, { copy:sum():item(), image:view(-1):sum():item() })
  end)
end)

describe("a plain tensor", function()
  local Lists = nn.Module:extend("Lists")
  function Lists:init()
    self.gains, self.totals = { ty.parameter(ty.ones(1)) }, { seen = ty.buffer(ty.zeros(1)) }
  end

  it("over a parameter is refused by whatever uses the module next", function()
    for _, use in ipairs({ "forward", "parameters", "state_dict", "eval" }) do
      for _, model in ipairs({ nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2)):clone() }) do
        model[1].weight = model[1].weight * 2
        expect.error(function()
          model[use](model, use == "forward" and ty.ones(2) or nil)
        end, "weight", "ty.parameter(t)")
      end
    end
    local lists = Lists()
    lists.gains[1] = ty.ones(1)
    expect.error(function()
      lists:parameters()
    end, "model.gains[1]")
  end)

  it("that a constructor computes from a new parameter is refused, unless the module keeps that too", function()
    local Scaled = nn.Module:extend("Scaled")
    function Scaled:init(keeps)
      local gain = ty.parameter(ty.ones(2))
      self.scaled, self.gain = gain * 0.1, keeps and gain or nil
    end
    expect.error(Scaled, "Scaled: scaled", "ty.parameter outermost")
    assert.equal(1, #Scaled(true):parameters())
  end)

  it("may take the place of a parameter that was removed, and be replaced by one", function()
    local layer = nn.Linear(1, 1)
    layer.bias = nil
    layer.weight = nil
    layer.weight = ty.full({ 1, 1 }, 3)
    assert.same({ 3, 0 }, { layer(ty.ones(1)):item(), #layer:parameters() })
    layer.weight = ty.parameter(layer.weight)
    assert.equal(1, #layer:parameters())
  end)

  it("over a buffer is a buffer, in a plain table too", function()
    local lists = Lists()
    lists.totals.seen = lists.totals.seen + 1
    assert.equal(1, lists:clone():double():state_dict()["totals.seen"]:item())
  end)
end)

describe("a module of 10,000 fields", function()
  it("lists, saves and clones them", function()
    local heads = nn.ModuleDict()
    for i = 1, 10000 do
      heads["user" .. i] = nn.PReLU()
    end
    assert.equal(10000, #heads:clone():parameters())
    assert.equal(0.25, heads:state_dict()["user10000.weight"]:item())
  end)
end)

devices.each("an optimiser's state", function(device)
  local function filled(value)
    return ty.full({ 2 }, value, { device = device })
  end

  -- With a gradient of 1, momentum 0.5 and a rate of 1, a step moves p by half the buffer plus 1.
  local edits = {
    ["one tensor"] = { 6, "opt.state[p].momentum_buffer = filled(10)" },
    ["an expanded tensor"] = { 6, "opt.state[p].momentum_buffer = filled(10)[1]:expand(2)" },
    ["a parameter's table"] = { 6, "opt.state[p] = { momentum_buffer = filled(10), step = 4 }" },
    ["nothing"] = { 1, "opt.state[p] = nil" },
    ["all of it"] = { 1, "opt.state = {}" },
  }
  for name, edit in pairs(edits) do
    for how, wrap in pairs({ eagerly = assert, compiled = ty.compile }) do
      it(("takes an assignment of %s, %s"):format(name, how), function()
        local p = ty.parameter(filled(0))
        local opt = optim.SGD({ p }, { lr = 1, momentum = 0.5 })
        local step = wrap(function()
          opt:zero_grad()
          p:sum():backward()
          opt:step()
        end)
        step()
        step()
        assert(load(edit[2], "=edit", "t", { opt = opt, p = p, filled = filled }))()
        step()
        expect.close(filled(-2.5 - edit[1]), p)
        expect.close(filled(edit[1]), opt:state_dict().state[1].momentum_buffer)
      end)
    end
  end

  it("refuses a tensor of another shape, and a group that was not added through the optimiser", function()
    local p = ty.parameter(filled(0))
    local opt = optim.Adam({ p })
    p.grad = filled(1)
    opt.state[p] = { exp_avg = ty.zeros(1) }
    expect.error(function()
      opt:step()
    end, "exp_avg of parameter 1", "[2]")
    table.insert(opt.param_groups, { params = { ty.parameter(filled(0)) } })
    expect.error(function()
      opt:step()
    end, "param_groups[2]", "add_param_group")
  end)

  it("trains a parameter that was put into a group's list", function()
    local p, q = ty.parameter(filled(0)), ty.parameter(filled(0))
    local opt = optim.SGD({ p }, 1)
    p.grad, q.grad = filled(1), filled(1)
    opt:step()
    opt.param_groups[1].params[1] = q
    opt:step()
    assert.same({ { -1, -1 }, { -1, -1 } }, { p:totable(), q:totable() })
  end)
end)
