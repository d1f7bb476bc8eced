---Activations and dropout.
local check = require("tycho.check")
local F = require("tycho.nn.functional")
local layer = require("tycho.nn.stateless").layer
local Module = require("tycho.nn.module")
local ty = require("tycho")

local layers = {}

local function plain(name, operator, signature)
  return layer(name, signature, {}, function(_, x)
    return operator(x)
  end)
end

---`max(x, 0)`.
---
---    nn.ReLU()(ty.randn(2, 4))
layers.ReLU = plain("ReLU", F.relu, "inplace?")

---`x * sigmoid(x)`.
---
---    nn.SiLU()(ty.randn(2, 4))
layers.SiLU = plain("SiLU", F.silu, "inplace?")

---`1 / (1 + exp(-x))`.
---
---    nn.Sigmoid()(ty.randn(2, 4))
layers.Sigmoid = plain("Sigmoid", ty.sigmoid, "")

---The hyperbolic tangent.
---
---    nn.Tanh()(ty.randn(2, 4))
layers.Tanh = plain("Tanh", ty.tanh, "")

---x, held between 0 and 6.
---
---    nn.ReLU6()(ty.randn(2, 4))
layers.ReLU6 = plain("ReLU6", F.relu6, "inplace?")

---The ELU scaled to keep mean 0 and variance 1.
---
---    nn.SELU()(ty.randn(2, 4))
layers.SELU = plain("SELU", F.selu, "inplace?")

---`x * tanh(softplus(x))`.
---
---    nn.Mish()(ty.randn(2, 4))
layers.Mish = plain("Mish", F.mish, "inplace?")

---`(x + 3) / 6`, held between 0 and 1.
---
---    nn.Hardsigmoid()(ty.randn(2, 4))
layers.Hardsigmoid = plain("Hardsigmoid", F.hardsigmoid, "inplace?")

---`x * hardsigmoid(x)`.
---
---    nn.Hardswish()(ty.randn(2, 4))
layers.Hardswish = plain("Hardswish", F.hardswish, "inplace?")

---`log(sigmoid(x))`.
---
---    nn.LogSigmoid()(ty.randn(2, 4))
layers.LogSigmoid = plain("LogSigmoid", F.logsigmoid, "")

---`x / (1 + abs(x))`.
---
---    nn.Softsign()(ty.randn(2, 4))
layers.Softsign = plain("Softsign", F.softsign, "")

---`x - tanh(x)`.
---
---    nn.Tanhshrink()(ty.randn(2, 4))
layers.Tanhshrink = plain("Tanhshrink", F.tanhshrink, "")

---x, or 0 within `lambd` of 0.
---
---    nn.Hardshrink()(ty.randn(2, 4))
layers.Hardshrink = layer("Hardshrink", "lambd?", { lambd = 0.5 }, function(self, x)
  return F.hardshrink(x, self.lambd)
end)

---x, moved toward 0 by `lambd`.
---
---    nn.Softshrink()(ty.randn(2, 4))
layers.Softshrink = layer("Softshrink", "lambd?", { lambd = 0.5 }, function(self, x)
  return F.softshrink(x, self.lambd)
end)

---x above `threshold`, else `value`.
---
---    nn.Threshold(0.1, 20)(ty.randn(2, 4))
layers.Threshold = layer("Threshold", "threshold value inplace?", {}, function(self, x)
  return F.threshold(x, self.threshold, self.value)
end)

---x where it is positive, else `alpha * (exp(x / alpha) - 1)`.
---
---    nn.CELU()(ty.randn(2, 4))
layers.CELU = layer("CELU", "alpha? inplace?", { alpha = 1 }, function(self, x)
  return F.celu(x, self.alpha)
end)

---x, held between `min_val` and `max_val`.
---
---    nn.Hardtanh()(ty.randn(2, 4))
layers.Hardtanh = layer(
  "Hardtanh",
  "min_val? max_val? inplace?",
  { min_val = -1, max_val = 1 },
  function(self, x)
    return F.hardtanh(x, self.min_val, self.max_val)
  end
)

---x where it is positive, else x times `negative_slope`.
---
---    nn.LeakyReLU(0.2)(ty.randn(2, 4))
layers.LeakyReLU = layer("LeakyReLU", "negative_slope? inplace?", { negative_slope = 0.01 }, function(self, x)
  return F.leaky_relu(x, self.negative_slope)
end)

---x where it is positive, else `alpha * (exp(x) - 1)`.
---
---    nn.ELU()(ty.randn(2, 4))
layers.ELU = layer("ELU", "alpha? inplace?", { alpha = 1 }, function(self, x)
  return F.elu(x, self.alpha)
end)

