---Reductions, running sums and the softmax family.
local define = require("tycho.onnx.operators.define")
local ty = require("tycho")

local function sum(x, dims, keep)
  return x:sum(dims, keep)
end

local function as_float(x)
  return x:is_floating_point() and x or x:double()
end

-- Over no elements, ONNX gives the far end of the dtype's range.
local function extreme(reduce, side)
  return function(x, dims, keep)
    if x:numel() > 0 then
      return reduce(x, dims, keep)
    end
    local bound = (define.integer_bounds[x.dtype] or { -math.huge, math.huge })[side]
    return x:new_full(x:sum(dims, keep).shape, bound)
  end
end

for name, reduce in pairs({
  ReduceL1 = function(x, ...)
    return sum(x:abs(), ...)
  end,
  ReduceL2 = function(x, ...)
    return as_float(x):norm(2, ...)
  end,
  ReduceLogSum = function(x, ...)
    return sum(x, ...):log()
  end,
  ReduceLogSumExp = function(x, ...)
    return as_float(x):logsumexp(...)
  end,
  ReduceMax = extreme(ty.amax, 1),
  ReduceMean = function(x, ...)
    return as_float(x):mean(...)
  end,
  ReduceMin = extreme(ty.amin, 2),
  ReduceProd = ty.prod,
  ReduceSum = sum,
  ReduceSumSquare = function(x, ...)
    return sum(x:square(), ...)
  end,
}) do
  define(name, "data #axes?", "axes:ints keepdims:flag=1 noop_with_empty_axes:flag", function(node, x, axes)
    axes = axes or node.axes or {}
    if #axes == 0 and node.noop_with_empty_axes then
      return reduce(x:unsqueeze(1), 1, false):type_as(x)
    end
    return reduce(x, #axes > 0 and define.dims(axes, x:dim()) or nil, node.keepdims):type_as(x)
  end)
end

for name, find in pairs({ ArgMax = ty.argmax, ArgMin = ty.argmin }) do
  define(name, "data", "axis:int=0 keepdims:flag=1 select_last_index:flag", function(node, x)
    local dim = define.dim(node.axis, x:dim())
    if node.select_last_index then
      return x:size(dim) - find(x:flip(dim), dim, node.keepdims)
    end
    return find(x, dim, node.keepdims) - 1
  end)
end

for name, start in pairs({ CumSum = 0, CumProd = 1 }) do
  define(name, "x $axis", "exclusive:flag reverse:flag", function(node, x, axis)
    local dim = define.dim(axis, x:dim())
    local totals = ty[name:lower()](node.reverse and x:flip(dim) or x, dim, { dtype = x.dtype })
    if node.exclusive and x:size(dim) > 0 then
      totals =
        ty.cat({ ty.full_like(totals:narrow(dim, 1, 1), start), totals:narrow(dim, 1, x:size(dim) - 1) }, dim)
    end
    return node.reverse and totals:flip(dim) or totals
  end)
end

-- Each pass doubles the number of elements that a position has taken in.
define("LogCumSumExp", "X", "axis:int=0", function(node, x)
  local dim, span = define.dim(node.axis, x:dim()), 1
  local totals, size = x.dtype == "float64" and x or x:float(), x:size(dim)
  while span < size do
    local done, rest = unpack(totals:split({ span, size - span }, dim))
    totals, span = ty.cat({ done, rest:logaddexp(totals:narrow(dim, 1, size - span)) }, dim), 2 * span
  end
  return totals:type_as(x)
end)

local function hardmax(x, dim)
  return ty.zeros_like(x):scatter(dim, x:argmax(dim, true), 1)
end

for name, fn in pairs({ Hardmax = hardmax, LogSoftmax = ty.log_softmax, Softmax = ty.softmax }) do
  define(name, "input", "axis:int", function(node, x)
    local dim = define.dim(node.axis or (node.opset < 13 and 1 or -1), x:dim())
    if node.opset < 13 and dim < x:dim() then -- which took all the later dimensions as one
      return fn(x:flatten(dim), dim):reshape(x.shape)
    end
    return fn(x, dim)
  end)
end
