---The values of a graph that is being built. A value points at the node that makes it, so whatever the outputs do
---not lead to is never written.
---
---    local y = op.Softmax(x * 2, { axis = -1 })
---
---Among a node's inputs, a number is a constant of the dtype of the other values, a list is int64, and `false`
---is an input left out. A last table with names holds the attributes, and `outputs` for how many results.
local values = {}

---@class tycho.onnx.Symbol
---@field dtype string
---@field shape? integer[] Known for the tensors of the trace, not for steps in between.
---@field node? { type: string, inputs: table, attributes: table, outputs: tycho.onnx.Symbol[], order: integer, fault?: string, name?: string }
---@field numbers? any[] The elements of a small constant.
---@field tensor? tycho.Tensor A constant of the model.
---@field name? string
---@operator add: tycho.onnx.Symbol
---@operator sub: tycho.onnx.Symbol
---@operator mul: tycho.onnx.Symbol
---@operator div: tycho.onnx.Symbol
---@operator unm: tycho.onnx.Symbol
local Symbol = {}

---@param fields table
---@return tycho.onnx.Symbol
function values.new(fields)
  return setmetatable(fields, Symbol)
end

---@param value any
---@return boolean
function values.is(value)
  return getmetatable(value) == Symbol
end

---@param value any A number, a boolean or a list of them.
---@param dtype string
---@return tycho.onnx.Symbol
function values.constant(value, dtype)
  local is_list = type(value) == "table"
  return values.new({
    numbers = is_list and value or { value },
    shape = { is_list and #value or nil },
    dtype = dtype,
  })
end

local result_types = { ArgMax = "int64", ArgMin = "int64", Shape = "int64" }
for name in ("And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor"):gmatch("%S+") do
  result_types[name] = "bool"
end

local made = 0

local function make_node(op_type, ...)
  local inputs, attributes, dtype = { ... }, {}, nil
  local last = inputs[#inputs]
  if type(last) == "table" and not values.is(last) and type(next(last)) == "string" then
    attributes = table.remove(inputs)
  end
  for i = op_type == "Where" and 2 or 1, #inputs do
    dtype = dtype or values.is(inputs[i]) and inputs[i].dtype or nil
  end
  for i, input in ipairs(inputs) do
    if input and not values.is(input) then
      inputs[i] = values.constant(input, type(input) == "table" and "int64" or dtype)
    end
  end
  while inputs[#inputs] == false do -- ONNX Runtime crashes on some that are named as left out
    inputs[#inputs] = nil
  end
  made = made + 1
  local node = { type = op_type, inputs = inputs, attributes = attributes, outputs = {}, order = made }
  for i = 1, attributes.outputs or 1 do
    node.outputs[i] =
      values.new({ node = node, dtype = attributes.to or attributes.dtype or result_types[op_type] or dtype })
  end
  attributes.outputs = nil
  return unpack(node.outputs)
end

---A function for each ONNX operator.
---@type table<string, fun(...: any): tycho.onnx.Symbol, ...>
values.op = setmetatable({}, {
  __index = function(_, op_type)
    return function(...)
      return make_node(op_type, ...)
    end
  end,
})

local op = values.op
Symbol.__add, Symbol.__sub, Symbol.__mul, Symbol.__div, Symbol.__pow = op.Add, op.Sub, op.Mul, op.Div, op.Pow

function Symbol.__unm(x)
  return op.Neg(x)
end

---A value, or a number or boolean, in `dtype`.
---@param x any
---@param dtype string
---@return tycho.onnx.Symbol
function values.cast(x, dtype)
  if not values.is(x) then
    return values.constant(x, dtype)
  elseif x.dtype == dtype then
    return x
  end
  local cast = op.Cast(x, { to = dtype })
  cast.shape = x.shape
  return cast
end

---Two transpositions in a row become one, or none.
---@param x tycho.onnx.Symbol
---@param order integer[]
---@return tycho.onnx.Symbol
function values.transpose(x, order)
  local inner = x.node and x.node.type == "Transpose" and x.node
  local perm, moves = {}, false
  for i, axis in ipairs(order) do
    perm[i] = inner and inner.attributes.perm[axis + 1] or axis
    moves = moves or perm[i] ~= i - 1
  end
  x = inner and inner.inputs[1] or x
  return moves and op.Transpose(x, { perm = perm }) or x
end

---@param first integer
---@param last integer
---@return integer[]
function values.range(first, last)
  local list = {}
  for number = first, last do
    list[#list + 1] = number
  end
  return list
end

---0, 1, ... count - 1, worked out in the graph.
---@param count integer
---@return tycho.onnx.Symbol
function values.count_to(count)
  return op.Range(values.constant(0, "int64"), count, 1)
end

---x, of `rank` dimensions, with two of them exchanged.
---@param x tycho.onnx.Symbol
---@param rank integer
---@param a integer
---@param b integer
---@return tycho.onnx.Symbol
function values.swap(x, rank, a, b)
  local order = values.range(0, rank - 1)
  order[a % rank + 1], order[b % rank + 1] = b % rank, a % rank
  return values.transpose(x, order)
end

---@param x tycho.onnx.Symbol
---@param shape integer[]
---@return tycho.onnx.Symbol
function values.reshape(x, shape)
  return op.Reshape(x, shape, { allowzero = 1 })
end

---The nodes that the outputs lead to, in the order of their making.
---@param outputs tycho.onnx.Symbol[]
---@return table[]
function values.nodes_behind(outputs)
  local nodes, seen = {}, {}
  local function add(list)
    for _, value in ipairs(list) do
      if value and value.node and not seen[value.node] then
        nodes[#nodes + 1], seen[value.node] = value.node, true
      end
    end
  end
  add(outputs)
  for _, node in ipairs(nodes) do -- which grows as it is walked
    add(node.inputs)
  end
  table.sort(nodes, function(a, b)
    return a.order < b.order
  end)
  return nodes
end

---Says, from within a rule, that ONNX has no form for this call.
---@param unless any
---@param case string Such as "with antialias".
function values.require(unless, case)
  if not unless then
    error({ case = case })
  end
end

return values