---x times the normal distribution function of x; `{ approximate = "tanh" }` is GPT-2's form.
---
---    nn.GELU()(ty.randn(2, 4))
layers.GELU = layer("GELU", "approximate?", { approximate = "none" }, function(self, x)
  return F.gelu(x, { approximate = self.approximate })
end, function(args, owner)
  check.one_of(owner .. ": approximate", args.approximate, { "none", "tanh" })
end)

---`log(1 + exp(beta * x)) / beta`, and x itself beyond `threshold`.
---
---    nn.Softplus()(ty.randn(2, 4))
layers.Softplus = layer("Softplus", "beta? threshold?", { beta = 1, threshold = 20 }, function(self, x)
  return F.softplus(x, self.beta, self.threshold)
end)

local function along(name, operator, signature, defaults)
  return layer(name, signature, defaults, function(self, x)
    return operator(x, self.dim)
  end, function(args, owner)
    local dim = args.dim
    check.that(
      type(dim) == "number" and dim % 1 == 0 and dim ~= 0,
      owner .. ": dim",
      "a dimension, from 1 or -1",
      dim
    )
  end)
end

---Turns scores into probabilities along `dim`.
---
---    nn.Softmax(-1)(ty.randn(2, 4))
layers.Softmax = along("Softmax", F.softmax, "dim", {})

---Turns scores into log-probabilities along `dim`.
---
---    nn.LogSoftmax(-1)(ty.randn(2, 4))
layers.LogSoftmax = along("LogSoftmax", F.log_softmax, "dim", {})

---The softmax of `-x` along `dim`.
---
---    nn.Softmin(-1)(ty.randn(2, 4))
layers.Softmin = along("Softmin", F.softmin, "dim", {})

---The first half of `dim` times the sigmoid of the second half.
---
---    nn.GLU()(ty.randn(2, 4))
layers.GLU = along("GLU", F.glu, "dim?", { dim = -1 })

local function dropping(name, operator)
  return layer(name, "p? inplace?", { p = 0.5 }, function(self, x)
    return operator(x, self.p, self.training)
  end, function(args, owner)
    check.range(owner .. ": p", args.p, 0, 1)
  end)
end

---In training, zeroes each element with probability `p` and scales up the rest.
---
---    nn.Dropout()(ty.randn(2, 4))
layers.Dropout = dropping("Dropout", F.dropout)

---Dropout of whole channels of sequences.
---
---    nn.Dropout1d()(ty.ones(2, 4, 3))
layers.Dropout1d = dropping("Dropout1d", F.dropout1d)

---Dropout of whole channels of images.
---
---    nn.Dropout2d()(ty.ones(2, 4, 3, 3))
layers.Dropout2d = dropping("Dropout2d", F.dropout2d)

---Dropout of whole channels of volumes.
---
---    nn.Dropout3d()(ty.ones(2, 4, 1, 2, 2))
layers.Dropout3d = dropping("Dropout3d", F.dropout3d)

---Dropout for SELU networks, which keeps a mean of 0 and a variance of 1.
---
---    nn.AlphaDropout(0.1)(ty.randn(2, 4))
layers.AlphaDropout = dropping("AlphaDropout", F.alpha_dropout)

---The same for whole channels.
---
---    nn.FeatureAlphaDropout(0.1)(ty.randn(2, 4, 3))
layers.FeatureAlphaDropout = dropping("FeatureAlphaDropout", F.feature_alpha_dropout)

---A leaky ReLU whose slopes are drawn from `lower` to `upper` in training.
---
---    nn.RReLU()(ty.randn(2, 4))
layers.RReLU = layer("RReLU", "lower? upper? inplace?", { lower = 1 / 8, upper = 1 / 3 }, function(self, x)
  return F.rrelu(x, self.lower, self.upper, self.training)
end)

---A leaky ReLU that learns its slope: one in all, or one for each channel.
---
---    nn.PReLU()(ty.randn(2, 4))
---@class tycho.nn.PReLU: tycho.nn.Module
---@field weight tycho.Tensor
local PReLU = Module:extend("PReLU")
layers.PReLU = PReLU

local read =
  check.signature("nn.PReLU", "num_parameters? init? * device? dtype?", { num_parameters = 1, init = 0.25 })

---@param ... any num_parameters, init
function PReLU:init(...)
  local args = read(...)
  check.positive_integer("nn.PReLU: num_parameters", args.num_parameters)
  check.type("nn.PReLU: init", args.init, "number")
  self.num_parameters, self.initial_slope = args.num_parameters, args.init
  self.weight =
    ty.parameter(ty.full({ args.num_parameters }, args.init, { device = args.device, dtype = args.dtype }))
end

function PReLU:reset_parameters()
  self.weight:detach():fill_(self.initial_slope)
end

---@param x tycho.Tensor
---@return tycho.Tensor
function PReLU:forward(x)
  return F.prelu(x, self.weight)
end

---@return string
function PReLU:extra_repr()
  return tostring(self.num_parameters)
end

return layers
