local check = require("tycho.check")
local deferred = require("tycho.nn.deferred")
local F = require("tycho.nn.functional")
local Module = require("tycho.nn.module")

---`x1' W x2 + b`, with a matrix W for each output.
---
---    nn.Bilinear(4, 3, 10)(ty.randn(2, 4), ty.randn(2, 3))
---@class tycho.nn.Bilinear: tycho.nn.Module
---@field weight tycho.Tensor Shape [out_features, in1_features, in2_features].
---@field bias? tycho.Tensor
---@field in1_features integer
---@field in2_features integer
---@field out_features integer
local Bilinear = Module:extend("Bilinear")

local read = check.signature(
  "nn.Bilinear",
  "in1_features in2_features out_features bias? * device? dtype?",
  { bias = true }
)

---@param ... any in1_features, in2_features, out_features, bias
function Bilinear:init(...)
  local args, shape = read(...), {}
  for i, name in ipairs({ "out_features", "in1_features", "in2_features" }) do
    check.positive_integer("nn.Bilinear: " .. name, args[name])
    self[name], shape[i] = args[name], args[name]
  end
  check.type("nn.Bilinear: bias", args.bias, "boolean")
  local options = { device = args.device, dtype = args.dtype }
  self.weight = deferred.parameter(shape, options)
  self.bias = args.bias and deferred.parameter({ args.out_features }, options) or nil
  self:reset_parameters()
end

function Bilinear:reset_parameters()
  local bound = 1 / math.sqrt(self.in1_features)
  for _, parameter in ipairs({ self.weight, self.bias }) do
    parameter:detach():uniform_(-bound, bound)
  end
end

---@param input1 tycho.Tensor
---@param input2 tycho.Tensor
---@return tycho.Tensor
function Bilinear:forward(input1, input2)
  return F.bilinear(input1, input2, self.weight, self.bias)
end

---@return string
function Bilinear:extra_repr()
  return ("%d, %d -> %d"):format(self.in1_features, self.in2_features, self.out_features)
end

return Bilinear
