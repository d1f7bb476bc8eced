---Distributions of one real number that are drawn through their quantile function, or from a normal draw.
local check = require("tycho.check")
local family = require("tycho.distributions.family")
local ranges = require("tycho.distributions.ranges")
local ty = require("tycho")

local EULER, LOG_ROOT_TWO_PI, ROOT_HALF = 0.5772156649015329, 0.5 * math.log(2 * math.pi), math.sqrt(0.5)
local NAN, PI = 0 / 0, math.pi

local function at_loc(self)
  return self.loc
end

local function at_zero(self)
  return self:_filled(0)
end

local function infinite(self)
  return self:_filled(math.huge)
end

-- ---- The normal distribution and its kin ----

---The normal distribution of mean `loc` and standard deviation `scale`.
---
---    ty.distributions.Normal(ty.zeros(3), 2):rsample({ 4 })
local Normal = family("Normal", "loc scale:positive")
Normal._mean, Normal._mode = at_loc, at_loc

function Normal:_draw(shape, generator)
  return self.loc + self.scale * self:_normal(shape, generator)
end

function Normal:_log_prob(x)
  return -0.5 * ((x - self.loc) / self.scale):square() - self.scale:log() - LOG_ROOT_TWO_PI
end

function Normal:_cdf(x)
  return ty.special.ndtr((x - self.loc) / self.scale)
end

function Normal:_icdf(p)
  return self.loc + self.scale * ty.special.ndtri(p)
end

function Normal:_entropy()
  return self.scale:log() + (0.5 + LOG_ROOT_TWO_PI)
end

function Normal:_stddev()
  return self.scale
end

function Normal:_variance()
  return self.scale:square()
end

---The distribution of a number whose logarithm is `Normal(loc, scale)`.
---
---    ty.distributions.LogNormal(0, 0.5):sample({ 4 })
local LogNormal = family("LogNormal", "loc scale:positive", ranges.positive)

function LogNormal:_draw(shape, generator)
  return Normal._draw(self, shape, generator):exp()
end

function LogNormal:_log_prob(x)
  local is_zero = x:eq(0)
  local log = x:masked_fill(is_zero, 1):log()
  return ty.where(is_zero, -math.huge, Normal._log_prob(self, log) - log)
end

function LogNormal:_cdf(x)
  return Normal._cdf(self, x:log())
end

function LogNormal:_icdf(p)
  return Normal._icdf(self, p):exp()
end

function LogNormal:_entropy()
  return Normal._entropy(self) + self.loc
end

function LogNormal:_mean()
  return (self.loc + self.scale:square() / 2):exp()
end

function LogNormal:_mode()
  return (self.loc - self.scale:square()):exp()
end

function LogNormal:_variance()
  return self.scale:square():expm1() * self.mean:square()
end

---The distribution of the absolute value of `Normal(0, scale)`.
---
---    ty.distributions.HalfNormal(2):sample({ 4 })
local HalfNormal = family("HalfNormal", "scale:positive", ranges.nonnegative)
HalfNormal._mode = at_zero

function HalfNormal:_draw(shape, generator)
  return self.scale * self:_normal(shape, generator):abs()
end

function HalfNormal:_log_prob(x)
  return ty.where(
    x:lt(0),
    -math.huge,
    -0.5 * (x / self.scale):square() - self.scale:log() + (math.log(2) - LOG_ROOT_TWO_PI)
  )
end

function HalfNormal:_cdf(x)
  return (x / self.scale * ROOT_HALF):erf()
end

function HalfNormal:_icdf(p)
  return self.scale * p:erfinv() / ROOT_HALF
end

function HalfNormal:_entropy()
  return Normal._entropy(self) - math.log(2)
end

function HalfNormal:_mean()
  return self.scale * math.sqrt(2 / PI)
end

function HalfNormal:_variance()
  return self.scale:square() * (1 - 2 / PI)
end

-- ---- Flat and exponential ----

---The uniform distribution from `low` to `high`.
---
---    ty.distributions.Uniform(-1, 1):sample({ 4 })
local Uniform = family("Uniform", "low high")

