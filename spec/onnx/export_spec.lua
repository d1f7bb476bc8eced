local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local runtime = require("spec.onnx.runtime")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local folder = shell.folder()
local path = folder .. "/model.onnx"

local function flat(results, list)
  for _, result in ipairs(results) do
    if ty.is_tensor(result) then
      list[#list + 1] = result
    else
      flat(result, list)
    end
  end
  return list
end

-- Exports with a batch of 1, then asks ONNX Runtime for that and other batch sizes.
local function check(model, make_inputs, options)
  ty.onnx.export(model, make_inputs(1), path, options)
  if nn.Module.is_module(model) then
    model:eval()
  end
  for _, size in ipairs({ 1, 4, 11 }) do
    local inputs = make_inputs(size)
    local got = runtime.run(path, flat(inputs, {}))
    local wanted = flat({ model(unpack(inputs)) }, {})
    assert.equal(#wanted, #got)
    for i, y in ipairs(wanted) do
      expect.close(y, got[i], 1e-4, ("output %d for a batch of %d"):format(i, size))
    end
  end
end

local function random(...)
  local sizes = { ... }
  return function(size)
    return { ty.randn({ size, unpack(sizes) }) }
  end
end

local function with_trained_statistics(model, x)
  ty.no_grad(model, x * 2 + 1)
  return model
end

local function convnet()
  return nn.Sequential(
    nn.Conv2d(1, 4, 3, { padding = 1 }),
    nn.BatchNorm2d(4),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Dropout(),
    nn.Linear(64, 10)
  )
end

local function small_gpt2()
  return ty.models.gpt2.GPT2({ vocab_size = 50, n_positions = 16, n_layer = 2, n_embd = 16, n_head = 2 })
end

describe("ONNX Runtime gives Tycho's outputs, at any batch size, for", function()
  before_each(function()
    ty.manual_seed(1)
  end)

  runtime.it("layers with weight norm and spectral norm", function()
    local model =
      nn.Sequential(nn.utils.weight_norm(nn.Conv1d(2, 3, 3)), nn.utils.spectral_norm(nn.Linear(3, 2)))
    model[1].weight_g:detach():mul_(3) -- which the layer's `weight` does not show until it is called
    check(model, random(2, 5))
  end)

  runtime.it("a compiled model with quantised weights", function()
    local model = nn.Sequential(nn.Embedding(10, 32), nn.Dropout(), nn.Linear(32, 10))
    model[3].weight = model[1].weight
    ty.onnx.export(ty.compile(ty.quantize(model, "q4_0")), { ty.ones(1):long() }, path)
    local ids, weight = ty.tensor({ 3, 10, 1 }):long(), model[1].weight:float()
    expect.close(weight[ids]:matmul(weight:t()) + model[3].bias, runtime.run(path, { ids })[1], 1e-4)
  end)

  runtime.it("an MLP", function()
    check(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)), random(8))
  end)

  runtime.it("a convnet", function()
    check(with_trained_statistics(convnet(), ty.randn(8, 1, 8, 8)), random(1, 8, 8))
  end)

  runtime.it("a ResNet", function()
    local model = ty.models.resnet.new(18, { num_classes = 5 })
    check(with_trained_statistics(model, ty.randn(4, 3, 32, 32)), random(3, 32, 32))
  end)

  runtime.it("an LSTM, whose batch is its second dimension, with its state", function()
    check(nn.LSTM(3, 5, 2, { bidirectional = true }), function(size)
      return { ty.randn(6, size, 3), { ty.randn(4, size, 5), ty.randn(4, size, 5) } }
    end)
  end)

  runtime.it("a GRU with lengths", function()
    local gru = nn.GRU(3, 5, { batch_first = true })
    check(function(x, lengths)
      return gru(x, { lengths = lengths })
    end, function(size)
      return { ty.randn(size, 6, 3), ty.randint(1, 6, { size }) }
    end)
  end)

  runtime.it("GPT-2", function()
    check(small_gpt2(), function(size)
      return { ty.randint(1, 50, { size, 7 }) }
    end)
  end)

  runtime.it("a transformer encoder", function()
    check(nn.TransformerEncoderLayer(8, 2, 16, { batch_first = true }), random(5, 8))
  end)

  runtime.it("arithmetic on the batch size", function()
    check(function(x)
      local size = x:size(1)
      return x:sum(1) / size,
        ty.arange(0, 2 * size + 1),
        ty.zeros(size, 2) + x:narrow(1, size, 1):sum(),
        x:reshape(2 * size, 3):t()
    end, random(6))
  end)

  runtime.it("writes through views", function()
    check(function(x)
      local y = x * 2
      local earlier_view = y:t()
      y[{ {}, 2 }] = x[{ {}, 1 }]:exp()
      y:narrow(2, 3, 2):mul_(ty.tensor({ 3, -3 }))
      y[y:lt(-1)] = 0
      return y, earlier_view, y:relu_()
    end, random(5))
  end)

  runtime.it("weights in a file of their own", function()
    check(nn.Linear(40, 30), random(40), { external_data = true })
    assert.is_true(#shell.read(path) < 1000 and #shell.read(path .. ".data") >= 4800)
  end)
end)

describe("ty.onnx.export", function()
  local function refused(model, x, ...)
    shell.write(path, "earlier")
    expect.error(function()
      ty.onnx.export(model, { x }, path)
    end, ...)
    assert.equal("earlier", shell.read(path))
  end

  it("leaves the earlier weights when the graph cannot be written", function()
    local taken = folder .. "/taken"
    shell.run("mkdir " .. shell.quote(taken))
    shell.write(taken .. ".data", "earlier")
    expect.error(function()
      ty.onnx.export(nn.Linear(40, 30), { ty.ones(1, 40) }, taken, { external_data = true })
    end, "cannot write")
    assert.equal("earlier", shell.read(taken .. ".data"))
  end)

  runtime.it("names the inputs, the outputs, the batch and the weights", function()
    ty.onnx.export(
      nn.Linear(4, 2),
      { ty.randn(3, 4) },
      path,
      { input_names = { "x" }, output_names = { "y" } }
    )
    local code = [[
import onnx
g = onnx.load(path).graph
[[v.name] + [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*g.input, *g.output)
 ], sorted(t.name for t in g.initializer)]]
    local ends, weights = torch.eval(code, { path = path })
    assert.same({ { "x", "batch", 4 }, { "y", "batch", 2 } }, ends)
    assert.same({ "bias", "weight" }, weights)
  end)

  it(
    "leaves the model, its mode and the random numbers as they were, and writes the same bytes again",
    function()
      local model, x = convnet(), ty.randn(2, 1, 8, 8)
      ty.manual_seed(3)
      local wanted = ty.rand(1)
      ty.manual_seed(3)
      ty.onnx.export(model, { x }, path)
      assert.is_true(wanted:equal(ty.rand(1)) and model.training and model[2].training)
      assert.equal(0, model[2].running_mean:abs():sum():item())
      local bytes = shell.read(path)
      ty.onnx.export(model, { x }, path)
      assert.is_true(bytes == shell.read(path))
    end
  )

  it("lists the operators that have no ONNX form, if an output needs them", function()
    refused(function(x)
      return x:lgamma():cumprod(1) + F.dropout(x)
    end, ty.ones(2), "lgamma, cumprod, dropout in training mode")
    ty.onnx.export(function(x)
      return x:lgamma() and x + 1
    end, { ty.ones(2) }, path)
    assert.same({ 2, 2, 2 }, ty.onnx.load(path)(ty.ones(3)):totable())
  end)

  it("refuses a model that reads values or keeps state", function()
    refused(function(x)
      return x:sum():item() > 0 and x or -x
    end, ty.ones(2), "export_spec.lua", "cannot read a tensor's values in a trace")
    local total = ty.zeros({})
    refused(function(x)
      return total:add_(x:sum())
    end, ty.ones(2), "keeps no state")
    assert.equal(0, total:item())
  end)

  it("refuses what does not scale with the batch, and exports it for one size on request", function()
    local function root(x)
      return x:sum() * x:size(1) ^ 0.5
    end
    refused(root, ty.ones(4), "not a multiple of sizes", "batch_dim = false")
    refused(function(x)
      return x:size(1) > 20 and x:exp() or x:log()
    end, ty.ones(32), "other steps for a batch of 1 than for a batch of 32")
    refused(function(x)
      return x:reshape(4, 2)
    end, ty.ones(8), "batch of 2")
    refused(ty.squeeze, ty.ones(1, 3), "for a batch of 1")
    ty.onnx.export(root, { ty.ones(4) }, path, { batch_dim = false })
    assert.equal(8, ty.onnx.load(path)(ty.ones(4)):item())
  end)
end)

devices.each("a model exported and loaded again", function(device)
  it("computes the same, and has the same weights by name", function()
    local model, ids = small_gpt2():to(device):eval(), ty.randint(1, 50, { 3, 7 }):to(device)
    ty.onnx.export(model, { ids }, path)
    local loaded = ty.onnx.load(path, { device = device })
    expect.close(model(ids), loaded(ids), 1e-4)
    assert.same({ missing_keys = {}, unexpected_keys = {} }, loaded:load_state_dict(model:state_dict()))
  end)
end)
