---Probability distributions over batches of parameters. Log-probabilities and entropies have gradients.
local check = require("tycho.check")
local methods = require("tycho.support.methods")
local ty = require("tycho")

local distributions = {}

local LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

---@param ... integer[]
---@return integer[]
local function joined(...)
  local shape = {}
  for _, part in ipairs({ ... }) do
    for _, size in ipairs(part) do
      shape[#shape + 1] = size
    end
  end
  return shape
end

---@param sample_shape any
---@return integer[]
local function leading_shape(sample_shape)
  check.list("sample_shape", sample_shape or {})
  return sample_shape or {}
end

local read_sample = check.signature("sample", "sample_shape? * generator?")

---One of several classes, counted from 1, along the last dimension of its parameter.
---@class tycho.distributions.Categorical
---@field probs tycho.Tensor Sums to 1 along the last dimension.
---@field logits tycho.Tensor The logarithms of `probs`.
---@field batch_shape integer[]
local Categorical = methods.of("distribution")
Categorical.__index = Categorical

local read_categorical = check.signature("Categorical", "probs? logits?")

---Makes a categorical distribution from either weights or logits.
---
---    local policy = ty.distributions.Categorical({ logits = net(state) })
---    local action = policy:sample()
---    local loss = -policy:log_prob(action) * reward
---@param ... tycho.Tensor|{ probs?: tycho.Tensor, logits?: tycho.Tensor }
---@return tycho.distributions.Categorical
function distributions.Categorical(...)
  local args = read_categorical(...)
  if (args.probs == nil) == (args.logits == nil) then
    check.fail("Categorical: give either probs or logits")
  end
  local given = args.probs or args.logits
  local usable = check.is_tensor(given) and given:dim() > 0 and given.dtype:find("float")
  check.that(usable, args.probs and "probs" or "logits", "a float tensor of at least one dimension", given)

  local self = setmetatable({}, Categorical)
  self.batch_shape = { unpack(given.shape, 1, given:dim() - 1) }
  if args.probs then
    self.probs = given / given:abs():sum(-1, true)
    -- The logarithm is kept away from zeros, whose gradient would be 0 / 0.
    local impossible = self.probs:eq(0)
    self.logits = self.probs:masked_fill(impossible, 1):log():masked_fill(impossible, -math.huge)
  else
    self.logits = ty.nn.functional.log_softmax(given, -1)
    self.probs = self.logits:exp()
  end
  return self
end

---Draws classes, of shape `sample_shape` followed by the batch's.
---@param ... any sample_shape, generator
---@return tycho.Tensor
function Categorical:sample(...)
  local args = read_sample(...)
  local leading, count = leading_shape(args.sample_shape), 1
  for _, size in ipairs(leading) do
    count = count * size
  end
  local draws = self.probs:multinomial(count, true, { generator = args.generator })
  return draws:movedim(-1, 1):reshape(joined(leading, self.batch_shape))
end

---The log-probability of each class in `value`, which broadcasts with the batch.
---@param value tycho.Tensor
---@return tycho.Tensor
function Categorical:log_prob(value, ...)
  check.no_more("log_prob", ...)
  check.tensor("value", value)
  local logits, classes = self.logits, value:unsqueeze(-1)
  while logits:dim() < classes:dim() do
    logits = logits:unsqueeze(1)
  end
  while classes:dim() < logits:dim() do
    classes = classes:unsqueeze(1)
  end
  return logits:take_along_dim(classes, -1):squeeze(-1)
end

---The entropy of each distribution in the batch.
---@return tycho.Tensor
function Categorical:entropy(...)
  check.no_more("entropy", ...)
  return -(self.probs * self.logits:masked_fill(self.probs:eq(0), 0)):sum(-1)
end

---The normal distribution.
---@class tycho.distributions.Normal
---@field loc tycho.Tensor The mean.
---@field scale tycho.Tensor The standard deviation.
---@field mean tycho.Tensor
---@field stddev tycho.Tensor
---@field batch_shape integer[]
local Normal = methods.of("distribution")
Normal.__index = Normal

local read_normal = check.signature("Normal", "loc scale")

---@param name string
---@param value any
---@param other any The other parameter, whose dtype and device a number takes.
---@return tycho.Tensor
local function parameter(name, value, other)
  if type(value) == "number" then
    local like = check.is_tensor(other) and other or { dtype = "float32" }
    return ty.full({}, value, { dtype = like.dtype, device = like.device })
  end
  check.that(check.is_tensor(value) and value.dtype:find("float"), name, "a number or a float tensor", value)
  return value
end

---Makes a normal distribution from a mean and a standard deviation, which broadcast.
---
---    local z = ty.distributions.Normal(mean, log_std:exp()):rsample()
---@param ... tycho.Tensor|number
---@return tycho.distributions.Normal
function distributions.Normal(...)
  local args = read_normal(...)
  check.that(type(args.scale) ~= "number" or args.scale > 0, "scale", "positive", args.scale)
  local loc, scale = parameter("loc", args.loc, args.scale), parameter("scale", args.scale, args.loc)
  local shape = (loc:detach() + scale:detach()).shape
  loc, scale = loc:expand(shape), scale:expand(shape)
  return setmetatable({ loc = loc, scale = scale, mean = loc, stddev = scale, batch_shape = shape }, Normal)
end

---Draws values through which gradients reach `loc` and `scale`.
---@param ... any sample_shape, generator
---@return tycho.Tensor
function Normal:rsample(...)
  local args = read_sample(...)
  local options = { dtype = self.loc.dtype, device = self.loc.device, generator = args.generator }
  return self.loc + self.scale * ty.randn(joined(leading_shape(args.sample_shape), self.batch_shape), options)
end

---Draws values, of shape `sample_shape` followed by the batch's, outside the tape.
---@param ... any sample_shape, generator
---@return tycho.Tensor
function Normal:sample(...)
  return ty.no_grad(self.rsample, self, ...)
end

---The logarithm of the density.
---@param value tycho.Tensor|number
---@return tycho.Tensor
function Normal:log_prob(value, ...)
  check.no_more("log_prob", ...)
  return -0.5 * ((value - self.loc) / self.scale):square() - self.scale:log() - LOG_ROOT_TWO_PI
end

---The probability of a draw below `value`.
---@param value tycho.Tensor|number
---@return tycho.Tensor
function Normal:cdf(value, ...)
  check.no_more("cdf", ...)
  return 0.5 * ((self.loc - value) / (self.scale * math.sqrt(2))):erfc()
end

---The entropy of each distribution in the batch.
---@return tycho.Tensor
function Normal:entropy(...)
  check.no_more("entropy", ...)
  return self.scale:log() + (0.5 + LOG_ROOT_TWO_PI)
end

---The Kullback-Leibler divergence of `q` from `p`, two distributions of one kind.
---
---    local D = ty.distributions
---    D.kl_divergence(D.Normal(ty.zeros(3), 2), D.Normal(0, 1))
---@param p tycho.distributions.Categorical|tycho.distributions.Normal
---@param q tycho.distributions.Categorical|tycho.distributions.Normal
---@return tycho.Tensor
function distributions.kl_divergence(p, q, ...)
  check.no_more("kl_divergence", ...)
  local kind = getmetatable(p)
  if kind ~= getmetatable(q) or (kind ~= Categorical and kind ~= Normal) then
    check.fail("kl_divergence: needs two Categorical or two Normal distributions")
  end
  if kind == Categorical then
    return (p.probs * (p.logits - q.logits):masked_fill(p.probs:eq(0), 0)):sum(-1)
  end
  local ratio = (p.scale / q.scale):square()
  return 0.5 * (ratio + ((p.loc - q.loc) / q.scale):square() - 1 - ratio:log())
end

return distributions
