---Kullback-Leibler divergences, by a rule for each pair of classes.
local categorical = require("tycho.distributions.categorical")
local check = require("tycho.check")
local composite = require("tycho.distributions.composite")
local continuous = require("tycho.distributions.continuous")
local gamma = require("tycho.distributions.gamma")
local multivariate_normal = require("tycho.distributions.multivariate_normal")
local object = require("tycho.distributions.object")
local ranges = require("tycho.distributions.ranges")
local shapes = require("tycho.distributions.shapes")
local trials = require("tycho.distributions.trials")
local ty = require("tycho")

local divergences = {}

---@type { p: table, q: table, rule: function }[]
local rules = {}

---Teaches `kl_divergence` a pair of classes, and their subclasses. The closest pair is used, and of equals the latest.
---
---    local D = ty.distributions
---    local Point = D.Distribution:extend("Point")
---    D.register_kl(Point, D.Poisson, function(_, q) return -q:log_prob(0) end)
---@param type_p table
---@param type_q table
---@param rule fun(p: any, q: any): tycho.Tensor?
function divergences.register_kl(type_p, type_q, rule, ...)
  check.no_more("register_kl", ...)
  for i = 1, 2 do
    local class = select(i, type_p, type_q)
    local is_class = check.has(class, "log_prob") and rawget(class, "class_name")
    check.that(
      is_class,
      "register_kl: " .. (i == 1 and "type_p" or "type_q"),
      "a class of distributions",
      class
    )
  end
  check.callable("register_kl: rule", rule)
  table.insert(rules, 1, { p = type_p, q = type_q, rule = rule })
end

---The Kullback-Leibler divergence of `q` from `p`, for each distribution of their broadcast batches.
---
---    local D = ty.distributions
---    D.kl_divergence(D.Normal(ty.zeros(3), 2), D.Normal(0, 1))
---@param p tycho.distributions.Distribution
---@param q tycho.distributions.Distribution
---@return tycho.Tensor
function divergences.kl_divergence(p, q, ...)
  check.no_more("kl_divergence", ...)
  check.that(object.is(p, "distribution"), "kl_divergence: p", "a distribution", p)
  check.that(object.is(q, "distribution"), "kl_divergence: q", "a distribution", q)
  if shapes.format(p.event_shape) ~= shapes.format(q.event_shape) then
    check.fail("kl_divergence: the events of %s and %s differ in shape", tostring(p), tostring(q))
  end
  local shape, best, least = shapes.broadcast("kl_divergence", p.batch_shape, q.batch_shape), nil, math.huge
  for _, entry in ipairs(rules) do
    local distance = object.distance(p, entry.p) + object.distance(q, entry.q)
    if distance < least then
      best, least = entry, distance
    end
  end
  p = p:_beside(q)
  q = q:_beside(p)
  local wide_p, wide_q = p:_for_formulas(), q:_for_formulas()
  local divergence = best and best.rule(wide_p, wide_q)
  if divergence then
    return ((wide_p ~= p or wide_q ~= q) and p:_rounded(divergence, q) or divergence):expand(shape)
  end
  local advice = "average p:log_prob(x) - q:log_prob(x) over draws x of p, or use register_kl"
  return check.fail(
    "kl_divergence: has no formula for this %s and %s; %s",
    p.class_name,
    q.class_name,
    advice
  )
end

---@param classes table[]
---@param rule fun(p: any, q: any): tycho.Tensor?
local function among(classes, rule)
  for _, p in ipairs(classes) do
    for _, q in ipairs(classes) do
      divergences.register_kl(p, q, rule)
    end
  end
end

-- ---- From any density whose entropy and moments are known ----

---@param x tycho.Tensor
---@param p tycho.distributions.Distribution
---@param q tycho.distributions.Distribution
---@return tycho.Tensor x But infinite where p has values that q has not.
local function within_support(x, p, q)
  local own, other = p.support, q.support
  local low, high =
    type(own.low) == "number" and p:_number(own.low) or own.low,
    type(own.high) == "number" and p:_number(own.high) or own.high
  return ty.where(low:lt(other.low):logical_or(high:gt(other.high)), math.huge, x)
end

local cross_entropies = {
  [continuous.Normal] = function(p, q)
    local variance = p.variance
    local squares = ty.where(variance:lt(math.huge), (p.mean - q.loc):square() + variance, math.huge)
    return q:entropy() + 0.5 * (squares / q.scale:square() - 1)
  end,
  [continuous.Exponential] = function(p, q)
    return q.rate * p.mean - q.rate:log()
  end,
  [continuous.Uniform] = function(_, q)
    return q:entropy()
  end,
}
for _, group in ipairs({ continuous, gamma }) do
  for _, class in pairs(group) do
    for other, cross_entropy in pairs(cross_entropies) do
      divergences.register_kl(class, other, function(p, q)
        return within_support(cross_entropy(p, q) - p:entropy(), p, q)
      end)
    end
  end
end

-- ---- Within a family. A function that is applied to both leaves the divergence as it is. ----

