local check = require("tycho.check")
local deferred = require("tycho.nn.deferred")
local F = require("tycho.nn.functional")
local Module = require("tycho.nn.module")

---`x W' + b` over the last dimension.
---
---    nn.Linear(4, 10)(ty.randn(2, 4))
---@class tycho.nn.Linear: tycho.nn.Module
---@field weight tycho.Tensor Shape [out_features, in_features].
---@field bias? tycho.Tensor
local Linear = Module:extend("Linear")

---@type string|false For ty.quantize.
Linear.quantizable = "weight"

local read = check.signature("nn.Linear", "in_features out_features bias? * device? dtype?", { bias = true })

---@param ... any in_features, out_features, bias
function Linear:init(...)
  local args = read(...)
  check.positive_integer("nn.Linear: in_features", args.in_features)
  check.positive_integer("nn.Linear: out_features", args.out_features)
  check.type("nn.Linear: bias", args.bias, "boolean")
  local options = { device = args.device, dtype = args.dtype }
  self.in_features, self.out_features = args.in_features, args.out_features
  self.weight = deferred.parameter({ args.out_features, args.in_features }, options)
  self.bias = args.bias and deferred.parameter({ args.out_features }, options) or nil
  self:reset_parameters()
end

function Linear:reset_parameters()
  local bound = 1 / math.sqrt(self.in_features)
  for _, parameter in ipairs({ self.weight, self.bias }) do
    parameter:detach():uniform_(-bound, bound)
  end
end

---@param x tycho.Tensor Shape [..., in_features].
---@return tycho.Tensor
function Linear:forward(x)
  return F.linear(x, self.weight, self.bias)
end

---@return string
function Linear:extra_repr()
  return ("%d -> %d%s"):format(self.in_features, self.out_features, self.bias and "" or ", no bias")
end

return Linear
