---Which dimensions of the inputs stay open, and the sizes at which to try them.
local check = require("tycho.check")
local Module = require("tycho.nn.module")

local axes = {}

---An open size, which one or more dimensions share.
---@class tycho.onnx.Axis
---@field name string
---@field example integer
---@field low integer
---@field high number
---@field is_bounded boolean Whether the user gave its range.
---@field input integer Where the graph reads it.
---@field dim integer

---@class tycho.onnx.Axes
---@field [integer] tycho.onnx.Axis
---@field by_name table<string, tycho.onnx.Axis>
---@field labels table<integer, string>[] For each input and dimension: a name, or a sum such as "past + length".
---@field remedy string How to export with nothing open.

local function batch_labels(examples, given, model)
  local labels, size = {}, nil
  local usual = given == nil and (Module.is_module(model) and model.batch_first == false and 2 or 1) or given
  local is_list = type(given) == "table"
  check.that(
    not is_list or #given == #examples,
    "ty.onnx.export: batch_dim",
    "a list with an item for each input",
    given
  )
  for i, x in ipairs(examples) do
    local dim = usual
    if is_list then
      dim = given[i]
    end
    local is_dim = dim == false or type(dim) == "number" and dim >= 1 and dim % 1 == 0
    check.that(is_dim, "ty.onnx.export: batch_dim", "a dimension or false", dim)
    labels[i] = {}
    if dim and dim <= x:dim() and x:size(dim) == (size or x:size(dim)) then
      labels[i][dim], size = "batch", x:size(dim)
    elseif dim and is_list then
      check.fail(
        "ty.onnx.export: input %d, %s, does not have the batch in dimension %d",
        i,
        check.describe(x),
        dim
      )
    end
  end
  return labels
end

local function named_labels(examples, names, given)
  check.type("ty.onnx.export: dynamic_axes", given, "table")
  local labels, unnamed = {}, {}
  for i, x in ipairs(examples) do
    local option = "ty.onnx.export: dynamic_axes." .. names[i]
    check.type(option, given[names[i]] or {}, "table")
    labels[i] = {}
    for dim, label in pairs(given[names[i]] or {}) do
      if type(label) == "number" then -- as PyTorch's list of dimensions
        dim, label = label, nil
      end
      local is_dim = type(dim) == "number" and dim % 1 == 0 and dim >= 1 and dim <= x:dim()
      check.that(is_dim, option .. ": each dimension", ("from 1 to %d"):format(x:dim()), dim)
      check.that(
        not label or type(label) == "string" and label:find("[^+%s]"),
        option .. ": each size",
        "a name",
        label
      )
      if label == nil then -- those of the same place and size are taken to be one
        local key = dim .. " " .. x:size(dim)
        unnamed[key] = unnamed[key] or ("%s_size%d"):format(names[i], dim)
        label = unnamed[key]
      end
      labels[i][dim] = label or nil
    end
  end
  return labels
end

---@param label string
---@param sizes table<string, integer>
---@return integer?
function axes.size_of(label, sizes)
  local total = 0
  for name in label:gmatch("[^+]+") do
    name = name:match("^%s*(.-)%s*$")
    total = total and sizes[name] and total + sizes[name]
  end
  return total
end

local function each_label(open, examples, visit)
  for i, x in ipairs(examples) do
    for dim = 1, x:dim() do
      if open.labels[i][dim] then
        visit(open.labels[i][dim], i, dim)
      end
    end
  end
end

local function set_ranges(open, ranges)
  check.type("ty.onnx.export: ranges", ranges, "table")
  for name, range in pairs(ranges) do
    local axis = open.by_name[name]
      or check.fail("ty.onnx.export: ranges: no open size is called %s", check.describe(name))
    local option = "ty.onnx.export: ranges." .. name
    check.that(type(range) == "table" and range[1], option, "a list { least, greatest }", range)
    check.natural(option .. ": the least", range[1])
    check.range(option .. ": the greatest", range[2] or math.huge, range[1] + 3)
    axis.low, axis.high, axis.is_bounded = range[1], math.floor(range[2] or math.huge), true
  end
end

---@param examples tycho.Tensor[]
---@param names string[] Theirs.
---@param args table Those of `ty.onnx.export`.
---@return tycho.onnx.Axes
function axes.read(examples, names, args)
  if args.dynamic_axes and args.batch_dim ~= nil then
    check.fail("ty.onnx.export: give either batch_dim or dynamic_axes")
  end
  local open, sizes = { by_name = {} }, {}
  open.labels = args.dynamic_axes and named_labels(examples, names, args.dynamic_axes)
    or batch_labels(examples, args.batch_dim, args.model)
  open.remedy = args.dynamic_axes and "a size left out of dynamic_axes stays the example's"
    or "{ batch_dim = false } exports for the example's sizes alone"
  each_label(open, examples, function(label, i, dim)
    if not (label:find("+", 1, true) or sizes[label]) then
      local axis =
        { name = label, example = examples[i]:size(dim), low = 1, high = math.huge, input = i, dim = dim }
      open[#open + 1], open.by_name[label], sizes[label] = axis, axis, axis.example
    end
  end)
  each_label(open, examples, function(label, i, dim)
    local size = axes.size_of(label, sizes)
      or check.fail(
        "ty.onnx.export: each name in %s must be a dimension of some input by itself",
        check.describe(label)
      )
    if size ~= examples[i]:size(dim) then
      check.fail(
        "ty.onnx.export: %s is %s, but %s is %d elsewhere",
        names[i],
        check.describe(examples[i]),
        label,
        size
      )
    end
  end)
  set_ranges(open, args.ranges or {})
  return open
end

-- Every small size, the usual thresholds and what lies beyond them, and a multiple of all small numbers.
local SIZES =
  { 63, 64, 65, 100, 127, 128, 200, 256, 257, 500, 512, 1000, 1024, 2048, 4096, 8192, 32768, 55440, 262147 }
for size = 32, 0, -1 do
  table.insert(SIZES, 1, size)
end

---The sizes to try for one axis while the others stay, from the smallest.
---@param axis tycho.onnx.Axis
---@return integer[]
function axes.sizes_alone(axis)
  local near, list = axis.example, {}
  local all = { axis.low, axis.high, near - 1, near + 1, 2 * near, 3 * near, 5 * near, unpack(SIZES) }
  table.sort(all)
  for _, size in ipairs(all) do
    if size >= axis.low and size <= axis.high and size < math.huge and size ~= list[#list] then
      list[#list + 1] = size
    end
  end
  return list
end

---Sizes for all axes at once: equal, rising, falling, and multiples of the example's.
---@param open tycho.onnx.Axes
---@return table<string, integer>[]
function axes.sizes_together(open)
  local list = {}
  local function add(size_of)
    local sizes = {}
    for k, axis in ipairs(open) do
      sizes[axis.name] = math.max(axis.low, math.min(size_of(k, axis.example), axis.high))
    end
    list[#list + 1] = sizes
  end
  for _, start in ipairs(#open > 1 and { 0, 1, 2, 7, 48, 241, 4099 } or {}) do
    for _, step in ipairs({ 0, 3, -3 }) do
      add(function(k)
        return start + (step < 0 and k - #open or k - 1) * step
      end)
    end
  end
  for factor = 2, #open > 1 and 3 or 0 do
    add(function(k, example)
      return (factor + k - 1) * example
    end)
  end
  return list
end

return axes
