---Operators that make tensors: constants, ranges, windows and random numbers.
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local host = require("tycho.onnx.host")
local ty = require("tycho")

local function options(node, dtype)
  return { dtype = dtype == "float32" and node.float or dtype, device = node.device }
end

-- The plan turns these nodes into constants, so there is nothing to run.
define("Constant", "", "value:tensor value_float:float value_floats:floats value_int:int value_ints:ints")

define("ConstantOfShape", "#input", "value:tensor", function(node, shape)
  local value = node.value and host.place(node.value, node.device, node.float)
    or ty.zeros({}, options(node, "float32"))
  return value:reshape({}):expand(shape)
end)

define("Range", "start $limit $delta", "stash_type:int", function(node, start, limit, delta)
  local first = define.counted("start", host.numbers(start), 1)[1]
  check.that(delta ~= 0, "delta", "other than 0", delta)
  local count = math.max(math.ceil((limit - first) / delta), 0)
  local wide = start:is_floating_point() and "float64" or "int64"
  return (ty.arange(0, count, options(node, wide)) * delta + first):type_as(start)
end)

define("EyeLike", "input", "dtype:dtype k:int=0", function(node, x)
  local rows, columns = unpack(define.counted("the input's shape", x.shape, 2))
  return ty.ones({ rows, columns }, options(node, node.dtype or x.dtype)):triu(node.k):tril(node.k)
end)

for name, terms in pairs({
  BlackmanWindow = { 0.42, 0.5, 0.08 },
  HammingWindow = { 25 / 46, 21 / 46, 0 },
  HannWindow = { 0.5, 0.5, 0 },
}) do
  define(
    name,
    "$size",
    "output_datatype:dtype=float32 periodic:flag=1 alpha:float beta:float",
    function(node, size)
      local is_adjustable = name == "HammingWindow" and node.opset >= 29
      local level, swing = unpack(is_adjustable and { node.alpha or 0.54, node.beta or 0.46 } or terms)
      local angle = ty.arange(0, size, options(node, "float64"))
        * (2 * math.pi / (size - (node.periodic and 0 or 1)))
      local window = level - swing * angle:cos() + terms[3] * (2 * angle):cos()
      return window:to(options(node, node.output_datatype).dtype)
    end
  )
end

-- ONNX leaves the stream of a `seed` to the implementation; these all draw from Tycho's generator.
local function define_random(name, attributes, fill)
  define(name, "", "shape:ints! dtype:dtype=float32 seed:float " .. attributes, function(node)
    return fill(node, ty.empty(node.shape, options(node, node.dtype)))
  end).impure =
    true
  define(name .. "Like", "input", "dtype:dtype seed:float " .. attributes, function(node, like)
    return fill(node, ty.empty(like.shape, options(node, node.dtype or like.dtype)))
  end).impure =
    true
end

define_random("RandomNormal", "mean:float=0 scale:float=1", function(node, x)
  return x:normal_(node.mean, node.scale)
end)

define_random("RandomUniform", "low:float=0 high:float=1", function(node, x)
  return x:uniform_(node.low, node.high)
end)

define("Bernoulli", "input", "dtype:dtype seed:float", function(node, p)
  return p:bernoulli():to(options(node, node.dtype or p.dtype).dtype)
end).impure =
  true

define("Multinomial", "input", "dtype:dtype=int32 sample_size:int=1 seed:float", function(node, logits)
  return (logits:softmax(-1):multinomial(node.sample_size, true) - 1):to(node.dtype)
end).impure =
  true
