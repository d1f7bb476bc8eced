---Distributions of counts. Most count trials that succeed with a probability, given as `probs` or as `logits`.
local Distribution = require("tycho.distributions.distribution")
local family = require("tycho.distributions.family")
local log_gamma_draw = require("tycho.native").operators.log_gamma_draw
local ranges = require("tycho.distributions.ranges")
local ty = require("tycho")

local F = ty.nn.functional

---@param weight tycho.Tensor
---@param log tycho.Tensor
---@return tycho.Tensor product 0 for a weight of 0, even if the logarithm is infinite.
local function weighted(weight, log)
  return weight * ty.where(weight:eq(0):logical_and(log:isinf()), 0, log)
end

---The logarithm of the ways to order two kinds of things. Its terms cancel, so they are in float64.
---@param first tycho.Tensor
---@param second tycho.Tensor
---@return tycho.Tensor
local function log_orders(first, second)
  local a, b = first:double(), second:double()
  return (a + b + 1):lgamma() - (a + 1):lgamma() - (b + 1):lgamma()
end

local Trials = Distribution:extend("Trials")

function Trials:_probs()
  return self.logits:sigmoid()
end

function Trials:_logits()
  local success, failure = self:_logs()
  return success - failure
end

---The logarithms of the probabilities of success and of failure. Those of given `probs` stay finite, as in PyTorch,
---since a sigmoid's result is often rounded to 0 or 1.
---@param dtype? string
---@return tycho.Tensor success
---@return tycho.Tensor failure
function Trials:_logs(dtype)
  local given, limits = (rawget(self, "logits") or self.probs):to(dtype or self.dtype), ty.finfo(self.dtype)
  if rawget(self, "logits") then
    return F.logsigmoid(given), F.logsigmoid(given:neg())
  end
  return given:clamp_min(limits.tiny):log(), given:clamp_max(1 - limits.eps):neg():log1p()
end

---@return tycho.Tensor probability That of a failure.
function Trials:_failure()
  return rawget(self, "logits") and self.logits:neg():sigmoid() or 1 - self.probs
end

---The log-probability of one sequence of trials.
function Trials:_log_sequence(successes, failures, dtype)
  local success, failure = self:_logs(dtype)
  return weighted(successes, success) + weighted(failures, failure)
end

function Trials:_entropy_of_one()
  return -self:_log_sequence(self.probs, self:_failure())
end

---The divergence for one trial.
function Trials:_divergence_of_one(other)
  local success, failure = self.probs, self:_failure()
  local is_impossible =
    other.probs:eq(0):logical_and(success:gt(0)):logical_or(other:_failure():eq(0):logical_and(failure:gt(0)))
  local divergence = self:_log_sequence(success, failure) - other:_log_sequence(success, failure)
  return rawget(other, "logits") and divergence or ty.where(is_impossible, math.huge, divergence)
end

local CHANCE = " probs:unit? logits?"

---One trial: 1 for a success, else 0.
---
---    ty.distributions.Bernoulli({ logits = ty.randn(3) }):sample()
local Bernoulli = family("Bernoulli", CHANCE, ranges.binary, { parent = Trials })
Bernoulli._entropy = Trials._entropy_of_one

function Bernoulli:_draw(shape, generator)
  return self:_for_formulas().probs:expand(shape):bernoulli({ generator = generator }):to(self.dtype)
end

function Bernoulli:_log_prob(x)
  return self:_log_sequence(x, 1 - x)
end

function Bernoulli:_enumerate_support()
  return ty.range(0, 1, { dtype = self.dtype, device = self.device })
end

function Bernoulli:_mean()
  return self.probs
end

function Bernoulli:_mode()
  return self.probs:round():masked_fill(self.probs:eq(0.5), 0 / 0)
end

function Bernoulli:_variance()
  return self.probs * self:_failure()
end

---The successes among `total_count` trials.
---
---    ty.distributions.Binomial(100, 0.3):sample({ 4 })
local Binomial =
  family("Binomial", "total_count:count" .. CHANCE, nil, { parent = Trials, defaults = { total_count = 1 } })

function Binomial:_prepare(args)
  self._most = type(args.total_count) == "number" and args.total_count or nil
end

function Binomial:_support()
  return {
    low = 0,
    high = self.total_count:detach(),
    whole = true,
    wanted = "a whole number from 0 to total_count",
  }
end

function Binomial:_draw(shape, generator)
  local probs = rawget(self, "logits") and self.logits:double():sigmoid() or self.probs
  return ty.binomial(self.total_count:expand(shape), probs, { generator = generator }):to(self.dtype)
end

function Binomial:_log_prob(x)
  local failures = self.total_count - x
  return (log_orders(x, failures) + self:_log_sequence(x, failures, "float64")):to(self.dtype)
end

