---What all distributions share. The public methods check their arguments, and each family supplies the mathematics as
---`_log_prob(value)`, `_draw(shape, generator)`, `_cdf`, `_icdf`, `_entropy`, `_mean`, `_variance` and `_mode`.
local check = require("tycho.check")
local object = require("tycho.distributions.object")
local ranges = require("tycho.distributions.ranges")
local shapes = require("tycho.distributions.shapes")
local ty = require("tycho")

---The class that all distributions extend. A draw's shape is `sample_shape`, then `batch_shape`, then `event_shape`.
---
---    local Point = ty.distributions.Distribution:extend("Point")
---    function Point:sample() return ty.zeros(self.batch_shape) end
---    Point({ 3 }):sample()
---@class tycho.distributions.Distribution
---@field batch_shape integer[] Of the independent distributions that it holds.
---@field event_shape integer[] Of one value of one of them.
---@field has_rsample boolean
---@field mean tycho.Tensor
---@field mode tycho.Tensor
---@field variance tycho.Tensor
---@field stddev tycho.Tensor
---@field [string] any
local Distribution = object.class(nil, "Distribution", "distribution")

Distribution.has_rsample, Distribution.validate_args = false, true
Distribution._computed = {}
for name in
  ("mean mode variance stddev support probs logits covariance_matrix precision_matrix scale_tril"):gmatch(
    "%S+"
  )
do
  Distribution._computed[name] = true
end

local read_shapes = check.signature("Distribution", "batch_shape? event_shape?")

---@param ... any batch_shape, event_shape
function Distribution:init(...)
  local args = read_shapes(...)
  self.batch_shape = shapes.checked("batch_shape", args.batch_shape or {})
  self.event_shape = shapes.checked("event_shape", args.event_shape or {})
end

---Makes a subclass, which defines `init` and such of `rsample`, `sample`, `log_prob` and `entropy` as it has.
---
---    local Mine = ty.distributions.Distribution:extend("Mine")
---@param name string
---@return any
function Distribution:extend(name, ...)
  check.no_more("extend", ...)
  return object.class(self, name)
end

---@return string
function Distribution:_describe()
  return ("%s(batch %s, event %s)"):format(
    self.class_name,
    shapes.format(self.batch_shape),
    shapes.format(self.event_shape)
  )
end

---The dtype for counts and for what is derived from the parameters, which half precision is too coarse for.
---@param x? { dtype: string } To use in place of the parameters.
---@return string
function Distribution:_exact_dtype(x)
  return (x or self).dtype == "float64" and "float64" or "float32"
end

---Formulas are computed in that dtype, or in float64 for a family whose `_terms_cancel`, as logarithms of large gamma
---functions do.
---@return tycho.distributions.Distribution
function Distribution:_for_formulas()
  local dtype = self._terms_cancel and "float64" or self:_exact_dtype()
  if not self._ranks or dtype == self.dtype then
    return self
  end
  local wide = object.copy(self)
  wide.dtype = dtype
  for name in pairs(self._ranks) do
    wide[name] = self[name]:to(dtype)
  end
  return wide
end

---Gives the result of such a formula the dtype of what went into it. Autocast keeps float32, as it does for losses.
---@param y tycho.Tensor
---@param other { dtype: string }
---@return tycho.Tensor
function Distribution:_rounded(y, other)
  local keeps_dtype = self.dtype == other.dtype and not ty.autocast_dtype()
  return y:to(keeps_dtype and self.dtype or other.dtype == "float64" and "float64" or self:_exact_dtype())
end

---@param name string
---@param x? tycho.Tensor
---@return tycho.Tensor
function Distribution:_hand_to(name, x)
  local formula = self["_" .. name] or check.fail("%s has no %s", self.class_name, name)
  local wide, is_float = self:_for_formulas(), x and x:is_floating_point()
  if wide == self then
    return formula(self, x)
  end
  local y = formula(wide, x and is_float and x.dtype ~= "float64" and x:to(wide.dtype) or x)
  return y:is_floating_point() and self:_rounded(y, is_float and x or self) or y
