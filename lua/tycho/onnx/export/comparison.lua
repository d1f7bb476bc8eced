---Compares traces of one model at different sizes with a first one, and keeps the numbers in which they differ.
local native = require("tycho.native")

---@class tycho.onnx.Trace
---@field sizes table<string, integer>
---@field inputs tycho.onnx.Symbol[]
---@field outputs tycho.onnx.Symbol[]
---@field nodes table[]
---@field paths table<integer, string> The fields that hold the outputs.

---@class tycho.onnx.Comparison
---@field base tycho.onnx.Trace
---@field sizes table<string, integer>[] Of each trace that was like the base, which is the first.
---@field constants table<table, table<integer, table<integer, any[]|false>>> By node, input and trace: other elements.
---@field shapes table<tycho.onnx.Symbol, table<integer, integer[]|false>> By value and trace: another shape.
local Comparison = {}
Comparison.__index = Comparison

local LARGEST_VARYING = 1024

---@param base tycho.onnx.Trace
---@return tycho.onnx.Comparison
function Comparison.new(base)
  return setmetatable({ base = base, sizes = { base.sizes }, constants = {}, shapes = {} }, Comparison)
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
  for key in pairs(b) do
    if a[key] == nil then
      return false
    end
  end
  return true
end

---The elements of a small constant.
---@param constant tycho.onnx.Symbol
---@return any[]?
function Comparison.numbers_of(constant)
  local x = constant.tensor
  return constant.numbers
    or x and x:numel() <= LARGEST_VARYING and x:detach():reshape(x:numel()):totable()
    or nil
end

local function are_equal(a, b)
  if not (a.tensor and b.tensor) then
    return same(a.numbers, b.numbers)
  end
  return native.tensor_identity(a.tensor) == native.tensor_identity(b.tensor) or a.tensor:equal(b.tensor)
end

---The nodes whose results only leave the graph.
local function final_nodes(trace)
  local final = {}
  for _, output in ipairs(trace.outputs) do
    final[output.node.inputs[1].node or output.node] = true
  end
  for _, node in ipairs(trace.nodes) do
    for _, input in ipairs(node.type ~= "Identity" and node.inputs or {}) do
      final[input and input.node or false] = nil
    end
  end
  return final
end

local function has_a_one(sizes)
  for _, size in pairs(sizes) do
    if size == 1 then
      return true
    end
  end
end

local function put(tables, key, inner_key, value)
  tables[key] = tables[key] or {}
  tables[key][inner_key] = value
end

---Takes in a trace, or says how it differs from the base in more than numbers.
---@param trace tycho.onnx.Trace
---@param is_exact boolean Whether an output may not even lose a dimension of size 1, as after `squeeze()`.
---@return string? difference
function Comparison:add(trace, is_exact)
  local base, index, counterparts = self.base, #self.sizes + 1, {}
  local OTHER_STEPS = "the model takes other steps"
  if #trace.nodes ~= #base.nodes or #trace.outputs ~= #base.outputs then
    return OTHER_STEPS
  end
  local may_squeeze = not is_exact and has_a_one(trace.sizes) and final_nodes(base) or {}
  local function pair(own, others)
    for i, value in ipairs(own) do
      counterparts[value] = others[i]
      if value.shape and not same(value.shape, others[i].shape) then
        put(self.shapes, value, index, #value.shape == #(others[i].shape or {}) and others[i].shape)
      end
    end
  end
  pair(base.inputs, trace.inputs)
  for k, node in ipairs(base.nodes) do
    local other = trace.nodes[k]
    local is_alike = other.type == node.type
      and #other.inputs == #node.inputs
      and #other.outputs == #node.outputs
    if not (is_alike and same(node.attributes, other.attributes)) then
      return OTHER_STEPS
    end
    for i, input in ipairs(node.inputs) do
      local twin = other.inputs[i]
      if not (input and twin) or counterparts[input] or not (twin.numbers or twin.tensor) then
        if (counterparts[input] or input) ~= twin then
          return OTHER_STEPS
        end
      elseif input.dtype ~= twin.dtype then
        return OTHER_STEPS
      elseif not (same(input.shape, twin.shape) and are_equal(input, twin)) then
        local numbers = same(input.shape, twin.shape) and Comparison.numbers_of(twin) or false
        if not numbers and node.type == "Reshape" and not may_squeeze[node] then
          return "a tensor has other dimensions, as after squeeze() with no dimension,"
        elseif not numbers and node.type ~= "Reshape" then
          return ("a constant of its %s, which operators such as ty.arange should make, is another"):format(
            node.type
          )
        end
        self.constants[node] = self.constants[node] or {}
        put(self.constants[node], i, index, numbers)
      end
    end
    pair(node.outputs, other.outputs)
  end
  for i, output in ipairs(base.outputs) do
    if counterparts[output] ~= trace.outputs[i] then
      return OTHER_STEPS
    end
  end
  self.sizes[index] = trace.sizes
end

---One number through all the traces. It is false where a trace does not tell.
---@param own any[] The base's list of numbers.
---@param others? table<integer, any[]|false> The lists of the traces that differ.
---@param position integer
---@return any[] series
---@return boolean varies
function Comparison:series(own, others, position)
  local series, varies = {}, false
  for index = 1, #self.sizes do
    local list = others and others[index]
    series[index] = list ~= false and (list or own)[position]
    varies = varies or list and not same(list[position], own[position]) or false
  end
  return series, varies
end

return Comparison
