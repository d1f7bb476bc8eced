---How an ONNX operator is declared.
---
---    define("Gather", "data indices", "axis:int=0", function(node, data, indices) ... end)
---
---An input is a tensor. Before its name, `#` gives it as a list of numbers, `$` as one number, `@` says that it
---is a sequence and `*` anything at all. After it, `?` makes it optional and `...` repeats it.
---
---An attribute is "name:kind", optional; "name:kind=default"; or "name:kind!", required. The kinds are int,
---float, text, ints, floats, texts, tensor, graph, dtype, flag (an int, as a boolean) and words|to|choose|from.
---
---The function gets the node, which holds the attributes by name and also `opset`, `output_count`, `device`, and
---`float`, the dtype that stands for float32. It returns the outputs, and must write to none of its inputs.
local check = require("tycho.check")

---@class tycho.onnx.Operator
---@field inputs { name: string, form: string, optional: boolean, repeats: boolean }[]
---@field attributes table<string, { kind: string, words?: string, default: any, required: boolean }>
---@field run fun(node: table, ...: any): ...
---@field impure? boolean Draws random numbers or runs a graph, so its results cannot be remembered.
---@field statistics? table<integer, true> The inputs that are not trained.
---@field by_columns? integer The input that is fastest as a matrix whose columns are contiguous.
---@field unsupported? fun(node: table): string? Says, at load, what is wrong with a node's attributes.

local define = {
  ---@type table<string, tycho.onnx.Operator>
  all = {},
}

---The least and the greatest number of each dtype that is no float.
define.integer_bounds = {
  bool = { 0, 1 },
  uint8 = { 0, 255 },
  int8 = { -128, 127 },
  int16 = { -32768, 32767 },
  int32 = { -2 ^ 31, 2 ^ 31 - 1 },
  int64 = { -2 ^ 63, 0x7FFFFFFFFFFFFFFFLL },
}

local function read_inputs(text)
  local inputs = {}
  for form, name, suffix in text:gmatch("([#$@*]?)([%w_]+)([?.]*)") do
    local repeats = suffix:find("...", 1, true) ~= nil
    inputs[#inputs + 1] = { name = name, form = form, optional = suffix:find("?") ~= nil, repeats = repeats }
  end
  return inputs
end

local function read_attributes(text)
  local attributes = {}
  for name, kind, mark, default in text:gmatch("([%w_]+):([%w_|]+)([=!]?)(%S*)") do
    local words = kind:find("|") and "|" .. kind .. "|" or nil
    local attribute = { kind = words and "text" or kind, words = words, required = mark == "!" }
    if kind == "flag" then
      attribute.default = default == "1"
    elseif mark == "=" then
      attribute.default = tonumber(default) or default
    end
    attributes[name] = attribute
  end
  return attributes
end

---ONNX's axis, from 0 or from the end, as a dimension from 1.
---@param axis number
---@param rank integer
---@return integer
function define.dim(axis, rank)
  if not (axis >= -rank and axis < rank) then
    check.fail("there is no axis %.14g among %d dimensions", axis, rank)
  end
  return axis % rank + 1
end

---@param axes number[]
---@param rank integer
---@return integer[]
function define.dims(axes, rank)
  local dims = {}
  for i, axis in ipairs(axes) do
    dims[i] = define.dim(axis, rank)
  end
  return dims
end

---ONNX's indices, from 0 or from the end, as positions.
---@param indices tycho.Tensor
---@return tycho.Tensor
function define.positions(indices)
  return indices + indices:ge(0)
end

---The product of `sizes[first .. last]`.
---@param sizes number[]
---@param first? integer
---@param last? integer
---@return number
function define.product(sizes, first, last)
  local product = 1
  for i = first or 1, last or #sizes do
    product = product * sizes[i]
  end
  return product
end

---A vector, or one number, shaped to broadcast along `dim` of a tensor of `rank` dimensions.
---@param x tycho.Tensor
---@param dim integer
---@param rank integer
---@return tycho.Tensor
function define.along(x, dim, rank)
  local shape = { x:numel() }
  for _ = dim + 1, rank do
    shape[#shape + 1] = 1
  end
  return x:reshape(shape)
end

---Fails unless the list has `count` items.
---@param name string
---@param list any[]?
---@param count integer
---@return any[]
function define.counted(name, list, count)
  if not list or #list ~= count then
    check.fail("%s has %d values, expected %d", name, list and #list or 0, count)
  end
  return list or {}
end

return setmetatable(define, {
  __call = function(_, name, inputs, attributes, run)
    define.all[name] = { inputs = read_inputs(inputs), attributes = read_attributes(attributes), run = run }
    return define.all[name]
  end,
})
