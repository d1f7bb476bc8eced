---Distributions over classes, which lie along the last dimension of `probs` or of `logits`. Both become fields:
---`probs` sums to 1, and `logits` holds its logarithms, in float32 or better.
local Binomial = require("tycho.distributions.trials").Binomial
local Distribution = require("tycho.distributions.distribution")
local check = require("tycho.check")
local family = require("tycho.distributions.family")
local ranges = require("tycho.distributions.ranges")
local shapes = require("tycho.distributions.shapes")
local ty = require("tycho")

local Classes = Distribution:extend("Classes")

function Classes:_prepare()
  if rawget(self, "probs") then
    local weights = self.probs:to(self:_exact_dtype())
    self.probs = weights / weights:abs():sum(-1, true)
    -- The logarithm is kept away from zeros, whose gradient would be 0 / 0.
    local impossible = self.probs:eq(0)
    self.logits = self.probs:masked_fill(impossible, 1):log():masked_fill(impossible, -math.huge)
  else
    self.logits = self.logits:to(self:_exact_dtype()):log_softmax(-1)
    self.probs = self.logits:exp()
  end
  self._ranks.probs, self._ranks.logits = 1, 1
  self.event_shape = self._takes_integers and {} or { self.probs:size(-1) }
end

---@param shape integer[] The sample's, followed by the batch's.
---@param generator? tycho.Generator
---@return tycho.Tensor
function Classes:_draw_classes(shape, generator)
  local count = shapes.product((shapes.split(shape, #self.batch_shape)))
  local draws = self.probs:multinomial(math.max(count, 1), true, { generator = generator })
  return (count == 0 and draws:narrow(-1, 1, 0) or draws):movedim(-1, 1):reshape(shape)
end

---@param classes tycho.Tensor
---@return tycho.Tensor
function Classes:_one_hot(classes)
  return ty.one_hot(classes, self.probs:size(-1)):to(self.dtype)
end

---The sum of `logs`, each as often as its weight says, even if that is 0 and it is infinite.
---@param weights tycho.Tensor
---@param logs tycho.Tensor
---@return tycho.Tensor
local function weighted_sum(weights, logs)
  return (weights * ty.where(weights:eq(0), 0, logs)):sum(-1)
end

function Classes:_entropy_of_one()
  return -weighted_sum(self.probs, self.logits)
end

function Classes:_divergence_of_one(other)
  if self.probs:size(-1) ~= other.probs:size(-1) then
    check.fail("kl_divergence: p has %d classes, and q %d", self.probs:size(-1), other.probs:size(-1))
  end
  return weighted_sum(self.probs, self.logits - other.logits)
end

local WEIGHTS = " probs[]:nonnegative? logits[]?"

---One of several classes, counted from 1.
---
---    local policy = ty.distributions.Categorical({ logits = ty.randn(8, 4) })
---    local loss = -policy:log_prob(policy:sample())
local Categorical = family("Categorical", WEIGHTS, nil, { parent = Classes })
Categorical._takes_integers = true
Categorical._draw, Categorical._entropy = Classes._draw_classes, Classes._entropy_of_one

function Categorical:_support()
  local count = self.probs:size(-1)
  return {
    low = 1,
    high = count,
    whole = true,
    wanted = "a class: counting starts at 1, and there are " .. count,
  }
end

function Categorical:_number(number)
  return ty.full({}, number, { dtype = "float64", device = self.device })
end

---Values that share their logits stand side by side, so that the gradient has no row of classes for each.
function Categorical:_log_prob(x)
  local shape = shapes.broadcast(self.class_name, x.shape, self.batch_shape)
  local leading, batch = shapes.split(shape, #self.batch_shape)
  local logits = shapes.expanded(self.logits, shapes.joined(batch, { self.logits:size(-1) }))
  local classes = shapes.expanded(x:long(), shape)
  if #leading == 0 then
    return logits:gather(-1, classes:unsqueeze(-1)):squeeze(-1)
  end
  classes = classes:reshape(shapes.joined({ shapes.product(leading) }, batch)):movedim(1, -1)
  return logits:gather(-1, classes):movedim(-1, 1):reshape(shape)
end

function Categorical:_enumerate_support()
  return ty.range(1, self.probs:size(-1), { dtype = "int64", device = self.device })
end

function Categorical:_mean()
  return self:_filled(0 / 0):to(self.dtype)
end

Categorical._variance = Categorical._mean

function Categorical:_mode()
  return self.probs:argmax(-1)
end

---`Categorical`, with a 1 among zeros for each class.
---
---    ty.distributions.OneHotCategorical(ty.tensor({ 1, 2, 5 })):sample({ 4 })
local OneHotCategorical = family("OneHotCategorical", WEIGHTS, ranges.one_hot, { parent = Classes })
OneHotCategorical._entropy = Classes._entropy_of_one

function OneHotCategorical:_draw(shape, generator)
  return self:_one_hot(self:_draw_classes(shape, generator))
end

function OneHotCategorical:_log_prob(x)
  return weighted_sum(x:detach(), self.logits)
end

function OneHotCategorical:_enumerate_support()
  return self:_one_hot(Categorical._enumerate_support(self))
end

function OneHotCategorical:_mean()
  return self.probs
end

function OneHotCategorical:_mode()
  return self:_one_hot(self.probs:argmax(-1))
end

function OneHotCategorical:_variance()
  return self.probs * (1 - self.probs)
end

---`OneHotCategorical` whose `rsample` passes gradients on as if it were `probs`.
---
---    ty.distributions.OneHotCategoricalStraightThrough({ logits = ty.randn(3) }):rsample()
local OneHotCategoricalStraightThrough =
  family("OneHotCategoricalStraightThrough", WEIGHTS, ranges.one_hot, { parent = OneHotCategorical })
OneHotCategoricalStraightThrough.has_rsample = true

function OneHotCategoricalStraightThrough:_draw(shape, generator)
  return OneHotCategorical._draw(self, shape, generator) + (self.probs - self.probs:detach()):to(self.dtype)
end

---How often each class comes in `total_count` draws, which is a number.
---
---    ty.distributions.Multinomial(100, ty.tensor({ 1, 2, 5 })):sample()
local Multinomial = family(
  "Multinomial",
  "total_count:count" .. WEIGHTS,
  nil,
  { parent = Classes, defaults = { total_count = 1 } }
)

function Multinomial:_prepare(args)
  check.type("Multinomial: total_count", args.total_count, "number")
  self.total_count, self._ranks.total_count = args.total_count, nil
  Classes._prepare(self)
end

function Multinomial:_support()
  return { low = 0, high = self.total_count, whole = true, wanted = "whole numbers from 0 to total_count" }
end

---Each group of classes shares its count between its halves, so the time does not grow with `total_count`.
function Multinomial:_draw(shape, generator)
  local count = self.probs:size(-1)
  local levels = { self.probs:double():pad({ 0, 2 ^ select(2, math.frexp(count - 1)) - count }) }
  while levels[1]:size(-1) > 1 do
    table.insert(levels, 1, levels[1]:unflatten(-1, { levels[1]:size(-1) / 2, 2 }):sum(-1))
  end
  local counts =
    ty.full(shapes.joined(shape, { 1 }), self.total_count, { dtype = "float64", device = self.device })
  for i = 2, #levels do
    local whole = levels[i - 1]
    local share = levels[i]:unflatten(-1, { whole:size(-1), 2 }):select(-1, 1)
      / whole:masked_fill(whole:eq(0), 1)
    local first = ty.binomial(counts, share, { generator = generator })
    counts = ty.stack({ first, counts - first }, -1):flatten(-2)
  end
  return counts:narrow(-1, 1, count):to(self.dtype):contiguous()
end

function Multinomial:_log_prob(x)
  x = x:double() -- the terms cancel
  return ((x:sum(-1) + 1):lgamma() - (x + 1):lgamma():sum(-1) + weighted_sum(x, self.logits:double())):to(
    self.dtype
  )
end

function Multinomial:_entropy()
  local each = Binomial(self.total_count, self.probs:double(), { validate_args = false })
  local counts = each:enumerate_support(false)
  local factorials = (counts + 1):lgamma()
  local orders = factorials[-1]:sum() - (each:log_prob(counts):exp() * factorials):sum({ 1, -1 })
  return (self.total_count * self:_entropy_of_one():double() - orders):to(self.dtype)
end

function Multinomial:_mean()
  return self.total_count * self.probs
end

function Multinomial:_variance()
  return self.mean * (1 - self.probs)
end

---A smooth stand-in for `OneHotCategorical`, the Gumbel softmax. Its draws near one-hot vectors as `temperature` falls.
---
---    ty.distributions.RelaxedOneHotCategorical(0.5, { logits = ty.randn(3) }):rsample()
local RelaxedOneHotCategorical =
  family("RelaxedOneHotCategorical", "temperature:positive" .. WEIGHTS, ranges.simplex, { parent = Classes })
RelaxedOneHotCategorical.has_rsample = true

function RelaxedOneHotCategorical:_draw(shape, generator)
  local noise = -self:_uniform(shapes.joined(shape, self.event_shape), generator):log():neg():log()
  local is_impossible = self.logits:isinf() -- and kept from the temperature, whose gradient would be NaN
  local scores = ((self.logits:masked_fill(is_impossible, 0) + noise) / self.temperature:unsqueeze(-1)):masked_fill(
    is_impossible,
    -math.huge
  )
  return scores:softmax(-1):clamp_min(ty.finfo(self.dtype).tiny):to(self.dtype)
end

function RelaxedOneHotCategorical:_log_prob(x)
  local count, logs = self.probs:size(-1), x:log()
  local scores = (self.logits - self.temperature:unsqueeze(-1) * logs):log_softmax(-1)
  return (scores - logs):sum(-1) + (count - 1) * self.temperature:log() + self:_number(count):lgamma()
end

return {
  Categorical = Categorical,
  OneHotCategorical = OneHotCategorical,
  OneHotCategoricalStraightThrough = OneHotCategoricalStraightThrough,
  Multinomial = Multinomial,
  RelaxedOneHotCategorical = RelaxedOneHotCategorical,
}
