---Matmuls, norms, dropout and losses.
local F = require("tycho.nn.functional")
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local ty = require("tycho")

define("MatMul", "A B", "", function(_, a, b)
  return a:matmul(b)
end)

define(
  "Gemm",
  "A B C?",
  "alpha:float=1 beta:float=1 transA:flag transB:flag broadcast:flag",
  function(node, a, b, c)
    a, b = node.transA and a:dim() > 1 and a:transpose(-2, -1) or a, node.transB and b:t() or b
    if a:dim() ~= 2 then
      local product = a:matmul(b) * node.alpha
      return (c and node.beta ~= 0 and product + c * node.beta or product):type_as(a)
    elseif not c then
      return node.alpha == 1 and a:mm(b) or a:mm(b) * node.alpha
    elseif node.alpha == 1 and node.beta == 1 and c:dim() == 1 and #c == b:size(2) then
      return F.linear(a, b:t(), c)
    end
    return ty.addmm(c, a, b, { alpha = node.alpha, beta = node.beta })
  end
)

define("Einsum", "inputs...", "equation:text!", function(node, ...)
  return ty.einsum(node.equation, { ... })
end)

local function dims_from(first, rank)
  local dims = {}
  for d = first, rank do
    dims[#dims + 1] = d
  end
  return dims
end

local batch_norm = define(
  "BatchNormalization",
  "X scale B input_mean input_var",
  "epsilon:float=1e-5 momentum:float=0.9 training_mode:flag spatial:flag=1 is_test:flag",
  function(node, x, scale, bias, mean, variance)
    if not node.training_mode then
      return F.batch_norm(x, mean:detach(), variance:detach(), scale, bias, false, 0, node.epsilon)
    end
    local seen_variance, seen_mean = x:detach():var_mean({ 1, unpack(dims_from(3, x:dim())) }, false)
    return F.batch_norm(x, nil, nil, scale, bias, true, 0, node.epsilon),
      seen_mean:lerp(mean, node.momentum),
      seen_variance:lerp(variance, node.momentum)
  end
)
batch_norm.statistics = { [4] = true, [5] = true }

function batch_norm.unsupported(node)
  local trains = node.opset < 7 and not node.is_test or node.output_count > 1 and not node.training_mode
  return not node.spatial and "with spatial = 0" or trains and "in training mode before opset 14" or nil
end

define("InstanceNormalization", "input scale B", "epsilon:float=1e-5", function(node, x, scale, bias)
  return F.group_norm(x, x:size(2), scale, bias, node.epsilon)
end)

define(
  "GroupNormalization",
  "X scale bias",
  "epsilon:float=1e-5 num_groups:int! stash_type:int",
  function(node, x, scale, bias)
    if node.opset < 21 and scale:numel() == node.num_groups then -- which had one of each for a group
      local members = x:size(2) / node.num_groups
      scale, bias = scale:repeat_interleave(members), bias:repeat_interleave(members)
    end
    return F.group_norm(x, node.num_groups, scale, bias, node.epsilon)
  end
)

define(
  "LayerNormalization",
  "X Scale B?",
  "axis:int=-1 epsilon:float=1e-5 stash_type:dtype=float32",
  function(node, x, scale, bias)
    local dim = define.dim(node.axis, x:dim())
    local shape = { unpack(x.shape, dim) }
    local y
    if scale:dim() <= #shape and (not bias or bias:dim() <= #shape) then
      y = F.layer_norm(x, shape, scale:expand(shape), bias and bias:expand(shape), node.epsilon)
    else
      y = F.layer_norm(x, shape, { eps = node.epsilon }) * scale + (bias or 0)
    end
    if node.output_count == 1 then
      return y
    end
    local variance, mean = x:to(node.stash_type):var_mean(dims_from(dim, x:dim()), false, true)
    return y, mean, (variance + node.epsilon):rsqrt()
  end
)

define("MeanVarianceNormalization", "X", "axes:ints epsilon:float=1e-9", function(node, x)
  local dims = define.dims(node.axes or { 0, 2, 3 }, x:dim())
  local wide = x.dtype == "float64" and x or x:float()
  local deviation, mean = wide:std_mean(dims[1] and dims or dims_from(1, x:dim()), false, true)
  return ((wide - mean) / (deviation + node.epsilon)):type_as(x)
end)

define("LpNormalization", "input", "axis:int=-1 p:int=2", function(node, x)
  local norm = x:norm(node.p, define.dim(node.axis, x:dim()), true)
  return x / norm:masked_fill(norm:eq(0), 1)
end)

-- For an even size, ONNX's window reaches one channel further up, and PyTorch's one further down.
define("LRN", "X", "alpha:float=1e-4 beta:float=0.75 bias:float=1 size:int!", function(node, x)
  if node.size % 2 == 0 then
    return F.local_response_norm(x:flip(2), node.size, node.alpha, node.beta, node.bias):flip(2)
  end
  return F.local_response_norm(x, node.size, node.alpha, node.beta, node.bias)
end)

define(
  "Dropout",
  "data $ratio? $training_mode?",
  "ratio:float=0.5 seed:int is_test:flag",
  function(node, x, ratio, training)
    ratio = ratio or node.ratio
    local mask_type = node.opset < 10 and x.dtype or "bool"
    if ratio == 0 or not (training == 1 or node.opset < 7 and not node.is_test) then
      return x, node.output_count > 1 and ty.ones_like(x, { dtype = mask_type }) or nil
    end
    check.that(ratio > 0 and ratio < 1, "ratio", "at least 0 and below 1", ratio)
    local kept = ty.rand_like(x):ge(ratio)
    return x * kept / (1 - ratio), kept:to(mask_type)
  end
).impure =
  true

local function likelihood_loss(node, log_probabilities, target, weight)
  local options = { reduction = node.reduction, ignore_index = (node.ignore_index or -2 ^ 52) + 1 }
  return F.nll_loss(log_probabilities, target:long() + 1, weight, options)
end

local loss_attributes = "ignore_index:int reduction:none|sum|mean=mean"

define("NegativeLogLikelihoodLoss", "input target weight?", loss_attributes, likelihood_loss).statistics =
  { [3] = true }

define("SoftmaxCrossEntropyLoss", "scores labels weights?", loss_attributes, function(node, scores, ...)
  local log_probabilities = scores:log_softmax(2)
  return likelihood_loss(node, log_probabilities, ...), log_probabilities
end).statistics =
  { [3] = true }