function Uniform:_prepare(args)
  if type(args.low) == "number" and type(args.high) == "number" then
    check.that(args.high > args.low, "Uniform: high", "above low", args.high)
  elseif self.validate_args then
    ranges.check(
      "Uniform: high",
      self.high,
      { low = self.low:detach(), high = math.huge, wanted = "above low" }
    )
  end
end

function Uniform:_support()
  return { low = self.low:detach(), high = self.high:detach(), wanted = "from low to high" }
end

function Uniform:_log_prob(x)
  local inside = ty.where(x:isnan(), NAN, -self:_entropy())
  return ty.where(x:lt(self.low):logical_or(x:gt(self.high)), -math.huge, inside)
end

function Uniform:_cdf(x)
  return ((x - self.low) / (self.high - self.low)):clamp(0, 1)
end

function Uniform:_icdf(p)
  local x = self.low + p * (self.high - self.low)
  return x - (x - self.high):relu():detach() -- rounding could pass the end
end

function Uniform:_entropy()
  return (self.high - self.low):log()
end

function Uniform:_mean()
  return (self.low + self.high) / 2
end

function Uniform:_mode()
  return self:_filled(NAN)
end

function Uniform:_variance()
  return (self.high - self.low):square() / 12
end

---The time between events that come at `rate`.
---
---    ty.distributions.Exponential(2):sample({ 4 })
local Exponential = family("Exponential", "rate:positive", ranges.nonnegative)
Exponential._mode = at_zero

function Exponential:_log_prob(x)
  return self.rate:log() - self.rate * x
end

function Exponential:_cdf(x)
  return -(-self.rate * x):expm1()
end

function Exponential:_icdf(p)
  return -p:neg():log1p() / self.rate
end

function Exponential:_entropy()
  return 1 - self.rate:log()
end

function Exponential:_mean()
  return self.rate:reciprocal()
end

function Exponential:_variance()
  return self.rate:square():reciprocal()
end

---The distribution whose density falls exponentially on both sides of `loc`.
---
---    ty.distributions.Laplace(0, 1):sample({ 4 })
local Laplace = family("Laplace", "loc scale:positive")
Laplace._mean, Laplace._mode = at_loc, at_loc

function Laplace:_log_prob(x)
  return -(2 * self.scale):log() - (x - self.loc):abs() / self.scale
end

function Laplace:_cdf(x)
  local z = (x - self.loc) / self.scale
  local is_below = z:lt(0)
  local tail = ty.where(is_below, z, -z):exp() / 2
  return ty.where(is_below, tail, 1 - tail)
end

function Laplace:_icdf(p)
  local is_below = p:lt(0.5)
  local log = (2 * ty.where(is_below, p, 1 - p)):log()
  return self.loc + self.scale * ty.where(is_below, log, -log)
end

function Laplace:_entropy()
  return 1 + (2 * self.scale):log()
end

function Laplace:_variance()
  return 2 * self.scale:square()
end

-- ---- Extremes and heavy tails ----

---Gumbel's distribution, that of the largest of many draws.
---
---    ty.distributions.Gumbel(0, 1):sample({ 4 })
local Gumbel = family("Gumbel", "loc scale:positive")
Gumbel._mode = at_loc

function Gumbel:_log_prob(x)
  local z = (self.loc - x) / self.scale
  return z - z:exp() - self.scale:log()
end

function Gumbel:_cdf(x)
  return ((self.loc - x) / self.scale):exp():neg():exp()
end

function Gumbel:_icdf(p)
  return self.loc - self.scale * p:log():neg():log()
end

function Gumbel:_entropy()
  return self.scale:log() + (1 + EULER)
end

function Gumbel:_mean()
  return self.loc + self.scale * EULER
end

function Gumbel:_variance()
  return self.scale:square() * (PI * PI / 6)
end

---Weibull's distribution of lifetimes. Their rate of failure rises if `concentration` is above 1.
---
---    ty.distributions.Weibull(10, 1.5):sample({ 4 })
local Weibull = family("Weibull", "scale:positive concentration:positive", ranges.positive)

function Weibull:_log_prob(x)
  local k, z = self.concentration, x / self.scale
  return (k / self.scale):log() + (k - 1):xlogy(z) - z ^ k
end

function Weibull:_cdf(x)
  return -(x / self.scale):pow(self.concentration):neg():expm1()
