---Normal distributions of vectors. Matrices are used as they were given, and not once for each of the batch.
local Distribution = require("tycho.distributions.distribution")
local check = require("tycho.check")
local family = require("tycho.distributions.family")
local ranges = require("tycho.distributions.ranges")
local shapes = require("tycho.distributions.shapes")
local ty = require("tycho")

local LOG_TWO_PI, linalg = math.log(2 * math.pi), ty.linalg

local function exact(x)
  return x:to(Distribution:_exact_dtype(x))
end

---A product that autocast does not round: a distance is a difference of such, and a factor needs a definite matrix.
local function times(a, b)
  return ty.autocast(false, ty.matmul, a, b)
end

---Applies `fn(matrices, columns)` to vectors. Those that share a matrix stand side by side, so that it is not copied.
---@param fn fun(matrices: tycho.Tensor, columns: tycho.Tensor): tycho.Tensor
---@param matrices tycho.Tensor
---@param vectors tycho.Tensor
---@return tycho.Tensor
local function apply(fn, matrices, vectors)
  local leading, rest = shapes.split(vectors.shape, matrices:dim() - 1)
  local columns = exact(vectors):reshape(shapes.joined({ shapes.product(leading) }, rest)):movedim(1, -1)
  local y = fn(matrices:to(columns.dtype), columns):movedim(-1, 1)
  return y:reshape(shapes.joined(leading, { unpack(y.shape, 2) }))
end

local function divide(lower, columns)
  return linalg.solve_triangular(lower, columns, { upper = false })
end

local function identity(x)
  return ty.eye(x:size(-1), { dtype = x.dtype, device = x.device })
end

local function log_diagonal(lower)
  return linalg.diagonal(lower):log():sum(-1)
end

---A subclass has `_lower()`, the covariance's Cholesky factor; `_half_log_det()`; and `_distance(gaps)`, the square
---of Mahalanobis's.
local Gaussian = Distribution:extend("Gaussian")
Gaussian.has_rsample = true

function Gaussian:_log_prob(x)
  return -0.5 * (self:_distance(x - self.loc) + self.event_shape[1] * LOG_TWO_PI) - self:_half_log_det()
end

function Gaussian:_entropy()
  return self:_half_log_det() + 0.5 * self.event_shape[1] * (1 + LOG_TWO_PI)
end

function Gaussian:_mean()
  return self.loc
end

Gaussian._mode = Gaussian._mean

function Gaussian:_for_batch(matrices)
  return matrices:expand(shapes.joined(self.batch_shape, self.event_shape, self.event_shape))
end

function Gaussian:_scale_tril()
  return self:_for_batch(self:_lower())
end

function Gaussian:_covariance_matrix()
  local lower = self:_lower()
  return self:_for_batch(times(lower, lower:adjoint()))
end

function Gaussian:_precision_matrix()
  return self:_for_batch(self:_lower():cholesky_inverse())
end

function Gaussian:_divergence(other)
  local trace = divide(other:_lower(), self:_lower()):square():sum({ -2, -1 })
  return other:_half_log_det()
    - self:_half_log_det()
    + 0.5 * (trace + other:_distance(self.loc - other.loc) - self.event_shape[1])
end

---The normal distribution of vectors, from their covariance, its inverse, or its lower Cholesky factor.
---
---    ty.distributions.MultivariateNormal(ty.zeros(2), ty.tensor({ { 2, 1 }, { 1, 2 } })):rsample({ 4 })
local MultivariateNormal = family(
  "MultivariateNormal",
  "loc[] covariance_matrix[][]? precision_matrix[][]? scale_tril[][]?",
  nil,
  { parent = Gaussian }
)

---@param name string
---@param x tycho.Tensor
local function check_matrix(name, x)
  if name:find("tril") then
    ranges.check(name, x:triu(1), { low = 0, high = 0, wanted = "lower triangular" })
    ranges.check(name .. "'s diagonal", linalg.diagonal(x), ranges.positive)
  elseif x:numel() > 0 then
    local slack = x:abs():amax({ -2, -1 }, true) * math.sqrt(ty.finfo("float32").eps)
    ranges.check(name, (x - x:adjoint()):abs(), { low = 0, high = slack, wanted = "symmetric" })
  end
