---Branches and loops, sequences, and optional values. A sequence is a list of tensors, and an optional value
---that is absent is `false`. `node.call(graph, ...)` runs a graph, and `node.place(value)` brings a value that
---the host knows to the device.
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local host = require("tycho.onnx.host")
local ty = require("tycho")

local function is_true(condition)
  check.tensor("the condition", condition)
  return define.counted("the condition", host.numbers(condition), 1)[1] ~= 0
end

define("If", "*cond", "then_branch:graph! else_branch:graph!", function(node, condition)
  return node.call(is_true(condition) and node.then_branch or node.else_branch)
end).impure =
  true

local function known_scalar(value, dtype)
  return host.mark(ty.tensor(value, { dtype = dtype }))
end

local function new_lists(count)
  local lists = {}
  for i = 1, count do
    lists[i] = {}
  end
  return lists
end

-- What a loop gathered for the body's output `position`. After no turns, only the body's stated type is known.
local function stacked(node, list, position)
  if #list > 0 then
    return ty.stack(list)
  end
  local stated, shape = node.body.outputs[position], { 0 }
  for d, size in ipairs(stated.shape or {}) do
    shape[d + 1] = type(size) == "number" and size or 0
  end
  return ty.zeros(shape, { dtype = stated.dtype, device = node.device })
end