end

function Weibull:_icdf(p)
  return self.scale * (-p:neg():log1p()) ^ self.concentration:reciprocal()
end

function Weibull:_entropy()
  return EULER * (1 - 1 / self.concentration) + (self.scale / self.concentration):log() + 1
end

function Weibull:_mean()
  return self.scale * (1 + 1 / self.concentration):lgamma():exp()
end

function Weibull:_mode()
  return self.scale * (1 - 1 / self.concentration):clamp_min(0) ^ self.concentration:reciprocal()
end

function Weibull:_variance()
  return self.scale:square() * (1 + 2 / self.concentration):lgamma():exp() - self.mean:square()
end

---Pareto's power law, for numbers from `scale` up.
---
---    ty.distributions.Pareto(1, 3):sample({ 4 })
local Pareto = family("Pareto", "scale:positive alpha:positive")

function Pareto:_support()
  return { low = self.scale:detach(), high = math.huge, wanted = "at least scale" }
end

function Pareto:_log_prob(x)
  return (self.alpha / x):log() - self.alpha * (x / self.scale):log()
end

function Pareto:_cdf(x)
  return -(self.alpha * (self.scale / x):log()):expm1()
end

function Pareto:_icdf(p)
  return self.scale * (-p:neg():log1p() / self.alpha):exp()
end

function Pareto:_entropy()
  return (self.scale / self.alpha):log() + 1 + 1 / self.alpha
end

function Pareto:_mean()
  local alpha = self.alpha:clamp_min(1)
  return alpha * self.scale / (alpha - 1)
end

function Pareto:_mode()
  return self.scale
end

function Pareto:_variance()
  local alpha = self.alpha:clamp_min(2)
  return self.scale:square() * alpha / ((alpha - 1):square() * (alpha - 2))
end

---Cauchy's distribution, of median `loc`. Its tails are so heavy that it has no mean.
---
---    ty.distributions.Cauchy(0, 1):sample({ 4 })
local Cauchy = family("Cauchy", "loc scale:positive")
Cauchy._mode, Cauchy._variance = at_loc, infinite

function Cauchy:_log_prob(x)
  return -(PI * self.scale):log() - ((x - self.loc) / self.scale):square():log1p()
end

function Cauchy:_cdf(x)
  return ty.atan2(self.scale, self.loc - x) / PI
end

function Cauchy:_icdf(p)
  local is_below = p:lt(0.5) -- a float's pi / 2 may lie beyond the tangent's pole, so each tail is measured from 0
  local size = (PI * ty.where(is_below, p, 1 - p)):tan():reciprocal()
  return self.loc + self.scale * ty.where(is_below, -size, size)
end

function Cauchy:_entropy()
  return (4 * PI * self.scale):log()
end

function Cauchy:_mean()
  return self:_filled(NAN)
end

---The distribution of the absolute value of `Cauchy(0, scale)`.
---
---    ty.distributions.HalfCauchy(1):sample({ 4 })
local HalfCauchy = family("HalfCauchy", "scale:positive", ranges.nonnegative)
HalfCauchy._mean, HalfCauchy._mode, HalfCauchy._variance = infinite, at_zero, infinite

function HalfCauchy:_log_prob(x)
  return ty.where(x:lt(0), -math.huge, -(PI / 2 * self.scale):log() - (x / self.scale):square():log1p())
end

function HalfCauchy:_cdf(x)
  return (x / self.scale):atan() * (2 / PI)
end

function HalfCauchy:_icdf(p)
  return self.scale * (PI / 2 * p):sin() / (PI / 2 * (1 - p)):sin()
end

function HalfCauchy:_entropy()
  return (2 * PI * self.scale):log()
end

local continuous = {
  Normal = Normal,
  LogNormal = LogNormal,
  HalfNormal = HalfNormal,
  Uniform = Uniform,
  Exponential = Exponential,
  Laplace = Laplace,
  Gumbel = Gumbel,
  Weibull = Weibull,
  Pareto = Pareto,
  Cauchy = Cauchy,
  HalfCauchy = HalfCauchy,
}
for _, class in pairs(continuous) do
  class.has_rsample = true
end

return continuous