end

---@return tycho.distributions.Range
function Distribution:_support() -- luacheck: no self
  return ranges.real
end

---@return tycho.Tensor
function Distribution:_stddev()
  return self.variance:sqrt()
end

---One that was made of numbers alone moves to where its values, or the other distribution, are.
---@param other { dtype: string, device: string }
---@return tycho.distributions.Distribution
function Distribution:_beside(other)
  local dtype = other.dtype == "float64" and "float64" or self.dtype
  if not self._numbers or not other.device or (other.device == self.device and dtype == self.dtype) then
    return self
  end
  local moved = object.copy(self)
  moved.dtype, moved.device = dtype, other.device
  for name, number in pairs(self._numbers) do
    moved[name] = moved:_number(number):expand(self.batch_shape)
  end
  return moved
end

---@param number number
---@param dtype? string
---@return tycho.Tensor
function Distribution:_number(number, dtype)
  return ty.full({}, number, { dtype = dtype or self.dtype, device = self.device })
end

---A tensor of the batch's shape.
---@param number number
---@return tycho.Tensor
function Distribution:_filled(number)
  return self:_number(number):expand(self.batch_shape)
end

---Checks a value, and gives it with the distribution that suits it.
---@param value any
---@param range? tycho.distributions.Range
---@return tycho.distributions.Distribution
---@return tycho.Tensor
function Distribution:_meet(value, range)
  if type(value) == "number" then
    value = self:_number(value, self:_exact_dtype())
  end
  check.that(check.is_tensor(value) and not value:is_complex(), "value", "a number or a real tensor", value)
  local own = self:_beside(value)
  local batch, event = shapes.split(value.shape, #self.event_shape)
  if #self.event_shape > 0 and shapes.format(event) ~= shapes.format(self.event_shape) then
    check.that(
      false,
      self.class_name .. ": value",
      "a tensor whose shape ends in " .. shapes.format(self.event_shape),
      value
    )
  end
  shapes.broadcast(self.class_name, batch, self.batch_shape)
  if not value:is_floating_point() and not self._takes_integers then
    value = value:to(own:_exact_dtype())
  end
  if self.validate_args then
    ranges.check(self.class_name .. ": value", value, range or own.support)
  end
  return own, value
end

-- ---- Drawing ----

---Uniform draws that are neither 0 nor 1, in float32 or better.
---@param shape integer[]
---@param generator? tycho.Generator
---@return tycho.Tensor
function Distribution:_uniform(shape, generator)
  local dtype = self:_exact_dtype()
  return ty.rand(shape, { dtype = dtype, device = self.device, generator = generator })
    :clamp_min(ty.finfo(dtype).eps / 4)
end

---@param shape integer[]
---@param generator? tycho.Generator
---@return tycho.Tensor
function Distribution:_normal(shape, generator)
  return ty.randn(shape, { dtype = self.dtype, device = self.device, generator = generator })
end

---@param shape integer[] The sample's, followed by the batch's.
---@param generator? tycho.Generator
---@return tycho.Tensor
function Distribution:_draw(shape, generator)
  if not self._icdf then
    check.fail("%s has no sample", self.class_name)
  end
  return self:_icdf(self:_uniform(shape, generator)):to(self.dtype)
end

local read_sample = check.signature("sample", "sample_shape? * generator?")

---Draws values through which gradients reach the parameters. Only those with `has_rsample` can.
---
---    ty.distributions.Normal(ty.parameter(ty.zeros(2)), 1):rsample({ 4 })
---@param ... any sample_shape, generator
---@return tycho.Tensor
function Distribution:rsample(...)
  local args = read_sample(...)
  if not self.has_rsample then
    check.fail("%s has no rsample, since its draws have no gradient; use sample", self.class_name)
  end
  return self:_draw(
    shapes.joined(shapes.checked("sample_shape", args.sample_shape or {}), self.batch_shape),
    args.generator
  )
end

---Draws values, of shape `sample_shape` followed by the batch's and the event's, outside the tape.
---
---    ty.distributions.Normal(0, 1):sample({ 4 })
---@param ... any sample_shape, generator
---@return tycho.Tensor
function Distribution:sample(...)
  local args = read_sample(...)
  local leading = shapes.checked("sample_shape", args.sample_shape or {})
  if self.rsample ~= Distribution.rsample then
    return ty.no_grad(self.rsample, self, ...)
  end
  return ty.no_grad(self._draw, self, shapes.joined(leading, self.batch_shape), args.generator)
end

-- ---- Measuring ----

---The logarithm of the density or probability of each value, which broadcasts with the batch.
---
---    ty.distributions.Normal(0, 1):log_prob(ty.randn(4))
---@param value tycho.Tensor|number
---@return tycho.Tensor
function Distribution:log_prob(value, ...)
  check.no_more("log_prob", ...)
  local own, x = self:_meet(value)
  return own:_hand_to("log_prob", x)
end

---The probability of a draw of at most `value`.
---
---    ty.distributions.Normal(0, 1):cdf(ty.tensor(1.96))
---@param value tycho.Tensor|number
---@return tycho.Tensor
function Distribution:cdf(value, ...)
  check.no_more("cdf", ...)
  local own, x = self:_meet(value)
  return own:_hand_to("cdf", x)
end

---The inverse of `cdf`: the quantile of each probability.
---
---    ty.distributions.Normal(0, 1):icdf(ty.tensor(0.975))
---@param value tycho.Tensor|number
---@return tycho.Tensor
function Distribution:icdf(value, ...)
  check.no_more("icdf", ...)
  local own, x = self:_meet(value, ranges.unit)
  return own:_hand_to("icdf", x)
end

---The entropy of each distribution in the batch.
---
---    ty.distributions.Normal(0, 1):entropy()
---@return tycho.Tensor
function Distribution:entropy(...)
  check.no_more("entropy", ...)
  return self:_hand_to("entropy"):expand(self.batch_shape)
end

---The exponential of the entropy.
---
---    ty.distributions.Categorical(ty.ones(3)):perplexity()
---@return tycho.Tensor
function Distribution:perplexity(...)
  return self:entropy(...):exp()
end

---All values of a distribution that has few, along a new first dimension. They are expanded over the batch unless
---`expand` is false.
---
---    ty.distributions.Categorical(ty.ones(3)):enumerate_support()
---@param expand? boolean
---@return tycho.Tensor
function Distribution:enumerate_support(expand, ...)
  check.no_more("enumerate_support", ...)
  local values = self:_hand_to("enumerate_support")
  for _ in ipairs(self.batch_shape) do
    values = values:unsqueeze(2)
  end
  return expand == false and values
    or values:expand(shapes.joined({ #values }, self.batch_shape, self.event_shape))
end

-- ---- Expanding ----

---Brings the parameters of a copy to its new `batch_shape`.
function Distribution:_expand()
  for name, rank in pairs(self._ranks or check.fail("%s has no expand", self.class_name)) do
    local _, own = shapes.split(self[name].shape, rank)
    self[name] = shapes.expanded(self[name], shapes.joined(self.batch_shape, own))
  end
end

---The same distributions, repeated without a copy to fill a larger batch.
---
---    ty.distributions.Normal(0, 1):expand({ 4 })
---@param batch_shape integer[]
---@return tycho.distributions.Distribution
function Distribution:expand(batch_shape, ...)
  check.no_more("expand", ...)
  local copy = object.copy(self)
  copy.batch_shape = shapes.checked("batch_shape", batch_shape)
  if
    shapes.format(shapes.broadcast("expand", self.batch_shape, batch_shape)) ~= shapes.format(batch_shape)
  then
    check.fail(
      "expand: the batch %s does not expand to %s",
      shapes.format(self.batch_shape),
      shapes.format(batch_shape)
    )
  end
  copy:_expand()
  return copy
end

return Distribution
