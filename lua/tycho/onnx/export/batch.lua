---Finds how a graph depends on the batch size. Sizes are plain numbers in a trace, so the model is traced at
---several batch sizes: each constant that differs must be a straight line in the batch size, which the first two
---traces draw and the others check.
local check = require("tycho.check")
local values = require("tycho.onnx.export.values")

local op = values.op

local batch = {}

---@class tycho.onnx.Trace
---@field size integer The batch size.
---@field inputs tycho.onnx.Symbol[]
---@field outputs tycho.onnx.Symbol[]
---@field nodes table[]

---The nodes that the outputs lead to, in the order of their making.
---@param outputs tycho.onnx.Symbol[]
---@return table[]
function batch.nodes_behind(outputs)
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

local function refuse(format, ...)
  check.fail(
    "ty.onnx.export: the batch size cannot be left open: %s; "
      .. "{ batch_dim = false } exports for the example's sizes alone",
    format:format(...)
  )
end

local function same(a, b)
  if type(a) ~= "table" or type(b) ~= "table" then
    return a == b or a ~= a and b ~= b
  end
  for key, value in pairs(a) do
    if not same(value, b[key]) then
      return false
    end
  end
  return #a == #b
end

-- Numbers each value by where it is made, so that the wiring of two traces can be compared.
local function places_in(trace)
  local places = {}
  for i, input in ipairs(trace.inputs) do
    places[input] = "input " .. i
  end
  for k, node in ipairs(trace.nodes) do
    for i, output in ipairs(node.outputs) do
      places[output] = k .. "." .. i
    end
  end
  return places
end

local function numbers_of(constant)
  if constant.numbers or constant.tensor:numel() > 1024 then
    return constant.numbers
  end
  return constant.tensor:detach():reshape(constant.tensor:numel()):totable()
end

local function are_equal(constants)
  local first = constants[1]
  for _, other in ipairs(constants) do
    local equal = first.numbers and same(first.numbers, other.numbers)
      or first.tensor
        and other.tensor
        and (rawequal(first.tensor, other.tensor) or first.tensor:equal(other.tensor))
    if not equal then
      return false
    end
  end
  return true
end

-- The slope and the offset of each element, or nil if they do not lie on lines.
local function fit(lists, traces, tolerance)
  local slopes, offsets = {}, {}
  for i, first in ipairs(lists[1]) do
    local slope, offset = 0, first
    if not same(first, lists[2][i]) then
      if type(first) ~= "number" or type(lists[2][i]) ~= "number" then
        return nil
      end
      slope = (lists[2][i] - first) / (traces[2].size - traces[1].size)
      offset = first - slope * traces[1].size
    end
    for k, list in ipairs(lists) do
      local fits = slope == 0 and same(first, list[i])
        or type(list[i]) == "number"
          and math.abs(slope * traces[k].size + offset - list[i]) <= tolerance * math.abs(list[i])
      if not fits then
        return nil
      end
    end
    slopes[i], offsets[i] = slope, offset
  end
  return slopes, offsets
end

-- Where just one size of a new shape varies, Reshape can work it out, and the shape stays a constant.
local function with_inferred_size(node, slopes, offsets)
  local sizes, varying = {}, 0
  for i, slope in ipairs(slopes) do
    sizes[i] = slope == 0 and offsets[i] or -1
    varying = varying + (sizes[i] == -1 and 1 or 0)
  end
  return node.type == "Reshape"
    and node.attributes.allowzero == 0
    and varying == 1
    and values.constant(sizes, "int64")
end

local function in_terms_of(size, constants, traces, node)
  local first, lists = constants[1], {}
  for k, constant in ipairs(constants) do
    lists[k] = same(first.shape, constant.shape) and numbers_of(constant)
      or refuse(
        "a constant of its %s grows with the batch; make it with operators, such as ty.arange",
        node.type
      )
  end
  local slopes, offsets = fit(lists, traces, first.dtype:find("float") and 1e-6 or 0)
  if not slopes then
    refuse("a number in its %s is not a multiple of the batch size plus a constant", node.type)
  end
  local function constant(numbers)
    return values.new({ numbers = numbers, shape = first.shape, dtype = first.dtype })
  end
  return with_inferred_size(node, slopes, offsets)
    or values.cast(size, first.dtype) * constant(slopes) + constant(offsets)
end

local function require_alike(traces, alike)
  for _, other in ipairs(traces) do
    if not alike(other) then
      refuse("the model takes other steps for a batch of %d than for one of %d", other.size, traces[1].size)
    end
  end
end

---Rewrites the first trace's constants in terms of the batch size.
---@param traces tycho.onnx.Trace[]
---@param size tycho.onnx.Symbol The batch size, as a value of the first trace.
function batch.generalise(traces, size)
  local places, nodes = {}, traces[1].nodes
  require_alike(traces, function(trace)
    places[trace] = places_in(trace)
    return #trace.nodes == #nodes
  end)
  for k, node in ipairs(nodes) do
    require_alike(traces, function(trace)
      local other = trace.nodes[k]
      return other.type == node.type
        and #other.inputs == #node.inputs
        and same(node.attributes, other.attributes)
    end)
    for i, input in ipairs(node.inputs) do
      local constants = {}
      require_alike(traces, function(trace)
        local other = trace.nodes[k].inputs[i]
        constants[#constants + 1] = other
        return not other == not input and places[trace][other] == places[traces[1]][input]
      end)
      if input and not places[traces[1]][input] and not are_equal(constants) then
        node.inputs[i] = in_terms_of(size, constants, traces, node)
      end
    end
  end
end

---Fails unless the outputs for a batch of 1 have the dimensions of those for other batches.
---@param single tycho.onnx.Trace
---@param other tycho.onnx.Trace
function batch.check_single(single, other)
  for i = 1, math.max(#single.outputs, #other.outputs) do
    if
      not (single.outputs[i] and other.outputs[i] and #single.outputs[i].shape == #other.outputs[i].shape)
    then
      refuse("output %d has other dimensions for a batch of 1, as after squeeze() with no dimension", i)
    end
  end
end

---The size of dimension `dim` of an input, as a value.
---@param input tycho.onnx.Symbol
---@param dim integer
---@return tycho.onnx.Symbol
function batch.size_of(input, dim)
  return op.Gather(op.Shape(input), dim - 1)
end

---The shape of an input or output for the file: each size is a number, "batch", or false if it varies otherwise.
---@param traces tycho.onnx.Trace[]
---@param side "inputs"|"outputs"
---@param position integer
---@return (integer|string|false)[]
function batch.stated_shape(traces, side, position)
  local shape = {}
  for d, size in ipairs(traces[1][side][position].shape) do
    local is_fixed, is_batch = true, true
    for _, trace in ipairs(traces) do
      local other = trace[side][position].shape[d]
      is_fixed, is_batch = is_fixed and other == size, is_batch and other == trace.size
    end
    shape[d] = is_fixed and size or is_batch and "batch"
  end
  return shape
end

return batch
