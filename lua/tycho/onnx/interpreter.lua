---Runs a graph's steps. A step whose inputs the host all knows runs there, and only when they have changed.
local check = require("tycho.check")
local host = require("tycho.onnx.host")

local interpreter = {}

---@class tycho.onnx.Call One call of a model.
---@field slots table<integer, any>
---@field device string
---@field float string The dtype that stands for float32.
---@field step? tycho.onnx.Step The one that is running.

local NONE = {}
local on_host = { device = "cpu", float = "float32" }

local function argument(input, value, where)
  local form = input.form
  if value == nil or form == "*" then
    return value
  elseif form == "@" then
    check.that(type(value) == "table", input.name, "a sequence", value)
    return value
  elseif type(value) ~= "userdata" then
    check.that(false, input.name, "a tensor", value)
  elseif form == "#" then
    return host.numbers(value)
  elseif form == "$" then
    check.that(value:numel() == 1, input.name, "a single number", value)
    return host.numbers(value)[1]
  end
  return host.holds(value) and host.place(value, where.device, where.float) or value
end

local function apply(step, slots, where)
  local node, declared, arguments = step.node, step.operator.inputs, {}
  for i, slot in ipairs(step.inputs) do
    arguments[i] = argument(declared[i] or declared[#declared], slots[slot], where)
  end
  node.device, node.float = where.device, where.float
  return { step.operator.run(node, unpack(arguments, 1, #step.inputs)) }
end

local function compute_known(step, slots)
  local results = apply(step, slots, on_host)
  for _, x in ipairs(results) do
    if x:numel() > host.LIMIT then
      return false
    end
  end
  for _, x in ipairs(results) do
    host.mark(x)
  end
  return results
end

-- The step's results if the host can work them out. Those that turn out large are left to the device.
local function known_results(step, slots)
  local last, same = step.last_inputs, step.last_inputs ~= nil
  for i, slot in ipairs(step.inputs) do
    if slot > 0 and not host.holds(slots[slot]) then
      return nil
    end
    same = same and rawequal(last[i], slots[slot])
  end
  if not same then
    local inputs = {}
    for i, slot in ipairs(step.inputs) do
      inputs[i] = slots[slot]
    end
    step.last_results, step.last_inputs = host.compute(compute_known, step, slots), inputs
  end
  return step.last_results
end

---A value as the caller's tensors are: on the device, and in the dtype, of the call.
---@param call tycho.onnx.Call
---@param value any
---@return any
function interpreter.place(call, value)
  return host.holds(value) and host.place(value, call.device, call.float) or value
end

local function run_with_branches(call, step)
  local node = step.node
  function node.call(graph, ...)
    local results = interpreter.run(call, graph, ...)
    call.step = step
    return unpack(results)
  end
  function node.place(value)
    return interpreter.place(call, value)
  end
  local results = apply(step, call.slots, call)
  node.call, node.place = nil, nil
  return results
end

---@param call tycho.onnx.Call
---@param graph tycho.onnx.Graph
---@param ... any The graph's inputs.
---@return any[] outputs
function interpreter.run(call, graph, ...)
  local slots, inputs = call.slots, { ... }
  if select("#", ...) ~= #graph.inputs then
    check.fail("its graph takes %d inputs, and gets %d", #graph.inputs, select("#", ...))
  end
  for i, input in ipairs(graph.inputs) do
    slots[input.slot] = inputs[i] or false
  end
  for _, step in ipairs(graph.steps) do
    call.step = step
    local results = (step.node.body or step.node.then_branch) and run_with_branches(call, step)
      or not step.operator.impure and known_results(step, slots)
      or apply(step, slots, call)
    for i, slot in ipairs(step.outputs) do
      if slot > 0 then
        slots[slot] = results[i] == nil and check.fail("it has no output %d", i) or results[i]
      end
    end
    for _, slot in ipairs(step.last_uses or NONE) do
      slots[slot] = nil
    end
  end
  local outputs = {}
  for i, output in ipairs(graph.outputs) do
    outputs[i] = slots[output.slot]
  end
  return outputs
end

return interpreter
