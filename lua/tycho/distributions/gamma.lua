---The gamma distribution, and those that are drawn from it. Draws stay logarithms until the end, since those of a
---small concentration underflow.
local family = require("tycho.distributions.family")
local log_gamma_draw = require("tycho.native").operators.log_gamma_draw
local ranges = require("tycho.distributions.ranges")
local shapes = require("tycho.distributions.shapes")
local ty = require("tycho")

local NAN = 0 / 0

---@param concentration tycho.Tensor
---@param shape integer[]
---@param generator? tycho.Generator
---@return tycho.Tensor logarithms In float64.
local function draw(concentration, shape, generator)
  return log_gamma_draw(concentration:expand(shape), { generator = generator })
end

---Keeps a draw off the ends of its range, where its density would be infinite or 0.
---@param x tycho.Tensor
---@param dtype string
---@param below_one? boolean
---@return tycho.Tensor
local function inside(x, dtype, below_one)
  local limits = ty.finfo(dtype)
  return x:clamp(limits.tiny, below_one and 1 - limits.eps / 2 or limits.max):to(dtype)
end

---The gamma distribution, of mean `concentration / rate`.
---
---    ty.distributions.Gamma(2, 0.5):rsample({ 4 })
local Gamma = family("Gamma", "concentration:positive rate:positive", ranges.nonnegative)

function Gamma:_draw(shape, generator)
  return inside(draw(self.concentration, shape, generator):exp() / self.rate:double(), self.dtype)
end

function Gamma:_log_prob(x)
  local a = self.concentration
  return a * self.rate:log() + (a - 1):xlogy(x) - self.rate * x - a:lgamma()
end

function Gamma:_cdf(x)
  return self.concentration:igamma(self.rate * x)
end

function Gamma:_entropy()
  local a = self.concentration
  return a - self.rate:log() + a:lgamma() + (1 - a) * a:digamma()
end

function Gamma:_mean()
  return self.concentration / self.rate
end

function Gamma:_mode()
  return ((self.concentration - 1) / self.rate):clamp_min(0)
end

function Gamma:_variance()
  return self.concentration / self.rate:square()
end

---The distribution of the sum of the squares of `df` standard normal draws.
---
---    ty.distributions.Chi2(3):cdf(7.81)
local Chi2 = family("Chi2", "df:positive", ranges.nonnegative, { parent = Gamma })

function Chi2:_prepare(args)
  self.concentration, self.rate = self.df / 2, self:_number(0.5)
  self._ranks.concentration, self._ranks.rate = 0, 0
  if self._numbers then
    self._numbers.concentration, self._numbers.rate = args.df / 2, 0.5
  end
end

---The distribution of the reciprocal of `Gamma(concentration, rate)`.
---
---    ty.distributions.InverseGamma(3, 1):rsample({ 4 })
local InverseGamma = family("InverseGamma", "concentration:positive rate:positive", ranges.positive)

function InverseGamma:_draw(shape, generator)
  return inside(
    (self.rate:double():log() - draw(self.concentration, shape, generator)):clamp_max(709):exp(),
    self.dtype
  )
end

function InverseGamma:_log_prob(x)
  local a = self.concentration
  return a * self.rate:log() - (a + 1) * x:log() - self.rate / x - a:lgamma()
end

function InverseGamma:_cdf(x)
  return self.concentration:igammac(self.rate / x)
end

function InverseGamma:_entropy()
  local a = self.concentration
  return a + self.rate:log() + a:lgamma() - (1 + a) * a:digamma()
end

function InverseGamma:_mean()
  return self.rate / (self.concentration - 1):clamp_min(0)
end

function InverseGamma:_mode()
  return self.rate / (self.concentration + 1)
end

function InverseGamma:_variance()
  return self.mean:square() / (self.concentration - 2):clamp_min(0)
end

---Student's t distribution with `df` degrees of freedom.
---
---    ty.distributions.StudentT(4):rsample({ 4 })
local StudentT =
  family("StudentT", "df:positive loc scale:positive", nil, { defaults = { loc = 0, scale = 1 } })

function StudentT:_draw(shape, generator)
  local half = self.df / 2
  local spread = ((half:double():log() - draw(half, shape, generator)) / 2):exp()
  return self.loc + self.scale * (self:_normal(shape, generator) * spread):to(self.dtype)