---@param ratio tycho.Tensor Of the scales.
---@return tycho.Tensor
local function between_centred_normals(ratio)
  return 0.5 * (ratio:square() - 1) - ratio:log()
end

for _, class in ipairs({ continuous.Normal, continuous.LogNormal }) do
  among({ class }, function(p, q)
    return between_centred_normals(p.scale / q.scale) + 0.5 * ((p.loc - q.loc) / q.scale):square()
  end)
end

among({ continuous.HalfNormal }, function(p, q)
  return between_centred_normals(p.scale / q.scale)
end)

among({ continuous.Laplace }, function(p, q)
  local ratio, gap = p.scale / q.scale, (p.loc - q.loc):abs()
  return gap / q.scale + ratio * (-gap / p.scale):exp() - ratio:log() - 1
end)

divergences.register_kl(continuous.Normal, continuous.Laplace, function(p, q)
  local gap = p.loc - q.loc
  local z = gap / p.scale
  local distance = p.scale * math.sqrt(2 / math.pi) * (-0.5 * z:square()):exp()
    + gap * (z * math.sqrt(0.5)):erf()
  return distance / q.scale + (2 * q.scale):log() - p:entropy()
end)

among({ continuous.Cauchy }, function(p, q)
  return (((p.scale - q.scale):square() + (p.loc - q.loc):square()) / (4 * p.scale * q.scale)):log1p()
end)

among({ continuous.HalfCauchy }, function(p, q)
  return ((p.scale - q.scale):square() / (4 * p.scale * q.scale)):log1p()
end)

among({ continuous.Gumbel }, function(p, q)
  local tail = ((q.loc - p.loc) / q.scale + (1 + p.scale / q.scale):lgamma()):exp()
  return q.scale:log() + (p.mean - q.loc) / q.scale + tail - p:entropy()
end)

among({ continuous.Pareto }, function(p, q)
  local ratio = q.alpha / p.alpha
  return within_support(q.alpha * (p.scale / q.scale):log() - ratio:log() + ratio - 1, p, q)
end)

local function between_gammas(p, q)
  local a, b = p.concentration or p:_number(1), q.concentration or q:_number(1)
  return b * (p.rate / q.rate):log()
    + b:lgamma()
    - a:lgamma()
    + (a - b) * a:digamma()
    + a * (q.rate / p.rate - 1)
end
among({ gamma.Gamma, continuous.Exponential }, between_gammas)
among({ gamma.InverseGamma }, between_gammas)

among({ gamma.Dirichlet }, function(p, q)
  return q:_log_normalizer()
    - p:_log_normalizer()
    + ((p.concentration - q.concentration) * p:_expected_logs()):sum(-1)
end)

among({ gamma.Beta }, function(p, q)
  return divergences.kl_divergence(p:_as_dirichlet(), q:_as_dirichlet())
end)

among(
  { multivariate_normal.MultivariateNormal, multivariate_normal.LowRankMultivariateNormal },
  function(p, q)
    return p:_divergence(q)
  end
)

-- ---- Counts and classes ----

for _, class in ipairs({ trials.Bernoulli, categorical.Categorical, categorical.OneHotCategorical }) do
  among({ class }, function(p, q)
    return p:_divergence_of_one(q)
  end)
end

among({ trials.Geometric }, function(p, q)
  return p:_divergence_of_one(q) / p.probs
end)

among({ trials.Binomial }, function(p, q)
  ranges.check(
    "kl_divergence: q's total_count",
    q.total_count,
    { low = 0, high = p.total_count, wanted = "at most p's" }
  )
  return ty.where(p.total_count:gt(q.total_count), math.huge, p.total_count * p:_divergence_of_one(q))
end)

among({ trials.Poisson }, function(p, q)
  local is_zero = p.rate:eq(0)
  return p.rate * (ty.where(is_zero, 1, p.rate) / ty.where(is_zero, 1, q.rate)):log() - p.rate + q.rate
end)

-- ---- Composites ----

among({ composite.Independent }, function(p, q)
  if p._absorbed == q._absorbed then
    return shapes.sum_last(divergences.kl_divergence(p.base_dist, q.base_dist), p._absorbed)
  end
end)

---Whether two transforms have one class and the very same fields.
---@param a tycho.distributions.Transform
---@param b tycho.distributions.Transform
---@return boolean
local function is_same(a, b)
  local same = getmetatable(a) == getmetatable(b)
  for _, own in ipairs({ a, b }) do
    for key in pairs(own) do
      same = same and (key == "_last" or key == "cache_size" or key == "shape" or rawequal(a[key], b[key]))
    end
  end
  return same
end

among({ composite.TransformedDistribution }, function(p, q)
  local same = #p.transforms == #q.transforms
  for i, transform in ipairs(p.transforms) do
    same = same and is_same(transform, q.transforms[i])
  end
  return same and shapes.sum_last(divergences.kl_divergence(p.base_dist, q.base_dist), p._absorbed) or nil
end)

return divergences
