---Makes one graph for all sizes. Sizes are plain numbers in Lua, so the model is traced at many: the traces must take
---the same steps, and each number in which they differ must follow a formula.
local axes = require("tycho.onnx.export.axes")
local check = require("tycho.check")
local Comparison = require("tycho.onnx.export.comparison")
local Formulas = require("tycho.onnx.export.formulas")
local values = require("tycho.onnx.export.values")

local op = values.op

local open_sizes = {}

local FEWEST_SIZES = 3 -- beside the base's: one draws a formula, and the others check it

local function describe(open, sizes)
  local words = {}
  for k, axis in ipairs(open) do
    words[k] = ("a %s of %d"):format(axis.name, sizes[axis.name])
  end
  return table.concat(words, " and ")
end

local function refuse(open, format, ...)
  check.fail("ty.onnx.export: the sizes cannot be left open: %s; %s", format:format(...), open.remedy)
end

local function fail_in_trace(open, sizes, message)
  error(("%s\n(in a trace with %s; %s)"):format(tostring(message), describe(open, sizes), open.remedy), 0)
end

local function with_size(sizes, name, size)
  local changed = {}
  for other, other_size in pairs(sizes) do
    changed[other] = other_size
  end
  changed[name] = size
  return changed
end

---Tries sizes of one axis. The model may reject some; the greatest that it takes is then found and tried.
local function vary_alone(open, axis, base_sizes, try)
  local count, greatest, rejected, first_failure = 0, 0, nil, nil
  local function try_size(size)
    local sizes = with_size(base_sizes, axis.name, size)
    local message = size ~= base_sizes[axis.name] and try(sizes)
    if message then
      rejected, first_failure =
        math.min(rejected or size, size), first_failure or size > 1 and { sizes, message } or nil
    else
      count, greatest, rejected = count + 1, size, rejected and rejected > size and rejected or nil
    end
  end
  for _, size in ipairs(axes.sizes_alone(axis)) do
    try_size(size)
  end
  if count <= FEWEST_SIZES and first_failure then
    fail_in_trace(open, unpack(first_failure))
  end
  while rejected and rejected > greatest + 1 do
    try_size(math.floor((rejected + greatest) / 2))
  end
end

---@param open tycho.onnx.Axes
---@param trace_at fun(sizes: table<string, integer>): tycho.onnx.Trace
---@return tycho.onnx.Comparison
local function compare_traces(open, trace_at)
  local example, base_sizes = {}, {}
  for _, axis in ipairs(open) do -- not 1, which broadcasts and squeezes as no other size does
    example[axis.name] = axis.example
    check.range(
      ("ty.onnx.export: the example's %s"):format(axis.name),
      axis.example,
      axis.is_bounded and axis.low or 0,
      axis.high
    )
    base_sizes[axis.name] = math.max(axis.example, 2)
  end
  local first = trace_at(example)
  local traced, base = pcall(trace_at, base_sizes)
  local comparison = Comparison.new(traced and base or fail_in_trace(open, base_sizes, base))
  local function add(trace, is_exact)
    local difference = comparison:add(trace, is_exact)
    if difference then
      local sizes, usual = describe(open, trace.sizes), describe(open, base_sizes)
      refuse(open, "%s for %s than for %s; { ranges = } can leave those out", difference, sizes, usual)
    end
  end
  local function try(sizes)
    local ok, trace = pcall(trace_at, sizes)
    if ok then
      return add(trace, false)
    end
    local message = tostring(trace)
    local is_ours = message:find("in a trace") or message:find("be traced") or message:find("ONNX") -- the model itself would run at these sizes
    return is_ours and fail_in_trace(open, sizes, message) or message
  end
  for _, axis in ipairs(open) do
    vary_alone(open, axis, base_sizes, try)
  end
  for _, sizes in ipairs(axes.sizes_together(open)) do
    try(sizes)
  end
  add(first, true)
  return comparison
end

---Where just one size of a new shape varies and the others are positive, Reshape can work it out, and the shape stays a constant.
local function with_inferred_size(all_series, varying)
  local sizes, count = {}, 0
  for i, series in ipairs(all_series) do
    sizes[i], count = varying[i] and -1 or series[1], count + ((varying[i] or series[1] <= 0) and 1 or 0)
  end
  return count == 1 and values.constant(sizes, "int64")
