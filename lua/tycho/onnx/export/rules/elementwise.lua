---Arithmetic, logic and activations.
local values = require("tycho.onnx.export.values")

local op, cast = values.op, values.cast

local rules = {}

local function is_float(x)
  return x.dtype:find("float") ~= nil
end

local function floor_divide(x, other)
  return is_float(x) and op.Floor(x / other) or (x - op.Mod(x, other)) / other
end

local function truncated(x)
  return is_float(x) and op.Sign(x) * op.Floor(op.Abs(x)) or x
end

local function softplus(x, beta, threshold)
  return op.Where(op.Greater(x * beta, threshold), x, op.Softplus(x * beta) / beta)
end

local function clamped(x, low, high)
  x = low and op.Max(x, low) or x
  return high and op.Min(x, high) or x
end

-- 1 + x loses the digits of a small x, which the quotient here restores.
local function log1p(x)
  local sum = x + 1
  local is_plain = op.Or(op.Equal(sum, 1), op.Greater(x, 1))
  return op.Where(is_plain, op.Where(op.Equal(sum, 1), x, op.Log(sum)), op.Log(sum) * x / (sum - 1))
end

local function hypot(x, y)
  return op.Where(op.Or(op.IsInf(x), op.IsInf(y)), math.huge, op.Sqrt(x * x + y * y))
end

local function logaddexp(x, y)
  return op.Max(x, y) + op.Softplus(op.Where(op.Equal(x, y), 0, -op.Abs(x - y)))
end

local function rounding(round)
  return function(a)
    local scale = a.decimals and 10 ^ a.decimals
    return not is_float(a.x) and a.x or scale and round(a.x * scale) / scale or round(a.x)
  end
end

-- In these, `a` has its tensors, and the numbers given for operands, in the result's dtype.
-- stylua: ignore
local formulas = {
  add = function(a) return a.x + (a.alpha and a.other * a.alpha or a.other) end,
  addcdiv = function(a) return a.x + a.a / a.b * a.value end,
  addcmul = function(a) return a.x + a.a * a.b * a.value end,
  ceil = rounding(op.Ceil),
  celu = function(a) return op.Elu(a.x / a.alpha) * a.alpha end,
  clamp = function(a) return clamped(a.x, a.min, a.max) end,
  deg2rad = function(a) return a.x * (math.pi / 180) end,
  elu = function(a) return op.Elu(a.x, { alpha = a.alpha }) end,
  erfc = function(a) return 1 - op.Erf(a.x) end,
  exp2 = function(a) return 2 ^ a.x end,
  expm1 = function(a) return op.Tanh(a.x / 2) * (op.Exp(a.x) + 1) end,
  floor = rounding(op.Floor),
  floor_divide = function(a) return floor_divide(a.x, a.other) end,
  fmod = function(a) return op.Mod(a.x, a.other, { fmod = 1 }) end,
  frac = function(a) return a.x - truncated(a.x) end,
  hardshrink = function(a) return op.Where(op.LessOrEqual(op.Abs(a.x), a.lambd), 0, a.x) end,
  hardsigmoid = function(a) return op.HardSigmoid(a.x, { alpha = 1 / 6, beta = 0.5 }) end,
  hardtanh = function(a) return op.Clip(a.x, a.min_val, a.max_val) end,
  hypot = function(a) return hypot(cast(a.x, "float64"), cast(a.other, "float64")) end,
  leaky_relu = function(a) return op.LeakyRelu(a.x, { alpha = a.negative_slope }) end,
  lerp = function(a) return a.x + (a.other - a.x) * a.weight end,
  log10 = function(a) return op.Log(a.x) / math.log(10) end,
  log1p = function(a) return log1p(a.x) end,
  log2 = function(a) return op.Log(a.x) / math.log(2) end,
  logaddexp = function(a) return logaddexp(a.x, a.other) end,
  logit = function(a)
    values.require(not a.eps, "with eps")
    return op.Log(a.x / (1 - a.x))
  end,
  logsigmoid = function(a) return -op.Softplus(-a.x) end,
  masked_fill = function(a) return op.Where(a.mask, cast(a.value, a.x.dtype), a.x) end,
  maximum = function(a) return op.Max(a.x, a.other) end,
  minimum = function(a) return op.Min(a.x, a.other) end,
  mul = function(a) return a.x * a.other end,
  pow = function(a) return a.x ^ a.exponent end,
  rad2deg = function(a) return a.x * (180 / math.pi) end,
  relu = function(a) return is_float(a.x) and op.Relu(a.x) or op.Max(a.x, 0) end,
  relu6 = function(a) return op.Clip(a.x, 0, 6) end,
  round = rounding(op.Round),
  rsqrt = function(a) return op.Reciprocal(op.Sqrt(a.x)) end,
  silu = function(a) return a.x * op.Sigmoid(a.x) end,
  softplus = function(a) return softplus(a.x, a.beta, a.threshold) end,
  softshrink = function(a) return a.x - op.Clip(a.x, -a.lambd, a.lambd) end,
  square = function(a) return a.x * a.x end,
  sub = function(a) return a.x - (a.alpha and a.other * a.alpha or a.other) end,
  tanhshrink = function(a) return a.x - op.Tanh(a.x) end,
  threshold = function(a) return op.Where(op.LessOrEqual(a.x, a.threshold), a.value, a.x) end,
  trunc = rounding(truncated),
  where = function(a) return op.Where(a.condition, a.x, a.other) end,
}
formulas.clip, formulas.clamp_min, formulas.clamp_max = formulas.clamp, formulas.clamp, formulas.clamp