end

---The logarithm of what the density is divided by. For a large df its terms cancel, so they are in float64.
function StudentT:_log_normalizer()
  local half = self.df:double() / 2
  return self.scale:log()
    + (0.5 * (2 * math.pi * half):log() + half:lgamma() - (half + 0.5):lgamma()):to(self.dtype)
end

function StudentT:_log_prob(x)
  return -0.5 * (self.df + 1) * (((x - self.loc) / self.scale):square() / self.df):log1p()
    - self:_log_normalizer()
end

function StudentT:_entropy()
  local half = self.df:double() / 2
  return ((half + 0.5) * ((half + 0.5):digamma() - half:digamma())):to(self.dtype) + self:_log_normalizer()
end

function StudentT:_mean()
  return ty.where(self.df:gt(1), self.loc, NAN)
end

function StudentT:_mode()
  return self.loc
end

function StudentT:_variance()
  return ty.where(self.df:gt(1), self.scale:square() * self.df / (self.df - 2):clamp_min(0), NAN)
end

---The distribution of shares that sum to 1, along the last dimension of `concentration`.
---
---    ty.distributions.Dirichlet(ty.tensor({ 1, 2, 5 })):rsample({ 4 })
local Dirichlet = family("Dirichlet", "concentration[]:positive", ranges.simplex)

function Dirichlet:_prepare()
  self.event_shape = { self.concentration:size(-1) }
end

function Dirichlet:_draw(shape, generator)
  return inside(
    draw(self.concentration, shapes.joined(shape, self.event_shape), generator):softmax(-1),
    self.dtype,
    true
  )
end

function Dirichlet:_log_normalizer()
  return self.concentration:lgamma():sum(-1) - self.concentration:sum(-1):lgamma()
end

function Dirichlet:_expected_logs()
  return self.concentration:digamma() - self.concentration:sum(-1, true):digamma()
end

function Dirichlet:_log_prob(x)
  return (self.concentration - 1):xlogy(x):sum(-1) - self:_log_normalizer()
end

function Dirichlet:_entropy()
  return self:_log_normalizer() - ((self.concentration - 1) * self:_expected_logs()):sum(-1)
end

function Dirichlet:_mean()
  return self.concentration / self.concentration:sum(-1, true)
end

function Dirichlet:_mode()
  local a = self.concentration
  local excess, corner = (a - 1):clamp_min(0), ty.one_hot(a:argmax(-1), a:size(-1)):to(a.dtype)
  return ty.where(a:lt(1):all(-1, true), corner, excess / excess:sum(-1, true))
end

function Dirichlet:_variance()
  local mean = self.mean
  return mean * (1 - mean) / (self.concentration:sum(-1, true) + 1)
end

---The beta distribution, of numbers from 0 to 1. Its mean is `concentration1` over the sum of both.
---
---    ty.distributions.Beta(0.2, 0.2):sample({ 4 })
local Beta = family("Beta", "concentration1:positive concentration0:positive", ranges.unit)

---The distribution of the number and of what it lacks to 1.
function Beta:_as_dirichlet()
  return Dirichlet(ty.stack({ self.concentration1, self.concentration0 }, -1), { validate_args = false })
end

function Beta:_draw(shape, generator)
  local first = draw(self.concentration1, shape, generator)
  return inside((first - draw(self.concentration0, shape, generator)):sigmoid(), self.dtype, true)
end

function Beta:_log_prob(x)
  local a, b = self.concentration1, self.concentration0
  return (a - 1):xlogy(x) + ty.special.xlog1py(b - 1, -x) + ((a + b):lgamma() - a:lgamma() - b:lgamma())
end

function Beta:_entropy()
  return self:_as_dirichlet():entropy()
end

for _, name in ipairs({ "mean", "mode", "variance" }) do
  Beta["_" .. name] = function(self)
    return self:_as_dirichlet()[name]:select(-1, 1)
  end
end

local gamma = {
  Gamma = Gamma,
  Chi2 = Chi2,
  InverseGamma = InverseGamma,
  StudentT = StudentT,
  Dirichlet = Dirichlet,
  Beta = Beta,
}
for _, class in pairs(gamma) do
  class.has_rsample, class._terms_cancel = true, class ~= StudentT
end

return gamma
