-- Each layer against PyTorch's: the state's keys, two passes in training and one in evaluation, every gradient,
-- and the state afterwards.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")
local nn = ty.nn

local function floats(...)
  return ty.randn({ ... }, { dtype = "float64" })
end

local function fractions(...)
  return ty.rand({ ... }, { dtype = "float64" })
end

ty.manual_seed(3)
local labels = ty.tensor({ 2, 3, 1, 2 }):long()
local signs, offsets = ty.tensor({ 1, -1, -1, 1 }):double(), ty.tensor({ 1, 2, 2 }):long()
local triplets = { floats(4, 3), floats(4, 3), floats(4, 3) }

-- The layer's name and arguments. `python` is PyTorch's layer, where its arguments differ.
local cases = {
  { "Linear", 4, 3, inputs = { floats(2, 5, 4) } },
  { "Linear", 4, 3, options = { bias = false }, inputs = { floats(4) } },
  { "Embedding", 3, 2, inputs = { labels } },
  { "Embedding", 3, 2, 2, python = "nn.Embedding(3, 2, 1)", inputs = { labels } },
  { "Embedding", 3, 2, options = { max_norm = 0.5, scale_grad_by_freq = true }, inputs = { labels } },
  { "EmbeddingBag", 3, 2, inputs = { labels, offsets } },
  { "EmbeddingBag", 3, 2, 0.5, 1, options = { mode = "sum" }, inputs = { labels, offsets, floats(4) } },
  { "Bilinear", 4, 3, 2, inputs = { floats(5, 4), floats(5, 3) } },
  { "BatchNorm1d", 3, inputs = { floats(5, 3) } },
  { "BatchNorm1d", 3, 0.1, false, python = "nn.BatchNorm1d(3, 0.1, None)", inputs = { floats(2, 3, 4) } },
  { "BatchNorm2d", 3, options = { momentum = 0.3 }, inputs = { floats(2, 4, 5, 3):permute(1, 4, 2, 3) } },
  { "BatchNorm2d", 3, options = { affine = false, track_running_stats = false } },
  { "BatchNorm3d", 3, inputs = { floats(2, 3, 2, 2, 2) } },
  { "InstanceNorm1d", 3, inputs = { floats(3, 5) } },
  { "InstanceNorm2d", 3, options = { affine = true, track_running_stats = true } },
  { "InstanceNorm3d", 3, inputs = { floats(2, 3, 2, 2, 2) } },
  { "LayerNorm", 4 },
  { "LayerNorm", { 2, 4 }, options = { bias = false } },
  { "LayerNorm", 4, options = { elementwise_affine = false } },
  { "RMSNorm", 4 },
  { "GroupNorm", 2, 6, inputs = { floats(2, 4, 5, 6):permute(1, 4, 2, 3) } },
  { "LocalResponseNorm", 2, 0.5 },
  { "ReLU", options = { inplace = false } },
  { "LeakyReLU", 0.2 },
  { "PReLU", 3 },
  { "ELU", 0.5 },
  { "GELU" },
  { "GELU", "tanh" },
  { "SiLU" },
  { "ReLU6" },
  { "SELU" },
  { "Mish" },
  { "Hardsigmoid", tolerance = 1e-7 }, -- PyTorch's slope is the float32 nearest to 1/6
  { "Hardswish" },
  { "Hardtanh", -0.5, 2 },
  { "LogSigmoid" },
  { "Softsign" },
  { "Tanhshrink" },
  { "Hardshrink" },
  { "Softshrink", 0.25 },
  { "Threshold", 0.5, 2 },
  { "CELU", 0.5 },
  { "GLU" },
  { "Sigmoid" },
  { "Tanh" },
  { "Softplus", 2, 1 },
  { "Softmax", 2, python = "nn.Softmax(1)" },
  { "LogSoftmax", -1 },
  { "Dropout", 0 },
  { "Dropout2d", 1 },
  { "Dropout1d", 1, inputs = { floats(2, 3) } },
  { "Dropout3d", 1 },
  { "ZeroPad2d", { 1, 0, 2, -1 } },
  { "ReflectionPad2d", 1 },
  { "ReplicationPad2d", 3 },
  { "Upsample", options = { scale_factor = 2, mode = "bicubic", align_corners = true } },
  { "PixelShuffle", 2, inputs = { floats(2, 8, 2, 3) } },
  { "PixelUnshuffle", 2 },
  { "ChannelShuffle", 3, inputs = { floats(2, 6, 2) } },
  { "Unfold", 2, 1, 1, { 1, 2 } },
  { "Fold", { 3, 4 }, 2, inputs = { floats(2, 8, 6) } },
  { "MaxUnpool1d", 2, inputs = { floats(1, 3), ty.tensor({ { 2, 3, 6 } }):long() } },
  { "MaxUnpool2d", 2, inputs = { floats(1, 1, 2), ty.tensor({ { { 6, 3 } } }):long() } },
  { "MaxUnpool3d", 2, inputs = { floats(1, 1, 1, 2), ty.tensor({ { { { 14, 3 } } } }):long() } },
  { "Softmin", -1 },
  { "RReLU", 0.25, 0.25 },
  { "AlphaDropout", 0 },
  { "FeatureAlphaDropout", 1 },
  { "Flatten" },
  { "Unflatten", -1, { 2, 2 } },
  { "Identity", 7 },
  {
    "CrossEntropyLoss",
    fractions(3),
    options = { label_smoothing = 0.1 },
    inputs = { floats(4, 3), labels },
  },
  { "NLLLoss", options = { reduction = "sum" }, inputs = { floats(4, 3), labels } },
  { "MSELoss", inputs = { floats(4), floats(4) } },
  { "L1Loss", options = { reduction = "none" }, inputs = { floats(4), floats(4) } },
  { "SmoothL1Loss", options = { beta = 0.5 }, inputs = { floats(9), floats(9) } },
  { "HuberLoss", "sum", 0.5, inputs = { floats(9), floats(9) } },
  { "BCELoss", fractions(4), inputs = { fractions(4), fractions(4) } },
  {
    "BCEWithLogitsLoss",
    options = { pos_weight = fractions(3) },
    inputs = { floats(4, 3), fractions(4, 3) },
  },
  { "PoissonNLLLoss", false, true, inputs = { fractions(4), fractions(4) * 3 } },
  { "GaussianNLLLoss", options = { full = true }, inputs = { floats(4), floats(4), fractions(4) } },
  { "SoftMarginLoss", inputs = { floats(4), signs }, constant = 2 },
  { "MultiLabelSoftMarginLoss", fractions(3), inputs = { floats(4, 3), fractions(4, 3) } },
  { "HingeEmbeddingLoss", 2, inputs = { floats(4), signs } },
  { "MarginRankingLoss", 0.5, inputs = { floats(4), floats(4), signs } },
  { "CosineEmbeddingLoss", -0.5, inputs = { floats(4, 3), floats(4, 3), signs } },
  { "TripletMarginLoss", 2, 3, inputs = triplets },
  {
    "TripletMarginWithDistanceLoss",
    options = { margin = 2, swap = true, reduction = "sum" },
    inputs = triplets,
  },
  { "MultiMarginLoss", 2, 0.5, fractions(3), inputs = { floats(4, 3), labels } },
  { "MultiLabelMarginLoss", inputs = { floats(4), ty.tensor({ 2, 4, -1, 1 }):long() } },
  {
    "CTCLoss",
    python = "(lambda m: (m.register_forward_pre_hook(lambda _, a: (*a[:2], a[2] + 1, a[3] + 1)), m)[1])(nn.CTCLoss())",
    inputs = {
      floats(6, 2, 3):log_softmax(3),
      ty.tensor({ { 2, 3 }, { 3, 3 } }):long(),
      ty.tensor({ 6, 5 }):long(),
      ty.tensor({ 1, 2 }):long(),
    },
  },
  { "CosineSimilarity", inputs = { floats(4, 3), floats(4, 3) } },
  { "PairwiseDistance", 3, inputs = { floats(4, 3), floats(4, 3) } },
  { "KLDivLoss", options = { reduction = "batchmean" }, inputs = { floats(4, 3), fractions(4, 3) } },
}

