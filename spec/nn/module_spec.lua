local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn = ty.nn

local function names(iterator)
  local list = {}
  for name in iterator do
    list[#list + 1] = name
  end
  return list
end

local Net = nn.Module:extend("Net")

function Net:init()
  self.zeta = nn.Linear(2, 3)
  self.h = { nn.Linear(3, 3, false) }
  self.gain = ty.parameter(ty.ones(3))
  self.calls = ty.buffer(ty.zeros({}, { dtype = "int64" }))
  self.head = nn.Linear(3, 1)
end

function Net:forward(x)
  local y = self.head(self.h[1](self.zeta(x)) * self.gain)
  return y
end

describe("nn.Module", function()
  it("lists its own parameters, then its children's, in order of first assignment", function()
    local net = Net()
    table.insert(net.h, nn.PReLU())
    net.zeta = nil
    net.zeta = nn.Linear(2, 3, false)
    assert.same(
      { "gain", "zeta.weight", "h.0.weight", "h.1.weight", "head.weight", "head.bias" },
      names(net:named_parameters())
    )
    assert.same({ "calls" }, names(net:named_buffers()))
    assert.same({ "", "zeta", "h.0", "h.1", "head" }, names(net:named_modules()))
    assert.equal(net.zeta.weight, net:parameters()[2])
  end)

  it("finds modules in nested tables, and survives a reference to a parent", function()
    local net = nn.Module()
    net.parts = { b = { { nn.PReLU() } }, a = nn.PReLU() }
    net.parts.a.owner = net
    assert.same({ "parts.a.weight", "parts.b.0.0.weight" }, names(net:named_parameters()))
    assert.is_false(net:eval().parts.a.training)
    local copy = net:clone()
    assert.equal(copy, copy.parts.a.owner)
    assert.equal("Module\n  parts.a: PReLU 1\n  parts.b[1][1]: PReLU 1", tostring(net))
  end)

  it("refuses a field that hides a method", function()
    expect.error(function()
      Net().train = true
    end, "module_spec.lua", '"train" would hide the method')
  end)

  it("lets a subclass reach its parent", function()
    local Doubled = nn.Linear:extend("Doubled")
    function Doubled:forward(x)
      return 2 * nn.Linear.forward(self, x)
    end
    local layer, x = Doubled(2, 2), ty.randn(1, 2)
    expect.close(2 * (x:matmul(layer.weight:t()) + layer.bias), layer(x))
    assert.is_true(layer:is_a(nn.Linear))
    assert.is_false(layer:is_a(nn.ReLU))
  end)

  it("prints as an outline", function()
    local model = nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Dropout(0.1), nn.ReLU()))
    assert.equal(
      "Sequential\n  [1]: Linear 2 -> 3\n  [2]: Sequential\n    [1]: Dropout p = 0.1\n    [2]: ReLU",
      tostring(model)
    )
  end)

  it("names the failing layer at the user's line", function()
    local model = nn.Sequential(nn.Identity(), Net())
    model[2].head = nn.Linear(512, 10)
    local message = expect.error(function()
      model(ty.ones(4, 2))
    end, "in model[2].head (Linear 512 -> 10): ", "float32[4, 3]")
    local line = debug.getinfo(Net.forward, "S").linedefined + 1
    assert.matches("^[^:]*module_spec.lua:" .. line .. ": in model", message)
  end)

  it("passes on yields, and errors that are not text", function()
    local layer = nn.Module:extend("Asking")
    function layer.forward(_, x)
      error(coroutine.yield(x))
    end
    local run, thrown = coroutine.wrap(pcall), {}
    assert.equal(5, run(nn.Sequential(layer()), 5))
    assert.equal(thrown, select(2, run(thrown)))
  end)

  it("switches modes and freezes all the way down", function()
    local net = Net():eval()
    assert.is_false(net.h[1].training)
    assert.is_true(net:train().h[1].training)
    net.zeta:requires_grad_(false)
    net(ty.ones(1, 2)):sum():backward()
    assert.is_nil(net.zeta.weight.grad)
    assert.is_not_nil(net.gain.grad)
    net:zero_grad()
    assert.is_nil(net.gain.grad)
  end)

  it("applies a function to children before their parent", function()
    local order = {}
    nn.Sequential(nn.ReLU(), nn.Tanh()):apply(function(module)
      order[#order + 1] = module.class_name
    end)
    assert.same({ "ReLU", "Tanh", "Sequential" }, order)
  end)

  it("loads all of a state or none of it", function()
    local net, other = Net(), Net()
    local before, state = net.zeta.weight:totable(), other:state_dict()
    state["head.weight"], state.extra, state.gain = ty.ones(2, 3), ty.ones(1), nil
    expect.error(
      function()
        net:load_state_dict(state)
      end,
      "head.weight is float32[2, 3], but the model has float32[1, 3]",
      "missing keys gain",
      "unexpected keys extra"
    )
    assert.same(before, net.zeta.weight:totable())
    state["head.weight"] = nil
    local report = net:load_state_dict(state, { strict = false })
    assert.same({ missing_keys = { "gain", "head.weight" }, unexpected_keys = { "extra" } }, report)
    assert.same(other.zeta.weight:totable(), net.zeta.weight:totable())
  end)

  it("keeps a buffer that is replaced by a plain tensor, in a clone too", function()
    local module = nn.Module()
    module.total, module.note = ty.buffer(ty.ones(1)), ty.ones(1)
    module.total = module.total + ty.ones({ 1 }, { requires_grad = true })
    assert.equal(1, #module:clone():buffers())
    local state = module:double():state_dict()
    assert.same({ 2, "float64" }, { state.total:item(), state.total.dtype })
    assert.is_nil(state.note)
  end)

  it("keeps a buffer that is not persistent out of the state", function()
    local module = nn.Module()
    module:register_buffer("mask", ty.ones(2), { persistent = false })
    assert.same({}, module:clone():state_dict())
    assert.equal("float64", module:double().mask.dtype)
  end)

  it("takes a buffer in a plain table for none of its fields", function()
    local module = nn.Module()
    module:register_buffer("mask", ty.ones(1), { persistent = false })
    module.extra = { mask = ty.buffer(ty.ones(1)) }
    module.extra.mask:add_(ty.ones({ 1 }, { requires_grad = true }))
    local saved = module:double():state_dict()["extra.mask"]
    assert.same({ 2, "float64", 1 }, { saved:item(), saved.dtype, module.mask:item() })
  end)

  it("keeps a field a buffer once it has been registered as one", function()
    local module = nn.Module()
    module.total = ty.ones(1)
    module:register_buffer("total", module.total)
    module.total = module.total + 1
    assert.equal(2, module:state_dict().total:item())
  end)

  it("starts a layer anew with reset_parameters, as its constructor does", function()
    for name, args in pairs({ LSTM = { 2, 3, 2 }, GRUCell = { 2, 3 }, PReLU = { 2, 0.5 }, Linear = { 2, 3 } }) do
      ty.manual_seed(1)
      local layer = nn.create(name, unpack(args))
      local first = layer:clone():parameters()
      for _, parameter in ipairs(layer:parameters()) do
        nn.init.ones_(parameter)
      end
      ty.manual_seed(1)
      layer:reset_parameters()
      for i, parameter in ipairs(layer:parameters()) do
        expect.close(first[i], parameter, 0, name)
      end
    end
  end)

  it("builds layers by name, the user's too", function()
    nn.register("Net", Net)
    assert.is_true(nn.create("Net"):is_a(Net))
    assert.same({ 2, 4 }, nn.create("Linear", 4, 2).weight.shape)
    expect.error(function()
      nn.create("Liner")
    end, 'did you mean "Linear"')
    expect.error(function()
      nn.register("Linear", Net)
    end, "is taken")
    for _, name in ipairs(nn.registered()) do
      assert.is_true(name == "Net" or nn.Module.is_class(nn[name]), name)
    end
  end)

  it("explains mistakes in building a model", function()
    local Ported = nn.Module:extend("Ported")
    Ported.__init__ = Net.init
    local mistakes = {
      ["define function Ported:init"] = { Ported },
      ["build it first, as in ReLU()"] = { nn.Sequential, nn.ReLU },
      ["item 1 must be a module"] = { nn.Sequential, ty.relu },
      ['did you mean "bias"'] = { nn.Linear, 2, 2, { bais = false } },
      ["out_features must be a positive integer"] = { nn.Linear, 2, 0 },
      ["p must be a number from 0 to 1"] = { nn.Dropout, 50 },
      ["cannot form 4 equal groups"] = { nn.GroupNorm, 4, 6 },
      ["there is no forward method"] = { nn.Module(), 1 },
      ["a float dtype"] = { nn.Module.to, Net(), "int64" },
    }
    for text, call in pairs(mistakes) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, "module_spec.lua", text)
    end
  end)
end)

