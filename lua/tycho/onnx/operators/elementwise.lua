---Arithmetic, logic, activations and casts.
local F = require("tycho.nn.functional")
local define = require("tycho.onnx.operators.define")
local host = require("tycho.onnx.host")
local ty = require("tycho")

local unary = { Not = ty.logical_not, BitwiseNot = ty.bitwise_not, HardSwish = F.hardswish }
for name in
  ([[Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p Mish Neg
  Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh]]):gmatch("%S+")
do
  unary[name] = ty[name:lower()] or F[name:lower()]
end
function unary.Erf(x)
  return x:erf():type_as(x)
end
for name, fn in pairs(unary) do
  define(name, "X", "", function(_, x)
    return fn(x)
  end)
end

local function divide(a, b)
  local whole = not (ty.is_tensor(a) and a or b):is_floating_point()
  return whole and ty.div(a, b, { rounding_mode = "trunc" }) or ty.div(a, b)
end

local function power(x, exponent)
  if ty.is_tensor(x) then
    return ty.pow(x, exponent):type_as(x)
  end
  return ty.pow(x, exponent)
end

for name, fn in pairs({
  Add = ty.add,
  And = ty.logical_and,
  BitwiseAnd = ty.bitwise_and,
  BitwiseOr = ty.bitwise_or,
  BitwiseXor = ty.bitwise_xor,
  Div = divide,
  Equal = ty.eq,
  Greater = ty.gt,
  GreaterOrEqual = ty.ge,
  Less = ty.lt,
  LessOrEqual = ty.le,
  Mul = ty.mul,
  Or = ty.logical_or,
  Pow = power,
  Sub = ty.sub,
  Xor = ty.logical_xor,
}) do
  define(name, "A B", "broadcast:flag axis:int", function(node, a, b)
    if node.broadcast and node.axis then -- before opset 7, B lined up with A from this axis on
      for _ = define.dim(node.axis, a:dim()) + b:dim(), a:dim() do
        b = b:unsqueeze(-1)
      end
    end
    return fn(a, host.operand(b))
  end)
end

define("Mod", "A B", "fmod:flag", function(node, a, b)
  return (node.fmod and ty.fmod or ty.remainder)(a, b)
end)

define("BitShift", "X Y", "direction:LEFT|RIGHT!", function(node, x, y)
  return (node.direction == "LEFT" and ty.bitwise_left_shift or ty.bitwise_right_shift)(x, y)
end)

local function fold(fn, total, ...)
  for _, x in ipairs({ ... }) do
    total = fn(total, x)
  end
  return total
end

for name, fn in pairs({ Max = ty.maximum, Min = ty.minimum, Sum = ty.add }) do
  define(name, "data...", "", function(_, ...)
    return fold(fn, ...)
  end)
end

define("Mean", "data...", "", function(_, ...)
  return fold(ty.add, ...) / select("#", ...)
end)

define("Where", "condition X Y", "", function(_, condition, x, y)
  return ty.where(condition, x, y)
end)

define("IsInf", "X", "detect_negative:flag=1 detect_positive:flag=1", function(node, x)
  if node.detect_negative == node.detect_positive then
    return node.detect_positive and x:isinf() or ty.zeros_like(x, { dtype = "bool" })
  end
  return x:eq(node.detect_positive and math.huge or -math.huge)
end)

define("Clip", "input min? max?", "min:float max:float", function(node, x, low, high)
  low, high = low and host.operand(low) or node.min, high and host.operand(high) or node.max
  return (low or high) and x:clamp(low, high) or x
end)

for name, activation in pairs({
  Celu = { F.celu, 1 },
  Elu = { F.elu, 1 },
  LeakyRelu = { F.leaky_relu, 0.01 },
}) do
  define(name, "X", "alpha:float=" .. activation[2], function(node, x)
    return activation[1](x, node.alpha)
  end)
end

define("Selu", "X", "alpha:float=1.67326319217681884 gamma:float=1.05070102214813232", function(node, x)
  return F.elu(x, node.alpha) * node.gamma
end)

define("Gelu", "X", "approximate:none|tanh=none", function(node, x)
  return F.gelu(x, node.approximate)
end)

define("HardSigmoid", "X", "alpha:float=0.2 beta:float=0.5", function(node, x)
  return (x * node.alpha + node.beta):clamp(0, 1)
end)

define("ThresholdedRelu", "X", "alpha:float=1", function(node, x)
  return F.threshold(x, node.alpha, 0)
end)

define("Shrink", "input", "bias:float=0 lambd:float=0.5", function(node, x)
  local above = ty.where(x:gt(node.lambd), x - node.bias, 0)
  return ty.where(x:lt(-node.lambd), x + node.bias, above):type_as(x)
end)

define("PRelu", "X slope", "", function(node, x, slope)
  if node.opset < 7 and slope:dim() == 1 then -- a slope for each channel
    slope = define.along(slope, 2, x:dim())
  end
  return ty.where(x:lt(0), x * slope, x)
end)

define("Cast", "input", "to:dtype! saturate:flag round_mode:text", function(node, x)
  return x:to(node.to == "float32" and node.float or node.to)
end)

define("CastLike", "input target_type", "saturate:flag round_mode:text", function(_, x, like)
  return x:to(like.dtype)
end)

define("Identity", "*input", "", function(_, x)
  return x
end)
