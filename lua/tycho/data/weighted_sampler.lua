local check = require("tycho.check")
local class = require("tycho.support.class")
local ty = require("tycho")

---Draws an epoch's samples with chances in proportion to their weights.
---
---    data.Loader(set, { batch_size = 64, sampler = data.WeightedRandomSampler(weights, set:size()) })
---@class tycho.data.WeightedRandomSampler: tycho.data.Sampler
---@field weights tycho.Tensor
---@field num_samples integer
---@field replacement boolean
---@overload fun(weights: number[]|tycho.Tensor, num_samples?: integer, replacement?: boolean): self
local WeightedRandomSampler = class(nil, "sampler")

local NAME = "data.WeightedRandomSampler"
local read = check.signature(NAME, "weights num_samples? replacement?", { replacement = true })

---@param ... any
function WeightedRandomSampler:init(...)
  local args = read(...)
  local weights = type(args.weights) == "table" and ty.tensor(args.weights, { dtype = "float64" })
    or args.weights
  check.that(
    check.is_tensor(weights) and weights:dim() == 1,
    NAME .. ": weights",
    "one for each sample",
    weights
  )
  self.weights = weights:detach():to("cpu"):to("float64")
  self.num_samples, self.replacement = args.num_samples or #weights, args.replacement
  check.positive_integer(NAME .. ": num_samples", self.num_samples)
  check.type(NAME .. ": replacement", self.replacement, "boolean")
end

---@return integer
function WeightedRandomSampler:size()
  return self.num_samples
end

---@return tycho.Tensor
function WeightedRandomSampler:positions()
  return ty.multinomial(self.weights, self.num_samples, self.replacement)
end

return WeightedRandomSampler
