---Distributions that are made of others. They use only the public methods of those, so a user's own can be one.
local Distribution = require("tycho.distributions.distribution")
local categorical = require("tycho.distributions.categorical")
local check = require("tycho.check")
local object = require("tycho.distributions.object")
local ranges = require("tycho.distributions.ranges")
local shapes = require("tycho.distributions.shapes")
local transforms = require("tycho.distributions.transforms")
local ty = require("tycho")

---Its `base_dist` converts and checks values.
local Composite = Distribution:extend("Composite")
Composite._takes_integers = true

---@param name string
---@param base any
---@param args table<string, any>
function Composite:_wrap(name, base, args)
  check.that(
    object.is(base, "distribution"),
    ("%s: %s"):format(self.class_name, name),
    "a distribution",
    base
  )
  self.base_dist, self.has_rsample, self.dtype, self.device = base, base.has_rsample, base.dtype, base.device
  self.validate_args = args.validate_args
end

function Composite:_draw_base(shape, generator)
  local method = self.base_dist.has_rsample and "rsample" or "sample"
  return self.base_dist[method](
    self.base_dist,
    (shapes.split(shape, #self.batch_shape)),
    generator and { generator = generator }
  )
end

---Gives the base the sizes of this batch, before those of its own that lie in this one's events or components.
function Composite:_expand()
  local _, kept = shapes.split(self.base_dist.batch_shape, self._absorbed)
  self.base_dist = self.base_dist:expand(shapes.joined(self.batch_shape, kept))
end

---Takes the last `reinterpreted_batch_ndims` dimensions of a batch as one event, over which log-probabilities are summed.
---
---    local D = ty.distributions
---    D.Independent(D.Normal(ty.zeros(8, 3), 1), 1):log_prob(ty.ones(3))
local Independent = Composite:extend("Independent")
Independent._draw = Composite._draw_base

local read_independent =
  check.signature("Independent", "base_distribution reinterpreted_batch_ndims * validate_args?")

function Independent:init(...)
  local args = read_independent(...)
  local base, count = args.base_distribution, args.reinterpreted_batch_ndims
  self:_wrap("base_distribution", base, args)
  check.natural("Independent: reinterpreted_batch_ndims", count)
  check.range("Independent: reinterpreted_batch_ndims", count, 0, #base.batch_shape)
  self.reinterpreted_batch_ndims, self._absorbed = count, count
  self.batch_shape, self.event_shape =
    shapes.split(shapes.joined(base.batch_shape, base.event_shape), count + #base.event_shape)
end

function Independent:_log_prob(x)
  return shapes.sum_last(self.base_dist:log_prob(x), self._absorbed)
end

function Independent:_entropy()
  return shapes.sum_last(self.base_dist:entropy(), self._absorbed)
end

for _, name in ipairs({ "mean", "mode", "variance" }) do
  Independent["_" .. name] = function(self)
    return self.base_dist[name]
  end
end

---A mixture: a `Categorical` picks one of the components, which lie along the last dimension of their batch.
---
---    local D = ty.distributions
---    D.MixtureSameFamily(D.Categorical(ty.ones(3)), D.Normal(ty.tensor({ -2, 0, 2 }), 0.5)):sample({ 4 })
local MixtureSameFamily = Composite:extend("MixtureSameFamily")
MixtureSameFamily._absorbed = 1

local read_mixture =
  check.signature("MixtureSameFamily", "mixture_distribution component_distribution * validate_args?")

function MixtureSameFamily:init(...)
  local args = read_mixture(...)
  local mixture, components = args.mixture_distribution, args.component_distribution
  self:_wrap("component_distribution", components, args)
  check.that(
    object.is_a(mixture, categorical.Categorical),
    "MixtureSameFamily: mixture_distribution",
    "a Categorical",
    mixture
  )
  local batch, last = shapes.split(components.batch_shape, 1)
  if last[1] ~= mixture.probs:size(-1) then
    local shape = shapes.format(components.batch_shape)
    check.fail(
      "MixtureSameFamily: the components' batch %s must end in the number of classes, %d",
      shape,
      mixture.probs:size(-1)
    )
  end
  self.mixture_distribution, self.has_rsample = mixture, false
  self.batch_shape, self.event_shape =
    shapes.broadcast("MixtureSameFamily", batch, mixture.batch_shape), components.event_shape
  self:_expand()
end

function MixtureSameFamily:_expand()
  if shapes.format((shapes.split(self.base_dist.batch_shape, 1))) ~= shapes.format(self.batch_shape) then
    Composite._expand(self)
  end
  self.mixture_distribution, self.component_distribution =
    self.mixture_distribution:expand(self.batch_shape), self.base_dist
end

---@param x tycho.Tensor
---@return tycho.Tensor x With a dimension of 1 for each of an event's.
function MixtureSameFamily:_over_events(x)
  for _ in ipairs(self.event_shape) do
    x = x:unsqueeze(-1)
  end
  return x
end

function MixtureSameFamily:_draw(shape, generator)
  local dim, classes = -1 - #self.event_shape, self.mixture_distribution:_draw(shape, generator)
  return self
    :_draw_base(shape, generator)
    :take_along_dim(self:_over_events(classes:unsqueeze(-1)), dim)
    :squeeze(dim)
end

function MixtureSameFamily:_log_prob(x)
  return (self.base_dist:log_prob(x:unsqueeze(-1 - #self.event_shape)) + self.mixture_distribution.logits):logsumexp(
    -1
  )
end

function MixtureSameFamily:_average(x)
  return (self:_over_events(self.mixture_distribution.probs) * x):sum(-1 - #self.event_shape)
end

function MixtureSameFamily:_cdf(x)
  return self:_average(self.base_dist:cdf(x:unsqueeze(-1)))
end

function MixtureSameFamily:_mean()
  return self:_average(self.base_dist.mean)
end

function MixtureSameFamily:_variance()
  return self:_average(
    self.base_dist.variance + (self.base_dist.mean - self.mean:unsqueeze(-1 - #self.event_shape)):square()
  )
end

---The distribution of another's draws after a transform, or a list of them.
---
---    local D = ty.distributions
---    local policy = D.TransformedDistribution(D.Normal(ty.zeros(3), 1), D.TanhTransform({ cache_size = 1 }))
---    policy:log_prob(policy:rsample())
local TransformedDistribution = Composite:extend("TransformedDistribution")

local read_transformed =
  check.signature("TransformedDistribution", "base_distribution transforms * validate_args?")

function TransformedDistribution:init(...)
  local args = read_transformed(...)
  local base, given = args.base_distribution, args.transforms
  self:_wrap("base_distribution", base, args)
  self._whole = transforms.ComposeTransform(check.is_plain_table(given) and given or { given })
  self.transforms = self._whole.parts
  local shape = shapes.broadcast(
    "TransformedDistribution",
    shapes.joined(base.batch_shape, base.event_shape),
    self._whole.shape
  )
  local rank = math.max(#base.event_shape, self._whole.event_dim)
  if rank > #shape then
    check.fail(
      "TransformedDistribution: the transforms need %d dimensions, but draws have the shape %s",
      rank,
      shapes.format(shape)
    )
  end
  self.batch_shape, self.event_shape = shapes.split(shape, rank)
  self._absorbed = rank - #base.event_shape
  local batch = shapes.split(shape, #base.event_shape)
  self.base_dist = shapes.format(batch) == shapes.format(base.batch_shape) and base or base:expand(batch)
end

function TransformedDistribution:_draw(shape, generator)
  return self._whole(self:_draw_base(shape, generator))
end

---@param y tycho.Tensor
---@return tycho.Tensor[] path The base's value, and then what each transform makes of it.
function TransformedDistribution:_trace_back(y)
  local path = { y:is_floating_point() and y or y:to(self.dtype or "float32") }
  for i = #self.transforms, 1, -1 do
    if self.validate_args then
      ranges.check(
        "TransformedDistribution: what " .. self.transforms[i].class_name .. " gives",
        path[1],
        self.transforms[i].codomain
      )
    end
    table.insert(path, 1, self.transforms[i].inv(path[1]))
  end
  return path
end

function TransformedDistribution:_log_prob(y)
  local path = self:_trace_back(y)
  local log = shapes.sum_last(self.base_dist:log_prob(path[1]), self._absorbed)
  for i, transform in ipairs(self.transforms) do
    log = log
      - shapes.sum_last(
        transform:log_abs_det_jacobian(path[i], path[i + 1]),
        #self.event_shape - transform.event_dim
      )
  end
  return log
end

---@param p tycho.Tensor
---@return tycho.Tensor p Or 1 - p where the transforms fall.
function TransformedDistribution:_oriented(p)
  local sign = self._whole.sign
  return type(sign) == "number" and (sign > 0 and p or 1 - p) or ty.where(sign:gt(0), p, 1 - p)
end

function TransformedDistribution:_cdf(y)
  return self:_oriented(self.base_dist:cdf(self:_trace_back(y)[1]))
end

function TransformedDistribution:_icdf(p)
  return self._whole(self.base_dist:icdf(self:_oriented(p)))
end

return {
  Independent = Independent,
  MixtureSameFamily = MixtureSameFamily,
  TransformedDistribution = TransformedDistribution,
}