end

local function general_constant(comparison, formulas, node, position)
  local constant, all_series, varying, parts, varies = node.inputs[position], {}, {}, {}, false
  local numbers = assert(Comparison.numbers_of(constant))
  for i = 1, #numbers do
    all_series[i], varying[i] = comparison:series(numbers, comparison.constants[node][position], i)
    varies = varies or varying[i]
  end
  local inferred = varies
    and node.type == "Reshape"
    and position == 2
    and with_inferred_size(all_series, varying)
  if inferred then
    node.attributes.allowzero = 0
    return inferred
  elseif not varies then
    return constant
  end
  for i, series in ipairs(all_series) do
    local number = varying[i] and formulas:find(series, constant.dtype)
    if varying[i] and not number or #constant.shape == 0 then
      return number
    end
    parts[i] = number and op.Unsqueeze(number, { 0 }) or values.constant({ numbers[i] }, constant.dtype)
  end
  parts[#parts + 1] = { axis = 0 }
  local list = op.Concat(unpack(parts))
  return #constant.shape == 1 and list or values.reshape(list, constant.shape)
end

---Gives 0, from a node that fails and whose name says why if the size is out of range.
local function range_check(axis, size)
  local outside = op.Or(op.Less(size, axis.low), op.Greater(size, math.min(axis.high, 2 ^ 53)))
  local zero = op.Gather(values.constant({ 0 }, "int64"), values.cast(outside, "int64"))
  zero.node.name = axis.high < math.huge
      and ("%s must be from %d to %d"):format(axis.name, axis.low, axis.high)
    or ("%s must be at least %d"):format(axis.name, axis.low)
  return zero
end

local function stated_shape(open, comparison, value)
  local shape = {}
  for d, size in ipairs(value.shape) do
    local series, varies = comparison:series(value.shape, comparison.shapes[value], d)
    shape[d] = not varies and size
    for _, labels in ipairs(varies and open.labels or {}) do
      for dim = 1, table.maxn(labels) do
        local fits = labels[dim] ~= nil
        for index, sizes in ipairs(comparison.sizes) do
          fits = fits and (not series[index] or series[index] == axes.size_of(labels[dim], sizes))
        end
        shape[d] = shape[d] or fits and labels[dim]
      end
    end
  end
  return shape
end

---@param open tycho.onnx.Axes
---@param trace_at fun(sizes: table<string, integer>): tycho.onnx.Trace
---@return tycho.onnx.Trace graph
---@return table<tycho.onnx.Symbol, (integer|string|false)[]> shapes Of its ends: a size, a name, or false for another.
function open_sizes.generalise(open, trace_at)
  local comparison = open[1] and compare_traces(open, trace_at) or Comparison.new(trace_at({}))
  local graph, formulas, zero, shapes = comparison.base, Formulas.new(), nil, {}
  local function add_size(value, dim, is_open)
    local series, varies = comparison:series(value.shape, comparison.shapes[value], dim)
    return (varies or is_open) and formulas:add_size(series, value, dim, is_open)
  end
  for _, axis in ipairs(open) do
    local size = add_size(graph.inputs[axis.input], axis.dim, true)
    if axis.low > 1 or axis.high < math.huge then
      zero = zero and zero + range_check(axis, size) or range_check(axis, size)
    end
  end
  for _, node in ipairs(graph.nodes) do
    for i = 1, comparison.constants[node] and #node.inputs or 0 do
      if comparison.constants[node][i] then
        node.inputs[i] = general_constant(comparison, formulas, node, i)
          or refuse(
            open,
            "a number in its %s is not a multiple of sizes, or of their product, plus a constant",
            node.type
          )
      end
    end
    for _, value in ipairs(node.outputs) do
      for dim = 1, comparison.shapes[value] and #value.shape or 0 do
        add_size(value, dim)
      end
    end
  end
  for _, input in ipairs(graph.inputs) do
    shapes[input] = stated_shape(open, comparison, input)
  end
  for _, output in ipairs(graph.outputs) do
    local result = output.node.inputs[1]
    output.node.inputs[1] = zero and op.Reshape(result, op.Shape(result) + zero, { allowzero = 1 }) or result
    shapes[output] = stated_shape(open, comparison, output)
  end
  return graph, shapes
end

return open_sizes