for dims, shape in ipairs({ { 2, 3, 8 }, { 2, 3, 6, 5 }, { 2, 2, 4, 5, 4 } }) do
  local inputs = { floats(unpack(shape)) }
  cases[#cases + 1] = { "MaxPool" .. dims .. "d", 2, 2, 1, 2, false, true, inputs = inputs }
  cases[#cases + 1] = { "AvgPool" .. dims .. "d", 3, 2, 1, true, false, inputs = inputs }
  cases[#cases + 1] = { "AdaptiveMaxPool" .. dims .. "d", 3, inputs = inputs }
  cases[#cases + 1] = { "AdaptiveAvgPool" .. dims .. "d", 3, inputs = inputs }
end

local reference = [[
layer = eval(python).double()
layer.load_state_dict(dict(state))
inputs = [x.requires_grad_(i != constant) if x.is_floating_point() else x - (x > 0).long()
          for i, x in enumerate(inputs, 1)]
outputs = []
for training in (True, True, False):
    outputs.append(layer.train(training)(*inputs))
    outputs[-1].sin().sum().backward()
grads = {name: p.grad for name, p in layer.named_parameters()}
outputs, [x.grad for x in inputs], grads, dict(layer.state_dict())]]

local function agree(layer, case, device)
  local tolerance = case.tolerance or 1e-9
  layer:to("float64")
  for _, parameter in ipairs(layer:parameters()) do
    nn.init.normal_(parameter)
  end
  local given = case.inputs or { floats(2, 3, 2, 4) }
  local outputs, input_grads, grads, state = torch.eval(reference, {
    python = case.python or ("nn.%s(*args, **dict(options))"):format(case[1]),
    args = { unpack(case, 2) },
    options = case.options or {},
    state = layer:state_dict(),
    inputs = given,
    constant = case.constant or 0,
  })
  layer:to(device)
  local inputs = {}
  for i, x in ipairs(given) do
    inputs[i] = x:to(device):detach():requires_grad_(x.dtype == "float64")
  end
  for i, training in ipairs({ true, true, false }) do
    local y = layer:train(training)(unpack(inputs))
    expect.close(outputs[i], y, tolerance, "output " .. i)
    y:sin():sum():backward()
  end
  for i, grad in pairs(input_grads) do
    expect.close(grad, inputs[i].grad, tolerance, "gradient of input " .. i)
  end
  for name, parameter in layer:named_parameters() do
    expect.close(grads[name], parameter.grad, tolerance, "gradient of " .. name)
  end
  for name, x in pairs(layer:state_dict()) do
    expect.close(state[name], x, tolerance, name)
  end
end

devices.each("layers", function(device)
  for _, case in ipairs(cases) do
    torch.it(case[1] .. " agrees with PyTorch", function()
      local args = { unpack(case, 2) }
      args[#args + 1] = case.options
      agree(nn.create(case[1], unpack(args)), case, device)
    end)
  end

  torch.it("spectral norm agrees with PyTorch", function()
    local case = { python = "nn.utils.spectral_norm(nn.Linear(4, 3), n_power_iterations=2)" }
    agree(nn.utils.spectral_norm(nn.Linear(4, 3), { n_power_iterations = 2 }), case, device)
  end)

  for _, dim in ipairs({ 1, 3, false }) do
    torch.it("weight norm agrees with PyTorch for dim " .. tostring(dim), function()
      local python = ("nn.utils.weight_norm(nn.Conv2d(3, 2, 2), dim=%s)"):format(dim and dim - 1 or "None")
      agree(nn.utils.weight_norm(nn.Conv2d(3, 2, 2), "weight", dim), { python = python }, device)
    end)
  end

  for _, norm in ipairs({ "weight_norm", "spectral_norm" }) do
    it(norm .. " trains in a compiled step, and can be removed from a clone", function()
      local layer, x = nn.utils[norm](nn.Linear(4, 3)):to(device), ty.randn(2, 4):to(device)
      local opt = ty.optim.SGD(layer:parameters(), 0.01)
      local step = ty.compile(function()
        opt:zero_grad()
        local loss = layer(x):square():sum()
        loss:backward()
        opt:step()
        return loss:detach()
      end)
      local first = step():item()
      for _ = 1, 20 do
        step()
      end
      assert.is_true(step():item() < first)
      local plain = nn.utils["remove_" .. norm](layer:clone())
      expect.close(layer:eval()(x), plain(x), 1e-6)
      local keys = {}
      for key in pairs(plain:state_dict()) do
        keys[key] = ty.is_parameter(plain[key])
      end
      assert.same({ weight = true, bias = true }, keys)
      expect.error(function()
        nn.utils["remove_" .. norm](plain)
      end, "has no such norm")
    end)
  end

  torch.it("sequences are padded as in PyTorch", function()
    local sequences = { floats(2, 3), floats(4, 3), floats(0, 3) }
    local placed =
      { sequences[1]:to(device):requires_grad_(), sequences[2]:to(device), sequences[3]:to(device) }
    for _, options in ipairs({ { padding_value = -1 }, { batch_first = true, padding_side = "left" } }) do
      local wanted =
        torch.eval("nn.utils.rnn.pad_sequence(x, **options)", { x = sequences, options = options })
      expect.close(wanted, nn.utils.rnn.pad_sequence(placed, options), 0)
    end
    local again = nn.utils.rnn.unpad_sequence(nn.utils.rnn.pad_sequence(placed), { 2, 4, 0 })
    expect.close(ty.cat(sequences), ty.cat(again), 0)
    expect.close(ty.ones(2, 3), ty.grad(again[1]:sum(), { placed[1] })[1], 0)
  end)

  it("lists and dictionaries of parameters register them", function()
    local kept = ty.parameter(ty.ones(2))
    local model = nn.ModuleDict({
      list = nn.ParameterList({ kept, ty.zeros(3) }):append(ty.ones(1)),
      dict = nn.ParameterDict({ b = ty.ones(1), a = ty.ones(1) }),
    }):to(device)
    local names = {}
    for name, parameter in model:named_parameters() do
      names[#names + 1] = parameter.requires_grad and name
    end
    assert.same({ "dict.a", "dict.b", "list.0", "list.1", "list.2" }, names)
    assert.same({ "a", "b" }, model.dict:keys())
    assert.equal(kept, model.list[1])
  end)

  torch.it("containers have PyTorch's keys", function()
    local case = { python = "nn.Sequential(nn.Linear(4, 3), nn.Sequential(nn.Tanh(), nn.LayerNorm(3)))" }
    agree(nn.Sequential(nn.Linear(4, 3), nn.Sequential({ nn.Tanh(), nn.LayerNorm(3) })), case, device)
  end)
end)

describe("the layers", function()
  it("each have a case here, a spec of their own, or no counterpart in PyTorch", function()
    local covered = { Sequential = true, ModuleList = true, ModuleDict = true, Concat = true, Slice = true }
    covered.ParameterList, covered.ParameterDict, covered.SyncBatchNorm = true, true, true
    for _, case in ipairs(cases) do
      covered[case[1]] = true
    end
    for _, name in ipairs(nn.registered()) do
      local family = name:match("^Conv") or name:match("^Transformer") or name:gsub("Cell$", "")
      local own = ("Conv Transformer MultiheadAttention RNN LSTM GRU "):find(family .. " ", 1, true)
      assert(covered[name] or own, name .. " is not compared with PyTorch")
    end
  end)

  for _, case in ipairs({
    { "Linear", 300, 2000 },
    { "Embedding", 100, 50 },
    { "Conv1d", 12, 2000, 3, 1, 0, 1, 4 },
    { "ConvTranspose2d", 6, 2000, 2 },
    { "LSTM", 4, 500 },
    { "GRUCell", 4, 700 },
    { "MultiheadAttention", 64, 4, 0, true, false, false, 40, 50 },
    { "Transformer", 64, 4, 1, 1, 2000 },
  }) do
    torch.it(case[1] .. " starts with PyTorch's spread of values", function()
      local wanted = torch.eval(
        [[
        torch.manual_seed(1)
        {k: v.square().mean().sqrt().item() for k, v in getattr(nn, name)(*args).state_dict().items()}]],
        { name = case[1], args = { unpack(case, 2) } }
      )
      for name, x in pairs(nn.create(unpack(case)):state_dict()) do
        local error_of_the_ratio = 1 / math.sqrt(x:numel())
        assert.near(
          wanted[name],
          x:square():mean():sqrt():item(),
          6 * error_of_the_ratio * wanted[name],
          name
        )
      end
    end)
  end
end)
