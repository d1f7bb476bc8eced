---Quantized models run, on exact sums in float64: they give the standard's numbers and gain no speed.
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local ty = require("tycho")
local windows = require("tycho.onnx.operators.windows")

local function saturate(x, zero, dtype)
  local range = define.integer_bounds[dtype] or check.fail("cannot quantize to %s", dtype)
  return (x:round() + (zero or 0)):clamp(range[1], tonumber(range[2])):to(dtype)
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
        x:to(precision) / spread(scale, x, node):to(precision),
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
  local zero = saturate(-low / scale, nil, "uint8")
  return saturate(x / scale, zero, "uint8"), scale, zero
end)

-- A vector of settings runs along `dim`.
local function by(setting, dim, rank)
  return setting:dim() == 1 and define.along(setting, dim, rank) or setting
end

local function centred(x, zero, dim)
  return zero and x:double() - by(zero, dim, x:dim()) or x:double()
end

local function multiply(a, b, a_zero, b_zero)
  return centred(a, a_zero, a:dim() - 1):matmul(centred(b, b_zero, b:dim()))
end

local function convolve(node, x, w, x_zero, w_zero, bias)
  return windows.convolve(node, centred(x, x_zero, 2), centred(w, w_zero, 1), bias and bias:double())
end

define("MatMulInteger", "A B a_zero_point? b_zero_point?", "", function(_, ...)
  return ty.int(multiply(...))
end)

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
      local sums = multiply(a, b, a_zero, b_zero)
      return saturate(sums * (by(a_scale, 1, 2) * b_scale / scale), zero, zero.dtype)
    end
  )
)

fixed(
  define(
    "QLinearConv",
    quantized_inputs("x", "w") .. " B?",
    windows.convolution_attributes,
    function(node, x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias)
      local sums = convolve(node, x, w, x_zero, w_zero, bias)
      return saturate(sums * (x_scale * by(w_scale, 2, sums:dim()) / scale), zero, zero.dtype)
    end
  )
)