---Up to the batch's largest `total_count`.
function Binomial:_enumerate_support()
  return ty.range(
    0,
    self._most or self.total_count:max():item(),
    { dtype = self.dtype, device = self.device }
  )
end

function Binomial:_entropy()
  local counts = self:enumerate_support(false)
  local logs = self:_log_prob(counts:minimum(self.total_count))
  return -weighted(logs:exp() * counts:le(self.total_count), logs):sum(1)
end

function Binomial:_mean()
  return self.total_count * self.probs
end

function Binomial:_mode()
  return ((self.total_count + 1) * self.probs):floor():minimum(self.total_count)
end

function Binomial:_variance()
  return self.mean * self:_failure()
end

---The failures before the first success.
---
---    ty.distributions.Geometric(0.2):sample({ 4 })
local Geometric = family("Geometric", CHANCE, ranges.count, { parent = Trials })

function Geometric:_draw(shape, generator)
  local failure = rawget(self, "logits") and F.logsigmoid(self.logits:neg()) or self.probs:neg():log1p()
  return (self:_uniform(shape, generator):log() / failure):floor():to(self.dtype)
end

function Geometric:_log_prob(x)
  local success, failure = self:_logs()
  return success + weighted(x, failure)
end

function Geometric:_entropy()
  return self:_entropy_of_one() / self.probs
end

function Geometric:_mean()
  return self:_failure() / self.probs
end

function Geometric:_mode()
  return self:_filled(0)
end

function Geometric:_variance()
  return self.mean / self.probs
end

---The successes before `total_count` failures, which need not be a whole number.
---
---    ty.distributions.NegativeBinomial(2.5, 0.7):sample({ 4 })
local NegativeBinomial =
  family("NegativeBinomial", "total_count:nonnegative" .. CHANCE, ranges.count, { parent = Trials })

function NegativeBinomial:_draw(shape, generator)
  local logits = rawget(self, "logits") or self.probs:double():logit()
  local rates = (log_gamma_draw(self.total_count:expand(shape), { generator = generator }) + logits):exp()
  return rates:poisson({ generator = generator }):to(self.dtype)
end

function NegativeBinomial:_log_prob(x)
  local is_zero = x:eq(0) -- which has one order, even after no failures
  local orders = log_orders(x, ty.where(is_zero, 1, self.total_count:double()) - 1)
  return (orders + self:_log_sequence(x, self.total_count, "float64")):to(self.dtype)
end

function NegativeBinomial:_mean()
  return self.total_count * self.probs / self:_failure()
end

function NegativeBinomial:_mode()
  return ((self.total_count - 1) * self.probs / self:_failure()):floor():clamp_min(0)
end

function NegativeBinomial:_variance()
  return self.mean / self:_failure()
end

---A smooth stand-in for `Bernoulli`, between 0 and 1, whose draws have gradients. They near the ends as `temperature` falls.
---
---    ty.distributions.RelaxedBernoulli(0.5, { logits = ty.randn(3) }):rsample()
local RelaxedBernoulli =
  family("RelaxedBernoulli", "temperature:positive" .. CHANCE, ranges.unit, { parent = Trials })
RelaxedBernoulli.has_rsample = true

function RelaxedBernoulli:_draw(shape, generator)
  local limits = ty.finfo(self.dtype)
  local x = ((self.logits + self:_uniform(shape, generator):logit()) / self.temperature):sigmoid()
  return x:clamp(limits.tiny, 1 - limits.eps):to(self.dtype)
end

function RelaxedBernoulli:_log_prob(x)
  local gap = self.logits - self.temperature * x:logit()
  return self.temperature:log() + F.logsigmoid(gap) + F.logsigmoid(gap:neg()) - x:log() - x:neg():log1p()
end

---The number of events in a unit of time, if they come independently at `rate`.
---
---    ty.distributions.Poisson(ty.tensor({ 0.5, 40 })):sample({ 4 })
local Poisson = family("Poisson", "rate:nonnegative", ranges.count)

function Poisson:_draw(shape, generator)
  return self.rate:expand(shape):poisson({ generator = generator })
end

function Poisson:_log_prob(x)
  local k, rate = x:double(), self.rate:double() -- the terms cancel
  return (k * ty.where(k:eq(0):logical_and(rate:eq(0)), 1, rate):log() - rate - (k + 1):lgamma()):to(
    self.dtype
  )
end

function Poisson:_cdf(x)
  return (x:floor() + 1):igammac(self.rate)
end

function Poisson:_mean()
  return self.rate
end

function Poisson:_mode()
  return self.rate:floor()
end

Poisson._variance = Poisson._mean

return {
  Bernoulli = Bernoulli,
  Binomial = Binomial,
  Geometric = Geometric,
  NegativeBinomial = NegativeBinomial,
  RelaxedBernoulli = RelaxedBernoulli,
  Poisson = Poisson,
}
