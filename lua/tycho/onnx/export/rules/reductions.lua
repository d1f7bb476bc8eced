---Reductions, sorting and running sums. Positions that a graph returns count from 1, as the model's do.
local product = require("tycho.onnx.operators.define").product
local values = require("tycho.onnx.export.values")

local op, cast = values.op, values.cast

local rules = {}

local function axes_of(a)
  return type(a.dim) == "number" and { a.dim } or a.dim and #a.dim > 0 and a.dim or false
end

local function reduce(op_type, x, a, keep)
  return op[op_type](x, #a.x.shape > 0 and axes_of(a), { keepdims = (keep or a.keepdim) and 1 or 0 })
end

local function countable(x)
  return x.dtype:find("float") and x or cast(x, "int64")
end

for name, op_type in pairs({
  sum = "ReduceSum",
  mean = "ReduceMean",
  prod = "ReduceProd",
  amax = "ReduceMax",
  amin = "ReduceMin",
  logsumexp = "ReduceLogSumExp",
}) do
  rules[name] = function(a, y)
    return reduce(op_type, countable(cast(a.x, y.dtype)), a)
  end
end

function rules.count_nonzero(a)
  return reduce("ReduceSum", countable(cast(a.x, "bool")), a)
end

rules.any = rules.count_nonzero

function rules.all(a)
  return op.Equal(reduce("ReduceSum", countable(op.Not(cast(a.x, "bool"))), a), 0)
end

for name, op_type in pairs({ max = "Max", min = "Min" }) do
  local function position(a, y)
    local x = countable(a.dim and #a.x.shape > 0 and a.x or op.Reshape(a.x, { -1 }))
    return values.reshape(op["Arg" .. op_type](x, { axis = a.dim or 0 }) + 1, y.shape)
  end
  rules["arg" .. name] = position
  rules[name] = function(a, y)
    if a.other then
      return op[op_type](cast(a.x, y.dtype), cast(a.other, y.dtype))
    end
    return reduce("Reduce" .. op_type, countable(a.x), a), a.dim and position(a, y)
  end
end

function rules.var_mean(a)
  local x, sizes = a.x, {}
  for i, dim in ipairs(axes_of(a) or values.range(0, #x.shape - 1)) do
    sizes[i] = x.shape[dim + 1]
  end
  local centred = x - reduce("ReduceMean", x, a, true)
  local freedom = product(sizes) - (a.correction or a.unbiased and 1 or 0)
  return reduce("ReduceSumSquare", centred, a) / freedom, reduce("ReduceMean", x, a)
end

function rules.std_mean(a)
  local variance, mean = rules.var_mean(a)
  return op.Sqrt(variance), mean
end

rules.var, rules.std = rules.var_mean, rules.std_mean

local function norm(a, keep)
  local x, p = a.x, a.p
  local direct = ({ "ReduceL1", "ReduceL2", [math.huge] = "ReduceMax", [-math.huge] = "ReduceMin" })[p]
  if p == 0 then
    return reduce("ReduceSum", countable(cast(x, "bool")), a, keep)
  end
  return direct and reduce(direct, op.Abs(x), a, keep)
    or reduce("ReduceSum", op.Abs(x) ^ p, a, keep) ^ (1 / p)
end

function rules.norm(a)
  return norm(a)
end

function rules.normalize(a)
  return a.x / op.Max(cast(norm(a, true), a.x.dtype), a.eps)
end

function rules.cumsum(a, y)
  return #y.shape == 0 and a.x or op.CumSum(countable(cast(a.x, y.dtype)), values.constant(a.dim, "int64"))
end

function rules.topk(a, y)
  values.require(#y.shape > 0 and y.shape[a.dim + 1] > 0, "of a single number or none")
  local largest = (a.largest or a.descending) and 1 or 0
  local sorted, at = op.TopK(
    countable(a.x),
    { y.shape[a.dim + 1] },
    { axis = a.dim, largest = largest, outputs = 2 }
  )
  at.dtype = "int64"
  return sorted, at + 1
end

rules.sort = rules.topk

function rules.argsort(a, y)
  return select(2, rules.topk(a, y))
end

for name, op_type in pairs({ softmax = "Softmax", log_softmax = "LogSoftmax" }) do
  rules[name] = function(a, y)
    values.require(#y.shape > 0, "of a single number")
    return op[op_type](cast(a.x, y.dtype), { axis = a.dim })
  end
end

return rules
