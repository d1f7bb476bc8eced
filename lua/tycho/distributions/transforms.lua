---Invertible functions that know how they stretch space, for `TransformedDistribution`.
local check = require("tycho.check")
local object = require("tycho.distributions.object")
local ranges = require("tycho.distributions.ranges")
local shapes = require("tycho.distributions.shapes")
local ty = require("tycho")

local F = ty.nn.functional

---The class that all transforms extend. Calling one transforms a tensor, and its field `inv` is the inverse transform.
---With `cache_size = 1` it remembers its last input and result, so that the inverse is exact even where that saturates.
---
---    local Sinh = ty.distributions.Transform:extend("Sinh")
---    function Sinh:forward(x) return x:sinh() end
---    function Sinh:inverse(y) return y:asinh() end
---    function Sinh:log_abs_det_jacobian(x) return x:cosh():log() end
---    Sinh().inv(ty.ones(2))
---@class tycho.distributions.Transform
---@field inv tycho.distributions.Transform
---@field event_dim integer How many last dimensions it takes together: 0 if it acts on each element alone.
---@field sign integer|tycho.Tensor 1 where it rises, and -1 where it falls.
---@field [string] any
local Transform = object.class(nil, "Transform", "transform")
Transform._computed = { inv = true, sign = true }
Transform.event_dim, Transform.shape, Transform.domain, Transform.codomain = 0, {}, ranges.real, ranges.real

local read_plain = check.signature("Transform", "cache_size?", { cache_size = 0 })

---@param ... any cache_size
function Transform:init(...)
  self.cache_size = read_plain(...).cache_size
  check.that(
    self.cache_size == 0 or self.cache_size == 1,
    self.class_name .. ": cache_size",
    "0 or 1",
    self.cache_size
  )
end

---Makes a subclass, which defines `forward(x)`, `inverse(y)` and `log_abs_det_jacobian(x, y)`.
---
---    local Mine = ty.distributions.Transform:extend("Mine")
---@param name string
---@return any
function Transform:extend(name, ...)
  check.no_more("extend", ...)
  return object.class(self, name)
end

---The logarithm of the factor by which the transform stretches space at `x`, whose result is `y`.
---
---    local x = ty.randn(4)
---    ty.distributions.ExpTransform():log_abs_det_jacobian(x, x:exp())
---@param x tycho.Tensor
---@param y tycho.Tensor
---@return tycho.Tensor
function Transform:log_abs_det_jacobian(x, y, ...)
  check.no_more("log_abs_det_jacobian", ...)
  check.tensor("x", x)
  check.tensor("y", y)
  return (self._log_slope or check.fail("%s has no log_abs_det_jacobian", self.class_name))(self, x, y)
end

function Transform:_describe()
  return self.class_name
end

---@param method "forward"|"inverse"
---@param value any
---@return tycho.Tensor
function Transform:_run(method, value)
  check.tensor(self.class_name .. "'s argument", value)
  local from, to = method == "forward" and 1 or 2, method == "forward" and 2 or 1
  if self._last and rawequal(self._last[from], value) then
    return self._last[to]
  end
  local result = (self[method] or check.fail("%s has no %s", self.class_name, method))(self, value)
  if self.cache_size == 1 then
    self._last = { [from] = value, [to] = result }
  end
  return result
end

function Transform:__call(x, ...)
  check.no_more(self.class_name, ...)
  return self:_run("forward", x)
end

local Inverse = Transform:extend("Inverse")

function Inverse:init(original)
  self.inv, self.event_dim, self.shape = original, original.event_dim, original.shape
  self.domain, self.codomain = original.codomain, original.domain
end

function Inverse:_run(method, value)
  return self.inv:_run(method == "forward" and "inverse" or "forward", value)
end

function Inverse:_log_slope(x, y)
  return -self.inv:log_abs_det_jacobian(y, x)
end

function Inverse:_sign()
  return self.inv.sign
end

function Transform:_inv()
  return Inverse(self)
end

-- ---- Rising functions of each element ----

---@param name string
---@param codomain tycho.distributions.Range
---@param forward fun(x: tycho.Tensor): tycho.Tensor
---@param inverse fun(y: tycho.Tensor): tycho.Tensor
---@param log_slope fun(x: tycho.Tensor): tycho.Tensor
---@return any class
local function rising(name, codomain, forward, inverse, log_slope)
  local class = Transform:extend(name)
  class.sign, class.codomain = 1, codomain
  for method, fn in pairs({ forward = forward, inverse = inverse, _log_slope = log_slope }) do
    class[method] = function(_, x)
      return fn(x)
    end
  end
  return class
end

---`exp(x)`, onto the positive numbers.
---
---    ty.distributions.ExpTransform()(ty.randn(3))
local ExpTransform = rising("ExpTransform", ranges.positive, ty.exp, ty.log, function(x)
  return x
end)

---@param y tycho.Tensor
---@return tycho.Tensor y Kept off 0 and 1, whose inverses are infinite.
local function inside_unit(y)
  return y:clamp(ty.finfo(y.dtype).tiny, 1 - ty.finfo(y.dtype).eps)
end

---`sigmoid(x)`, onto the numbers between 0 and 1.
---
---    ty.distributions.SigmoidTransform()(ty.randn(3))
local SigmoidTransform = rising("SigmoidTransform", ranges.unit, function(x)
  return inside_unit(x:sigmoid())
end, function(y)
  return inside_unit(y):logit()
end, function(x)
  return F.logsigmoid(x) + F.logsigmoid(-x)
end)