devices.each("a module", function(device)
  local function tied()
    local model = nn.Sequential(nn.Linear(2, 2, false), nn.Linear(2, 2, false))
    model[2].weight = model[1].weight
    nn.init.constant_(model[1].weight, 1)
    return model
  end

  it("keeps a shared weight shared, counted and updated once, after a move and a cast", function()
    local model = tied()
    local opt = ty.optim.SGD(model:parameters(), { lr = 0.25 }) -- handles from before the move
    model:to(device):to("float64")
    assert.equal(1, #model:parameters())
    model(ty.ones({ 1, 2 }, { device = device, dtype = "float64" })):sum():backward()
    opt:step()
    expect.close({ { 0, 0 }, { 0, 0 } }, model:state_dict()["1.weight"]) -- each use gives a gradient of 2
  end)

  it("takes gradients along, and leaves integers as they are", function()
    local net = Net()
    net(ty.ones(1, 2)):sum():backward()
    net:to({ device = device, dtype = "bfloat16" })
    assert.same({ device, "bfloat16" }, { net.gain.grad.device, net.gain.grad.dtype })
    assert.same({ device, "int64" }, { net.calls.device, net.calls.dtype })
  end)

  it("moves to where a tensor is, and leaves integers as they are", function()
    local norm = nn.BatchNorm1d(2):to(ty.ones({ 1 }, { dtype = "float64", device = device }))
    assert.same(
      { "float64", device, "int64" },
      { norm.weight.dtype, norm.weight.device, norm.num_batches_tracked.dtype }
    )
  end)

  it("makes a frozen embedding from given vectors, padding row included", function()
    local layer =
      nn.Embedding.from_pretrained(ty.tensor({ { 1 }, { 2 } }, { device = device }), { padding_idx = 1 })
    local y = layer(ty.tensor({ 2, 1 }, { dtype = "int64", device = device }))
    assert.same({ { { 2 }, { 1 } }, false, 1 }, { y:totable(), y.requires_grad, #layer:parameters() })
  end)

  it("clones deeply, with sharing and freezing", function()
    local model = tied():to(device):requires_grad_(false)
    local copy = model:clone()
    nn.init.zeros_(copy[1].weight)
    expect.close({ { 0, 0 }, { 0, 0 } }, copy[2].weight)
    expect.close({ { 1, 1 }, { 1, 1 } }, model[2].weight)
    assert.is_false(copy:parameters()[1].requires_grad)
  end)

  it("clones tables whose keys are its members", function()
    local model = nn.Sequential(nn.Linear(1, 1)):to(device)
    model.gains = { [model[1]] = 2, [model[1].bias] = 3 }
    local copy = model:clone()
    assert.same({ 2, 3 }, { copy.gains[copy[1]], copy.gains[copy[1].bias] })
  end)

  it("refuses to save two tensors under one key", function()
    local model = nn.ModuleDict({ ["a.0"] = nn.Linear(1, 1), a = nn.Sequential(nn.Linear(1, 1)) })
    expect.error(function()
      model:state_dict()
    end, 'two tensors have the key "a.0.weight"')
  end)

  it("leaves an earlier result unchanged", function()
    local net = Net():to(device)
    local first = net(ty.ones({ 2, 2 }, { device = device }))
    local values = first:totable()
    net(ty.zeros({ 2, 2 }, { device = device }))
    assert.same(values, first:totable())
  end)

  it("branches and merges", function()
    local model = nn.Concat(2, nn.Slice(2, -1), nn.Sequential(nn.Slice(2, 1, 2), nn.ReLU()))
    expect.close({ { 3, 0, 2 } }, model(ty.tensor({ { -1, 2, 3 } }, { device = device })))
    assert.same({ "a", "b" }, nn.ModuleDict({ b = nn.ReLU(), a = nn.Tanh() }):keys())
  end)

  it("runs hooks around forward until they are removed", function()
    local layer, x = nn.ReLU(), ty.tensor({ -1, 2 }, { device = device })
    local before = layer:register_forward_pre_hook(function(_, inputs)
      return -inputs[1]
    end)
    local after = layer:register_forward_hook(function(_, inputs, output)
      return output + inputs[1]
    end)
    expect.close({ 2, -2 }, layer(x))
    before:remove()
    after:remove()
    expect.close({ 0, 2 }, layer(x))
  end)

  it("shows a backward hook both gradients, and takes its replacement", function()
    local layer, seen = nn.ReLU(), nil
    layer:register_full_backward_hook(function(_, grad_input, grad_output)
      seen = { grad_input[1]:totable(), grad_output[1]:totable() }
      return { grad_input[1] * 10 }
    end)
    local x = ty.tensor({ -1, 2 }, { device = device, requires_grad = true });
    (layer(x) * 3):sum():backward()
    assert.same({ { 0, 3 }, { 3, 3 } }, seen)
    expect.close({ 0, 30 }, x.grad)
  end)
end)