end

function MultivariateNormal:_prepare()
  local name = rawget(self, "scale_tril") and "scale_tril"
    or rawget(self, "covariance_matrix") and "covariance_matrix"
    or "precision_matrix"
  local x, size = self[name], self.loc:size(-1)
  size = size == 1 and x:size(-1) or size
  local wanted = ("made of matrices of %d by %d, to go with loc"):format(size, size)
  check.that(x:size(-1) == size and x:size(-2) == size, "MultivariateNormal: " .. name, wanted, x)
  if self.validate_args then
    check_matrix("MultivariateNormal: " .. name, x:detach())
  end
  self.event_shape, self.loc = { size }, shapes.expanded(self.loc, shapes.joined(self.batch_shape, { size }))
  if name == "precision_matrix" then -- the inverse of its factor from the last row up is the covariance's
    x = exact(x)
    self._factor = divide(linalg.cholesky(x:flip({ -2, -1 })):flip({ -2, -1 }):adjoint(), identity(x))
  else
    self._factor = name == "scale_tril" and x or linalg.cholesky(exact(x))
  end
end

function MultivariateNormal:_lower()
  return exact(self._factor)
end

function MultivariateNormal:_half_log_det()
  return log_diagonal(self:_lower())
end

function MultivariateNormal:_distance(gaps)
  return apply(divide, self._factor, gaps):square():sum(-1)
end

function MultivariateNormal:_draw(shape, generator)
  local noise = self:_normal(shapes.joined(shape, self.event_shape), generator)
  return (self.loc + apply(times, self._factor, noise)):to(self.dtype)
end

function MultivariateNormal:_variance()
  return self._factor:square():sum(-1):expand(self.loc.shape)
end

---The normal distribution of vectors whose covariance is `cov_factor` times its transpose, plus `cov_diag` on the
---diagonal. Draws and densities cost in proportion to the factor's size.
---
---    ty.distributions.LowRankMultivariateNormal(ty.zeros(50), ty.randn(50, 2), ty.ones(50)):entropy()
local LowRankMultivariateNormal =
  family("LowRankMultivariateNormal", "loc[] cov_factor[][] cov_diag[]:positive", nil, { parent = Gaussian })

---By Woodbury's identity, only the small matrix I + W' W is factored, for W the factor in units of the diagonal's root.
function LowRankMultivariateNormal:_prepare()
  local size = self.loc:size(-1)
  for name, dim in pairs({ cov_factor = -2, cov_diag = -1 }) do
    check.that(
      self[name]:size(dim) == size,
      "LowRankMultivariateNormal: " .. name,
      ("as long as loc, %d"):format(size),
      self[name]
    )
  end
  self.event_shape, self._root = { size }, exact(self.cov_diag):sqrt()
  self._scaled = self.cov_factor / self._root:unsqueeze(-1)
  self._capacitance = linalg.cholesky(times(self._scaled:adjoint(), self._scaled) + identity(self._scaled))
end

function LowRankMultivariateNormal:_lower()
  local square = times(self._scaled, self._scaled:adjoint())
  return self._root:unsqueeze(-1) * linalg.cholesky(square + identity(square))
end

function LowRankMultivariateNormal:_half_log_det()
  return log_diagonal(self._capacitance) + self._root:log():sum(-1)
end

function LowRankMultivariateNormal:_distance(gaps)
  gaps = gaps / self._root
  local explained = apply(divide, self._capacitance, apply(times, self._scaled:adjoint(), gaps))
  return gaps:square():sum(-1) - explained:square():sum(-1)
end

function LowRankMultivariateNormal:_draw(shape, generator)
  local shared =
    apply(times, self._scaled, self:_normal(shapes.joined(shape, { self._scaled:size(-1) }), generator))
  return (self.loc + self._root * (shared + self:_normal(shared.shape, generator))):to(self.dtype)
end

function LowRankMultivariateNormal:_variance()
  return self.cov_factor:square():sum(-1) + self.cov_diag
end

return { MultivariateNormal = MultivariateNormal, LowRankMultivariateNormal = LowRankMultivariateNormal }