---`tanh(x)`, onto the numbers between -1 and 1. Large inputs round to the ends, so give it `cache_size = 1`.
---
---    ty.distributions.TanhTransform({ cache_size = 1 })(ty.randn(3))
local TanhTransform = rising(
  "TanhTransform",
  { low = -1, high = 1, wanted = "from -1 to 1" },
  ty.tanh,
  ty.atanh,
  function(x)
    return 2 * (math.log(2) - x + F.logsigmoid(2 * x))
  end
)

---`log(1 + exp(x))`, onto the positive numbers.
---
---    ty.distributions.SoftplusTransform()(ty.randn(3))
local SoftplusTransform = rising("SoftplusTransform", ranges.positive, F.softplus, function(y)
  return y + (-(-y):expm1()):log()
end, F.logsigmoid)

-- ---- Functions with parameters ----

---Makes the named arguments fields, and `shape` what they broadcast to.
---@param args table<string, any>
---@param ... string
function Transform:_take(args, ...)
  Transform.init(self, args.cache_size)
  for _, name in ipairs({ ... }) do
    local x = args[name]
    check.that(
      type(x) == "number" or check.is_tensor(x),
      ("%s: %s"):format(self.class_name, name),
      "a number or a tensor",
      x
    )
    self[name], self.shape =
      x, shapes.broadcast(self.class_name, self.shape, check.is_tensor(x) and x.shape or {})
  end
end

---@param x number|tycho.Tensor
---@return number|tycho.Tensor
local function sign_of(x)
  return type(x) == "number" and (x < 0 and -1 or 1) or x:sign()
end

---@param x number|tycho.Tensor
---@return number|tycho.Tensor
local function log_size(x)
  return type(x) == "number" and math.log(math.abs(x)) or x:abs():log()
end

---`loc + scale * x`. The last `event_dim` dimensions count as one event.
---
---    ty.distributions.AffineTransform(1, 2).inv(ty.randn(3))
local AffineTransform = Transform:extend("AffineTransform")

local read_affine =
  check.signature("AffineTransform", "loc scale event_dim? cache_size?", { event_dim = 0, cache_size = 0 })

function AffineTransform:init(...)
  local args = read_affine(...)
  check.natural("AffineTransform: event_dim", args.event_dim)
  self:_take(args, "loc", "scale")
  self.event_dim = args.event_dim
end

function AffineTransform:forward(x)
  return self.loc + self.scale * x
end

function AffineTransform:inverse(y)
  return (y - self.loc) / self.scale
end

function AffineTransform:_log_slope(_, y)
  return shapes.sum_last(ty.zeros_like(y) + log_size(self.scale), self.event_dim)
end

function AffineTransform:_sign()
  return sign_of(self.scale)
end

---`x ^ exponent`, for positive numbers.
---
---    ty.distributions.PowerTransform(2)(ty.rand(3))
local PowerTransform = Transform:extend("PowerTransform")
PowerTransform.domain, PowerTransform.codomain = ranges.positive, ranges.positive

local read_power = check.signature("PowerTransform", "exponent cache_size?", { cache_size = 0 })

function PowerTransform:init(...)
  self:_take(read_power(...), "exponent")
end

function PowerTransform:forward(x)
  return x ^ self.exponent
end

function PowerTransform:inverse(y)
  return y ^ (1 / self.exponent)
end

function PowerTransform:_log_slope(x)
  return log_size(self.exponent) + (self.exponent - 1) * x:log()
end

function PowerTransform:_sign()
  return sign_of(self.exponent)
end

---A list of transforms, one after the other.
---
---    local D = ty.distributions
---    D.ComposeTransform({ D.SigmoidTransform(), D.AffineTransform(-3, 6) })(ty.randn(3))
local ComposeTransform = Transform:extend("ComposeTransform")

local read_compose = check.signature("ComposeTransform", "parts cache_size?", { cache_size = 0 })

function ComposeTransform:init(...)
  local args = read_compose(...)
  self:_take(args)
  check.list("the transforms", args.parts)
  self.parts = { unpack(args.parts) }
  for _, part in ipairs(self.parts) do
    check.that(object.is(part, "transform"), "each of the list", "a transform, as in ExpTransform()", part)
    self.event_dim, self.shape =
      math.max(self.event_dim, part.event_dim), shapes.broadcast(self.class_name, self.shape, part.shape)
    self.domain, self.codomain = self.parts[1].domain, part.codomain
  end
end

function ComposeTransform:forward(x)
  for _, part in ipairs(self.parts) do
    x = part(x)
  end
  return x
end

function ComposeTransform:inverse(y)
  for i = #self.parts, 1, -1 do
    y = self.parts[i].inv(y)
  end
  return y
end

function ComposeTransform:_log_slope(x, y)
  local total = shapes.sum_last(ty.zeros_like(y), self.event_dim)
  for i, part in ipairs(self.parts) do
    local result = i == #self.parts and y or part(x)
    total, x =
      total + shapes.sum_last(part:log_abs_det_jacobian(x, result), self.event_dim - part.event_dim), result
  end
  return total
end

function ComposeTransform:_sign()
  local sign = 1
  for _, part in ipairs(self.parts) do
    sign = sign * part.sign
  end
  return sign
end

return {
  Transform = Transform,
  ExpTransform = ExpTransform,
  SigmoidTransform = SigmoidTransform,
  TanhTransform = TanhTransform,
  SoftplusTransform = SoftplusTransform,
  AffineTransform = AffineTransform,
  PowerTransform = PowerTransform,
  ComposeTransform = ComposeTransform,
}
