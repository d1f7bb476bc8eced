---Layers and the tools to build them. A layer's file is loaded when the layer is first named.
local check = require("tycho.check")

---@class tycho.nn
---@field Module tycho.nn.Module
---@field functional tycho.nn.functional
---@field init tycho.nn.init
---@field lora tycho.nn.lora
---@field utils tycho.nn.utils
---@field [string] any
local nn = { Module = require("tycho.nn.module") }

---The layers of each file in this folder. A file returns its one class, or a table of classes by name.
local layer_files = {
  attention = "MultiheadAttention",
  container = "Sequential ModuleList ModuleDict ParameterList ParameterDict Concat",
  convolution = "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d",
  resizing = [[MaxPool1d MaxPool2d MaxPool3d AvgPool1d AvgPool2d AvgPool3d AdaptiveMaxPool1d AdaptiveMaxPool2d
    AdaptiveMaxPool3d AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d Upsample PixelShuffle PixelUnshuffle
    MaxUnpool1d MaxUnpool2d MaxUnpool3d Unfold Fold ChannelShuffle]],
  recurrent = "RNN LSTM GRU RNNCell LSTMCell GRUCell",
  transformer = "TransformerEncoderLayer TransformerDecoderLayer TransformerEncoder TransformerDecoder Transformer",
  activation = [[ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Mish GLU Sigmoid LogSigmoid Tanh Hardtanh
    Hardsigmoid Hardswish Softplus Softsign Tanhshrink Hardshrink Softshrink Threshold CELU Softmax LogSoftmax
    Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout RReLU Softmin]],
  embedding = "Embedding",
  embedding_bag = "EmbeddingBag",
  linear = "Linear",
  bilinear = "Bilinear",
  loss = [[CrossEntropyLoss NLLLoss MSELoss L1Loss SmoothL1Loss HuberLoss BCELoss BCEWithLogitsLoss KLDivLoss CTCLoss
    PoissonNLLLoss GaussianNLLLoss SoftMarginLoss MultiLabelSoftMarginLoss HingeEmbeddingLoss MarginRankingLoss
    CosineEmbeddingLoss TripletMarginLoss TripletMarginWithDistanceLoss MultiMarginLoss MultiLabelMarginLoss
    CosineSimilarity PairwiseDistance]],
  norm = "LayerNorm RMSNorm GroupNorm LocalResponseNorm BatchNorm1d BatchNorm2d BatchNorm3d "
    .. "SyncBatchNorm InstanceNorm1d InstanceNorm2d InstanceNorm3d",
  shape = "Identity Flatten Unflatten Slice ZeroPad2d ReflectionPad2d ReplicationPad2d",
}

local tool_files = { functional = "functional", init = "initializers", lora = "lora", utils = "utils" }

---@type table<string, string>
local file_of = {}
for file, names in pairs(layer_files) do
  for name in names:gmatch("%S+") do
    file_of[name] = file
  end
end

---@type table<string, fun(...: any): tycho.nn.Module>
local registered = {}

---The names that `nn.create` knows, sorted.
---
---    table.concat(nn.registered(), " ")
---@return string[]
function nn.registered(...)
  check.no_more("nn.registered", ...)
  local names = {}
  for _, known in ipairs({ file_of, registered }) do
    for name in pairs(known) do
      names[#names + 1] = name
    end
  end
  table.sort(names)
  return names
end

---Lets `nn.create` build a layer of your own.
---
---    nn.register("Head", function(classes) return nn.Linear(512, classes) end)
---@param name string
---@param maker any A class, or a function that returns a module.
function nn.register(name, maker)
  check.type("nn.register: name", name, "string")
  local callable = type(maker) == "function" or nn.Module.is_class(maker)
  check.that(callable, "nn.register: maker", "a module class or a function", maker)
  if file_of[name] or registered[name] then
    check.fail("nn.register: %q is taken; choose another name", name)
  end
  registered[name] = maker
end

---Builds a layer from its name, as read from a configuration: `nn.create("Linear", 4, 2)`.
---
---    nn.create("Linear", 4, 2)
---@param name string
---@param ... any The layer's arguments.
---@return tycho.nn.Module
function nn.create(name, ...)
  check.type("nn.create: name", name, "string")
  local maker = registered[name] or file_of[name] and nn[name]
  if not maker then
    local nearest = require("tycho.native").nearest_name(name, nn.registered())
    check.fail("nn.create: no layer is called %s; did you mean %q?", check.describe(name), nearest)
  end
  return maker(...)
end

return setmetatable(nn, {
  lazy = { file_of, tool_files },
  __index = function(_, name)
    local file = file_of[name] or tool_files[name]
    if not file then
      return require("tycho.support.torch7_names").find("nn", name)
    end
    local loaded = require("tycho.nn." .. file)
    nn[name] = (tool_files[name] or nn.Module.is_class(loaded)) and loaded or assert(loaded[name])
    return nn[name]
  end,
})
