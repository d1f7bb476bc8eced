---How each Torch7 class becomes a Tycho module. Layers gained fields over the years, so a missing one takes
---the value that Torch7 gave it when it loaded an older file.
local check = require("tycho.check")
local layers = require("tycho.t7.layers")
local nn = require("tycho.nn")
local ty = require("tycho")

local F = nn.functional

---By class name, without "nn." or "cudnn.".
---@type table<string, fun(old: table, model: tycho.t7.Conversion): tycho.nn.Module>
local converters = {}

local function define(names, convert)
  for name in names:gmatch("%S+") do
    converters[name] = convert
  end
end

local function class_of(old)
  return getmetatable(old).__typename
end

---Defines layers without parameters: `make(old)` gives the function.
local function lambda(names, make)
  define(names, function(old)
    return layers.Lambda(class_of(old):match("[^.]*$"), make(old))
  end)
end

local function number(old, name, default)
  local value = old[name] or default
  check.type("its field " .. name, value, "number")
  return value
end

local function sizes(storage)
  check.that(check.is_tensor(storage) and storage:dim() == 1 and #storage <= 8, "its size", "a list", storage)
  return storage:totable()
end

local function refuse(old, name)
  if old[name] then
    check.fail("its setting %s is not supported", name)
  end
end

---A field for each axis, such as kH and kW.
local function along(old, prefix, axes, default)
  local list = {}
  for axis in axes:gmatch(".") do
    list[#list + 1] = number(old, prefix .. axis, type(default) == "table" and default[#list + 1] or default)
  end
  return list
end

---A dimension that counts from the first of a sample's `sample_rank`, which may follow a batch's.
local function batched(dim, x, sample_rank)
  return dim > 0 and sample_rank and x:dim() == sample_rank + 1 and dim + 1 or dim
end

-- Containers

for name, class in pairs({
  Sequential = nn.Sequential,
  ConcatTable = layers.ConcatTable,
  ParallelTable = layers.ParallelTable,
}) do
  define(name, function(old, model)
    return class(model:convert_all(old.modules))
  end)
end

define("Concat", function(old, model)
  return nn.Concat(old.dimension, model:convert_all(old.modules))
end)

define("DepthConcat", function(old, model)
  return layers.DepthConcat(old.dimension, model:convert_all(old.modules))
end)

define("Parallel", function(old, model)
  local layer = layers.Parallel(old.outputDimension, model:convert_all(old.modules))
  layer.input_dim = number(old, "inputDimension")
  return layer
end)

define("DataParallelTable", function(old, model)
  return model:convert(old.modules[1])
end)

define("gModule", function(old, model)
  local steps, places, modules = {}, {}, {}
  for i, node in ipairs(old.forwardnodes) do
    local data, parents = node.data, {}
    for k, parent in ipairs(data.mapindex or {}) do
      parents[k] = places[parent] or check.fail("its nodes are not in order")
    end
    check.that((#parents == 0) == (i == 1), "each node", "one that depends on the input", i)
    modules[#modules + 1] = data.module
    steps[i], places[data] =
      { parents = parents, module = data.module and #modules, item = data.selectindex }, i
  end
  check.that(places[old.outnode.data] == #steps, "its output", "the last node", places[old.outnode.data])
  local graph = layers.Graph(model:convert_all(modules))
  graph.steps = steps
  return graph
end)

-- Layers with parameters

local function has(x)
  return check.is_tensor(x) and x:numel() > 0
end

define("Linear", function(old, model)
  local outputs, inputs = unpack(model:tensor(old, "weight").shape)
  return model:fill(nn.Linear(inputs, outputs, has(old.bias), { dtype = old.weight.dtype }), old)
end)

local function convolution(names, axes, class, is_transposed)
  define(names, function(old, model)
    local weight, kernel, groups =
      model:tensor(old, "weight"), along(old, "k", axes), number(old, "groups", 1)
    local count = number(old, "nInputPlane") * number(old, "nOutputPlane") / groups
    for _, size in ipairs(kernel) do
      count = count * size
    end
    check.that(weight:numel() == count, "its weight", ("%.0f numbers"):format(count), weight)
    local layer = nn[class](old.nInputPlane, old.nOutputPlane, kernel, {
      stride = along(old, "d", axes, 1),
      padding = along(old, "pad", axes, old.padding or 0),
      dilation = along(old, "dilation", axes, 1),
      output_padding = is_transposed and along(old, "adj", axes, 0) or nil,
      groups = groups,
      bias = has(old.bias),
      dtype = weight.dtype,
    })
    return model:fill(layer, old)
  end)
end

convolution("SpatialConvolution SpatialConvolutionMM SpatialDilatedConvolution", "HW", "Conv2d")
convolution("VolumetricConvolution VolumetricDilatedConvolution", "THW", "Conv3d")
convolution("SpatialFullConvolution", "HW", "ConvTranspose2d", true)

local function swap_last_two()
  return layers.Lambda("Transpose", function(x)
    return x:transpose(-1, -2)
  end)
end

define("TemporalConvolution", function(old, model)
  check.that((old.padH or 0) == 0, "its padding", "0", old.padH)
  local axis = old.kH and "H" or "W" -- cudnn's is a spatial layer, with time as its height
  local outputs, width = number(old, "outputFrameSize"), number(old, "k" .. axis)
  local weight = model:tensor(old, "weight"):reshape(outputs, width, number(old, "inputFrameSize"))
  local layer =
    nn.Conv1d(old.inputFrameSize, outputs, width, { stride = old["d" .. axis], dtype = weight.dtype })
  model:fill(layer, { weight = weight:transpose(2, 3), bias = old.bias })
  return nn.Sequential(swap_last_two(), layer, swap_last_two())
end)

for name, class in pairs({ [""] = "BatchNorm1d", Spatial = "BatchNorm2d", Volumetric = "BatchNorm3d" }) do
  define(name .. "BatchNormalization", function(old, model)
    local mean, eps = model:tensor(old, "running_mean"), number(old, "eps", 1e-5)
    -- Early versions kept 1 / sqrt(variance + eps).
    local variance = old.running_var or model:tensor(old, "running_std") ^ -2 - eps
    local layer = nn[class](mean:numel(), eps, old.momentum or 0.1, has(old.weight), { dtype = mean.dtype })
    return model:fill(
      layer,
      { weight = old.weight, bias = old.bias, running_mean = mean, running_var = variance }
    )
  end)
end

define("LookupTable", function(old, model)
  refuse(old, "maxNorm")
  local count, width = unpack(model:tensor(old, "weight").shape)
  local options =
    { padding_idx = (old.paddingValue or 0) > 0 and old.paddingValue or nil, dtype = old.weight.dtype }
  return model:fill(nn.Embedding(count, width, options), old)
end)

define("PReLU", function(old, model)
  local weight = model:tensor(old, "weight")
  local layer = model:fill(nn.PReLU(weight:numel(), { dtype = weight.dtype }), old)
  return weight:numel() == 1 and layer or layers.PerChannel(layer)
end)

-- Windows

local function window(old, axes)
  local kernel = along(old, "k", axes)
  return kernel, along(old, "d", axes, kernel), along(old, "pad", axes, 0)
end

for name, axes in pairs({ Spatial = "HW", Volumetric = "THW" }) do
  define(name .. "MaxPooling " .. name .. "DilatedMaxPooling", function(old)
    local kernel, stride, padding = window(old, axes)
    local options = { dilation = along(old, "dilation", axes, 1), ceil_mode = old.ceil_mode or false }
    return nn["MaxPool" .. #axes .. "d"](kernel, stride, padding, options)
  end)
end

define("SpatialAveragePooling", function(old)
  local kernel, stride, padding = window(old, "HW")
  local sums = class_of(old):find("^nn%.") and not old.divide -- as the first version did
  return nn.AvgPool2d(kernel, stride, padding, {
    ceil_mode = old.ceil_mode or false,
    count_include_pad = old.count_include_pad ~= false and not tostring(old.mode):find("EXCLUDE"),
    divisor_override = sums and 1 or nil,
  })
end)

for name, class in pairs({ Max = "AdaptiveMaxPool2d", Average = "AdaptiveAvgPool2d" }) do
  define("SpatialAdaptive" .. name .. "Pooling", function(old)
    return nn[class](along(old, "", "HW"))
  end)
end

define("SpatialUpSamplingNearest", function(old)
  return layers.Unbatched(nn.Upsample({ scale_factor = number(old, "scale_factor"), mode = "nearest" }))
end)

define("PixelShuffle", function(old)
  return nn.PixelShuffle(number(old, "upscaleFactor"))
end)

define("SpatialCrossMapLRN", function(old)
  check.that(number(old, "size") % 2 == 1, "its size", "odd", old.size)
  return layers.Unbatched(nn.LocalResponseNorm(old.size, old.alpha, old.beta, old.k))
end)

for name, mode in pairs({ Zero = "constant", Reflection = "reflect", Replication = "replicate" }) do
  lambda("Spatial" .. name .. "Padding", function(old)
    local margins = along(old, "pad_", "lrtb")
    return function(x)
      return F.pad(x, margins, mode)
    end
  end)
end

-- Element-wise layers

for name, class in pairs({
  ReLU = "ReLU",
  ReLU6 = "ReLU6",
  Tanh = "Tanh",
  Sigmoid = "Sigmoid",
  LogSigmoid = "LogSigmoid",
  Identity = "Identity",
  Contiguous = "Identity",
  Copy = "Identity",
}) do
  define(name, function()
    return nn[class]()
  end)
end

for name, fn in pairs({ Abs = ty.abs, Exp = ty.exp, Log = ty.log, Square = ty.square, Sqrt = ty.sqrt }) do
  lambda(name, function()
    return fn
  end)
end

define("LeakyReLU", function(old)
  return nn.LeakyReLU(number(old, "negval", 0.01))
end)

define("ELU", function(old)
  return nn.ELU(number(old, "alpha", 1))
end)

define("HardTanh Clamp", function(old)
  return nn.Hardtanh(number(old, "min_val", -1), number(old, "max_val", 1))
end)

define("SoftPlus", function(old)
  return nn.Softplus(number(old, "beta", 1), number(old, "threshold", 20))
end)

lambda("Threshold", function(old)
  local threshold, value = number(old, "threshold", 1e-6), number(old, "val", 0)
  return function(x)
    return x:masked_fill(x:le(threshold), value)
  end
end)

for name, operator in pairs({ AddConstant = ty.add, MulConstant = ty.mul }) do
  lambda(name, function(old)
    local constant = number(old, "constant_scalar")
    return function(x)
      return operator(x, constant)
    end
  end)
end

for name, operator in pairs({ SoftMax = F.softmax, LogSoftMax = F.log_softmax }) do
  lambda(name .. " Spatial" .. name, function(old)
    local is_of_whole_sample = old.mode == "CUDNN_SOFTMAX_MODE_INSTANCE"
    return function(x)
      local dim = 2 - x:dim() % 2 -- vectors and images come alone or in a batch
      return is_of_whole_sample and operator(x:flatten(dim), dim):reshape(x.shape) or operator(x, dim)
    end
  end)
end

for name, class in pairs({ Dropout = "Dropout", SpatialDropout = "Dropout2d" }) do
  define(name, function(old)
    refuse(old, "stochastic_inference")
    local share = number(old, "p", 0.5)
    if old.v2 then
      return nn[class](share)
    end
    -- These scale down in evaluation, where later ones scale up in training.
    return nn.Sequential(
      nn[class](share),
      layers.Lambda("MulConstant", function(x)
        return x * (1 - share)
      end)
    )
  end)
end

-- Shapes

local function product(list, first, last)
  local count = 1
  for i = first or 1, last or #list do
    count = count * list[i]
  end
  return count
end

lambda("Reshape", function(old)
  local shape, has_batch = sizes(old.size), old.batchMode
  return function(x)
    local is_alone = has_batch == false or not has_batch and x:numel() == product(shape) and #x ~= 1
    return x:reshape(is_alone and shape or { #x, unpack(shape) })
  end
end)

lambda("View", function(old)
  local shape, sample_rank = sizes(old.size), old.numInputDims and number(old, "numInputDims")
  return function(x)
    local outer = math.max(x:dim() - (sample_rank or x:dim()), 0)
    local batch = product(shape) < 0 and product(x.shape, 1, outer) or x:numel() / product(shape)
    local is_batch = batch % 1 == 0 and (batch ~= 1 or outer > 0)
    return x:reshape(is_batch and { batch, unpack(shape) } or shape)
  end
end)

lambda("Transpose", function(old)
  refuse(old, "numInputDims")
  local swaps = {}
  for i, swap in ipairs(old.permutations) do
    swaps[i] = { swap[1], swap[2] }
  end
  return function(x)
    for _, swap in ipairs(swaps) do
      x = x:transpose(swap[1], swap[2])
    end
    return x
  end
end)

lambda("Select", function(old)
  local dim, position = number(old, "dimension"), number(old, "index")
  return function(x)
    return x:select(dim, position)
  end
end)

define("Narrow", function(old)
  local first, length = number(old, "index"), number(old, "length", 1)
  check.that(first > 0, "its index", "positive", first)
  return nn.Slice(number(old, "dimension"), first, length < 0 and length or first + length - 1)
end)

lambda("Sum Mean", function(old)
  local dim, sample_rank, keeps = number(old, "dimension", 1), old.nInputDims, old.squeeze == false
  local reduce = (old.sizeAverage or class_of(old) == "nn.Mean") and ty.mean or ty.sum
  return function(x)
    return reduce(x, batched(dim, x, sample_rank), { keepdim = keeps or x:dim() == 1 })
  end
end)

lambda("Normalize", function(old)
  local p, eps = number(old, "p"), number(old, "eps", 1e-10)
  check.that(p > 0 and p < math.huge, "its p", "positive and finite", p)
  return function(x)
    return x / ((x:abs() ^ p):sum(-1, { keepdim = true }) + eps) ^ (1 / p)
  end
end)

-- Lists

for name, operator in pairs({ Add = ty.add, Sub = ty.sub, Mul = ty.mul, Div = ty.div, Max = ty.maximum }) do
  lambda("C" .. name .. "Table", function()
    return function(inputs)
      check.that(type(inputs) == "table", "the input", "a list", inputs)
      local result = inputs[1]
      for i = 2, #inputs do
        result = operator(result, inputs[i])
      end
      return result
    end
  end)
end

lambda("JoinTable", function(old)
  local dim, sample_rank = number(old, "dimension"), old.nInputDims
  return function(inputs)
    return ty.cat(inputs, batched(dim, inputs[1], sample_rank))
  end
end)

lambda("SplitTable", function(old)
  local dim, sample_rank = number(old, "dimension"), old.nInputDims
  return function(x)
    return x:unbind(batched(dim, x, sample_rank))
  end
end)

lambda("SelectTable", function(old)
  local key = old.index
  return function(inputs)
    return inputs[type(key) == "number" and key < 0 and #inputs + key + 1 or key]
  end
end)

local function flatten(value, list)
  if type(value) ~= "table" then
    list[#list + 1] = value
    return list
  end
  for _, item in ipairs(value) do
    flatten(item, list)
  end
  return list
end

lambda("FlattenTable", function()
  return function(inputs)
    return flatten(inputs, {})
  end
end)

return converters
