---Quantized models. Matrices are multiplied as integers; convolutions take exact sums in float64.
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local native = require("tycho.native")
local ty = require("tycho")
local windows = require("tycho.onnx.operators.windows")

---round(x / scale) + zero, within the dtype's range.
local function saturate(x, scale, zero, dtype)
  local range = define.integer_bounds[dtype] or check.fail("cannot quantize to %s", dtype)
  if x:element_size() == 2 then -- the quotient is in that precision too
    x, scale = x / scale, 1
  end
  return native.operators.round_to_integers(x, scale, zero or 0, range[1], tonumber(range[2]), dtype)
end

-- A scale or zero point for the whole of x, for each position along an axis, or for each block along it.
local function spread(setting, x, node)
  if not setting or setting:numel() == 1 then
    return setting and setting:reshape({})
  end
  local dim = define.dim(node.axis, x:dim())
  if node.block_size > 0 then
    return setting:repeat_interleave(node.block_size, dim):narrow(dim, 1, x:size(dim))
  end
  return define.along(setting, dim, x:dim())
end

local function fixed(operator)
  operator.statistics = setmetatable({}, {
    __index = function(_, position)
      return position > 1
    end,
  })
end

local layout = "axis:int=1 block_size:int=0"

fixed(
  define(
    "QuantizeLinear",
    "x y_scale y_zero_point?",
    layout .. " output_dtype:dtype saturate:flag precision:dtype",
    function(node, x, scale, zero)
      local precision = node.precision or scale.dtype
      return saturate(
        x:to(precision),
        spread(scale, x, node):to(precision),
        spread(zero, x, node),
        zero and zero.dtype or node.output_dtype or "uint8"
      )
    end
  )
)

fixed(
  define(
    "DequantizeLinear",
    "x x_scale x_zero_point?",
    layout .. " output_dtype:dtype",
    function(node, x, scale, zero)
      local dtype = node.output_dtype == "float32" and node.float or node.output_dtype or scale.dtype
      return (x:int() - (spread(zero, x, node) or 0)):to(dtype) * spread(scale, x, node):to(dtype)
    end
  )
)

define("DynamicQuantizeLinear", "x", "", function(_, x)
  local low, high = x:amin():clamp_max(0), x:amax():clamp_min(0)
  local scale = (high - low):masked_fill(high:eq(low), 255) / 255
  local zero = saturate(-low, scale, nil, "uint8")
  return saturate(x, scale, zero, "uint8"), scale, zero
end)

-- A vector of settings runs along `dim`.
local function by(setting, dim, rank)
  return setting:dim() == 1 and define.along(setting, dim, rank) or setting
end

local function centred(x, zero, dim)
  return zero and x:double() - by(zero, dim, x:dim()) or x:double()
end

local IS_BYTE = { int8 = true, uint8 = true }

local function multiply(a, b, a_zero, b_zero)
  local by_rows = not a_zero or a_zero:numel() == 1 or a:dim() == 2
  if not (IS_BYTE[a.dtype] and IS_BYTE[b.dtype] and a:dim() > 0 and b:dim() == 2 and by_rows) then
    return centred(a, a_zero, a:dim() - 1):matmul(centred(b, b_zero, b:dim())):long():int()
  end
  local shape = a.shape
  local rows = a:reshape(define.product(shape, 1, #shape - 1), shape[#shape])
  shape[#shape] = b:size(2)
  return native.operators
    .integer_matmul(rows, b:t(), a_zero or a:new_zeros({}), b_zero or b:new_zeros({}))
    :view(shape)
end

local function convolve(node, x, w, x_zero, w_zero, bias)
  return windows.convolve(node, centred(x, x_zero, 2), centred(w, w_zero, 1), bias and bias:double())
end

define("MatMulInteger", "A B a_zero_point? b_zero_point?", "", function(_, ...)
  return multiply(...)
end).by_columns =
  2

define("ConvInteger", "x w x_zero_point? w_zero_point?", windows.convolution_attributes, function(...)
  return ty.int(convolve(...))
end)

local function quantized_inputs(a, b)
  return ("A A_scale A_zero_point B B_scale B_zero_point y_scale y_zero_point"):gsub("[AB]", { A = a, B = b })
end

fixed(
  define(
    "QLinearMatMul",
    (quantized_inputs("a", "b")),
    "",
    function(_, a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)
      local sums = multiply(a, b, a_zero, b_zero):double()
      return saturate(sums * (by(a_scale, 1, 2) * b_scale / scale), 1, zero, zero.dtype)
    end
  )
)
define.all.QLinearMatMul.by_columns = 4

fixed(
  define(
    "QLinearConv",
    quantized_inputs("x", "w") .. " B?",
    windows.convolution_attributes,
    function(node, x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias)
      local sums = convolve(node, x, w, x_zero, w_zero, bias)
      return saturate(sums * (x_scale * by(w_scale, 2, sums:dim()) / scale), 1, zero, zero.dtype)
    end
  )
)