for name in
  ([[Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp HardSwish Log Mish Neg Reciprocal Selu Sigmoid
  Sign Sin Sinh Softsign Sqrt Tan Tanh]]):gmatch("%S+")
do
  formulas[name:lower()] = function(a)
    return op[name](a.x)
  end
end

for _, name in ipairs({ "And", "Or", "Xor" }) do
  formulas["bitwise_" .. name:lower()] = function(a)
    return op["Bitwise" .. name](a.x, a.other)
  end
  rules["logical_" .. name:lower()] = function(a)
    return op[name](cast(a.x, "bool"), cast(a.other, "bool"))
  end
end

function formulas.div(a)
  if a.rounding_mode == "floor" then
    return floor_divide(a.x, a.other)
  end
  return a.rounding_mode and truncated(a.x / a.other) or a.x / a.other
end

function formulas.remainder(a)
  return is_float(a.x) and a.x - floor_divide(a.x, a.other) * a.other or op.Mod(a.x, a.other)
end

function formulas.gelu(a)
  local x = a.x
  if a.approximate == "tanh" then
    return x * (op.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5
  end
  return x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5
end

local largest = {
  float16 = 65504,
  bfloat16 = 3.3895313892515355e38,
  float32 = 3.4028234663852886e38,
  float64 = 1.7976931348623157e308,
}

function formulas.nan_to_num(a)
  local x, top = a.x, largest[a.x.dtype]
  if not top then
    return x
  end
  x =
    op.Where(op.Equal(x, math.huge), a.posinf or top, op.Where(op.Equal(x, -math.huge), a.neginf or -top, x))
  return op.Where(op.IsNaN(a.x), a.nan, x)
end

local operands = { x = true, other = true, exponent = true }

for name, formula in pairs(formulas) do
  rules[name] = function(a, y)
    local dtype, given = y.dtype == "bool" and "int32" or y.dtype, {} -- ONNX does no arithmetic on booleans
    for key, value in pairs(a) do
      local is_operand = (operands[key] or values.is(value)) and key ~= "condition" and key ~= "mask"
      if is_operand then
        value = cast(value, dtype)
      end
      given[key] = value
    end
    return formula(given)
  end
end

local categories = { bool = 1, uint8 = 2, int8 = 2, int16 = 2, int32 = 2, int64 = 2 }

-- A dtype in which comparing the two gives what it does in the dtype that they promote to.
local function compared_in(x, other)
  if not values.is(x) then
    x, other = other, x
  end
  local is_number = not values.is(other)
  local other_dtype = not is_number and other.dtype
    or type(other) == "number" and other % 1 ~= 0 and "float32"
    or "int64"
  if categories[x.dtype] and categories[other_dtype] then
    return "int64"
  elseif categories[x.dtype] or categories[other_dtype] then
    return categories[x.dtype] and other_dtype or x.dtype
  elseif is_number or x.dtype == other_dtype or #other.shape == 0 and #x.shape > 0 then
    return x.dtype
  end
  return #x.shape == 0 and #other.shape > 0 and other_dtype or "float64"
end

for name, op_type in pairs({
  eq = "Equal",
  lt = "Less",
  le = "LessOrEqual",
  gt = "Greater",
  ge = "GreaterOrEqual",
}) do
  rules[name] = function(a)
    local dtype = compared_in(a.x, a.other)
    return op[op_type](cast(a.x, dtype), cast(a.other, dtype))
  end
end

function rules.ne(a)
  return op.Not(rules.eq(a))
end

function rules.logical_not(a)
  return op.Not(cast(a.x, "bool"))
end

function rules.bitwise_not(a)
  return a.x.dtype == "bool" and op.Not(a.x) or op.BitwiseNot(a.x)
end

local function testable(x)
  return x.dtype == "float64" and x or cast(x, "float32")
end

function rules.isnan(a)
  return op.IsNaN(testable(a.x))
end

function rules.isinf(a)
  return op.IsInf(testable(a.x))
end

function rules.isfinite(a)
  return op.Not(op.Or(rules.isnan(a), rules.isinf(a)))
end

return rules