define("Loop", "$M? *cond? *v_initial?...", "body:graph!", function(node, limit, condition, ...)
  local count, state = select("#", ...), { ... }
  local gathered, checks = new_lists(#node.body.outputs - 1 - count), condition ~= nil
  condition = condition or host.compute(known_scalar, true, "bool")
  for turn = 0, (limit or math.huge) - 1 do
    if checks and not is_true(condition) then
      break
    end
    local counter = host.compute(known_scalar, turn, "int64")
    local results = { node.call(node.body, counter, condition, unpack(state, 1, count)) }
    condition, state = results[1], { unpack(results, 2, count + 1) }
    for i, list in ipairs(gathered) do
      list[turn + 1] = node.place(results[1 + count + i])
    end
  end
  for i, list in ipairs(gathered) do
    state[count + i] = stacked(node, list, 1 + count + i)
  end
  return unpack(state, 1, count + #gathered)
end).impure =
  true

local function setting(list, i)
  return list and list[i] or 0
end

-- Only opset 8's first input is optional, which a declaration cannot say.
local function all_present(...)
  local values = { ... }
  for i = 1, math.max(select("#", ...), 1) do
    check.tensor("each state and scanned input", values[i])
  end
  return values
end

local function scan(node, values)
  local count, rows = #values - node.num_scan_inputs, {}
  check.range("num_scan_inputs", node.num_scan_inputs, 1, #values)
  for i = 1, node.num_scan_inputs do
    local x = values[count + i]
    local dim = define.dim(setting(node.scan_input_axes, i), x:dim())
    rows[i] = (setting(node.scan_input_directions or node.directions, i) == 1 and x:flip(dim) or x):unbind(
      dim
    )
    define.counted("a scanned input", rows[i], #rows[1])
  end
  local state, gathered = { unpack(values, 1, count) }, new_lists(#node.body.outputs - count)
  for turn = 1, #rows[1] do
    for i, list in ipairs(rows) do
      state[count + i] = list[turn]
    end
    state = { node.call(node.body, unpack(state, 1, #values)) }
    for i, list in ipairs(gathered) do
      list[turn] = node.place(state[count + i])
    end
  end
  for i, list in ipairs(gathered) do
    local y = stacked(node, list, count + i)
    y = setting(node.scan_output_directions, i) == 1 and y:flip(1) or y
    state[count + i] = y:movedim(1, define.dim(setting(node.scan_output_axes, i), y:dim()))
  end
  return { unpack(state, 1, count + #gathered) }
end

-- Runs `fn` on the i-th item of each value, for each i, and gives a list for each of its results.
local function map(node, fn, length, values)
  local lists = new_lists(node.output_count)
  for i = 1, length do
    local items = {}
    for k, value in ipairs(values) do
      items[k] = value(i)
    end
    local results = fn(items)
    for k, list in ipairs(lists) do
      list[i] = node.place(results[k])
    end
  end
  return lists
end

define(
  "Scan",
  "inputs?...",
  [[body:graph! num_scan_inputs:int! directions:ints scan_input_axes:ints scan_input_directions:ints
    scan_output_axes:ints scan_output_directions:ints]],
  function(node, lengths, ...)
    if node.opset > 8 then
      return unpack(scan(node, all_present(lengths, ...)))
    end
    check.that(not lengths, "sequence_lens", "absent", lengths)
    local rows = {}
    for i, x in ipairs(all_present(...)) do -- opset 8 has a batch dimension
      rows[i] = function(row)
        return x[row]
      end
    end
    local lists = map(node, function(items)
      return scan(node, items)
    end, #(...), rows)
    for i, list in ipairs(lists) do
      lists[i] = ty.stack(list)
    end
    return unpack(lists)
  end
).impure =
  true

define("SequenceMap", "@input_sequence *additional_inputs?...", "body:graph!", function(node, sequence, ...)
  local values = {}
  for k, value in ipairs({ sequence, ... }) do
    values[k] = function(i)
      return type(value) == "table" and define.counted("a sequence", value, #sequence)[i] or value
    end
  end
  return unpack(map(node, function(items)
    return { node.call(node.body, unpack(items)) }
  end, #sequence, values))
end).impure =
  true

local function copied(sequence)
  return table.move(sequence, 1, #sequence, 1, {})
end

local function position_in(sequence, position, last)
  check.range("position", position, -#sequence, last)
  return position < 0 and position + #sequence + 1 or position + 1
end

define("SequenceEmpty", "", "dtype:dtype", function()
  return {}
end).impure = true

define("SequenceConstruct", "inputs...", "", function(_, ...)
  return { ... }
end).impure = true

define("SequenceAt", "@input_sequence $position", "", function(_, sequence, position)
  return sequence[position_in(sequence, position, #sequence - 1)]
end)

define("SequenceInsert", "@input_sequence tensor $position?", "", function(_, sequence, x, position)
  local longer = copied(sequence)
  table.insert(longer, position_in(sequence, position or #sequence, #sequence), x)
  return longer
end)

define("SequenceErase", "@input_sequence $position?", "", function(_, sequence, position)
  local shorter = copied(sequence)
  table.remove(shorter, position_in(sequence, position or -1, #sequence - 1))
  return shorter
end)

define("SequenceLength", "@input_sequence", "", function(_, sequence)
  return host.compute(known_scalar, #sequence, "int64")
end)

define("ConcatFromSequence", "@input_sequence", "axis:int! new_axis:flag", function(node, sequence)
  check.that(#sequence > 0, "the sequence's length", "above 0", 0)
  local dim = define.dim(node.axis, sequence[1]:dim() + (node.new_axis and 1 or 0))
  return (node.new_axis and ty.stack or ty.cat)(sequence, dim)
end)

define("SplitToSequence", "input split?", "axis:int=0 keepdims:flag=1", function(node, x, split)
  local dim = define.dim(node.axis, x:dim())
  if not split then
    return node.keepdims and x:split(1, dim) or x:unbind(dim)
  end
  local sizes = host.numbers(split)
  return x:split(split:dim() == 0 and sizes[1] or sizes, dim)
end).impure =
  true

define("Optional", "*input?", "type:any", function(_, value)
  return value or false
end).impure = true

define("OptionalHasElement", "*input?", "", function(_, value)
  return host.compute(known_scalar, value and true or false, "bool")
end)

define("OptionalGetElement", "*input", "", function(_, value)
  return value or check.fail("the optional value is absent")
end)
