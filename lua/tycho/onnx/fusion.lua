---Puts back together the layers that exporters take apart, since Tycho has one kernel for each.
local F = require("tycho.nn.functional")
local analysis = require("tycho.onnx.analysis")

---A pattern is { operator, input, input }. An input is a pattern; a number, which matches a constant close to it;
---or a name, which stands for one value throughout. A pattern with `as` is named too, and may be used again.
local function linear()
  return {
    pattern = { "Add", { "MatMul", "x", "weight" }, "bias" },
    inputs = { "x", "weight", "bias" },
    fits = function(c)
      return c.weight and c.bias and c.weight:dim() == 2 and c.bias:dim() == 1 and #c.bias == c.weight:size(2)
    end,
    run = function(_, x, weight, bias)
      return F.linear(x, weight:t(), bias)
    end,
  }
end

local function layer_norm()
  local centred = { "Sub", "x", { "ReduceMean", "x" }, as = "centred" }
  local deviation = { "Sqrt", { "Add", { "ReduceMean", { "Pow", "centred", 2 } }, "epsilon" } }
  return {
    pattern = { "Add", { "Mul", { "Div", centred, deviation }, "weight" }, "bias" },
    inputs = { "x", "weight", "bias" },
    fits = function(c)
      local are_rows = c.weight and c.bias and c.weight:dim() == 1 and c.bias:dim() == 1
      return are_rows and #c.weight == #c.bias and #c.bias > 1 and c.epsilon and c.epsilon:dim() == 0
    end,
    settings = function(c)
      return { epsilon = c.epsilon:item() }
    end,
    run = function(node, x, weight, bias)
      return F.layer_norm(x, { #weight }, weight, bias, node.epsilon)
    end,
  }
end

local function gelu(pattern)
  return {
    pattern = pattern,
    inputs = { "x" },
    run = function(_, x)
      return F.gelu(x)
    end,
  }
end

---What follows the matmul of a quantized layer.
local function rescale()
  return {
    pattern = { "Add", { "Mul", { "Cast", "sums" }, "scale" }, "bias" },
    inputs = { "sums", "scale", "bias" },
    fits = function(c, makers)
      return c.bias and c.bias.dtype == "float32" and makers.sums and makers.sums.type == "MatMulInteger"
    end,
    run = function(_, sums, scale, bias)
      return bias:addcmul(sums, scale)
    end,
  }
end

local gate = { "Add", { "Erf", { "Div", "x", math.sqrt(2) } }, 1 }
local fusions = {
  { "Linear", linear() },
  { "Rescale", rescale() },
  { "LayerNorm", layer_norm() },
  { "Gelu", gelu({ "Mul", { "Mul", "x", gate }, 0.5 }) },
  { "Gelu", gelu({ "Mul", { "Mul", "x", 0.5 }, gate }) },
}

local function is_plain(step, pattern)
  local node = step.node
  if step.type == "ReduceMean" then
    return node.keepdims and node.axes and #node.axes == 1 and node.axes[1] == -1 and #step.inputs == 1
  end
  return not node.broadcast and #step.inputs == #pattern - 1
end

-- Extends `found`, which has the names' slots and lists the steps, or returns nil and leaves it as it was.
local function match(graph, pattern, slot, found)
  if type(pattern) == "number" then
    local x = graph.constants[slot]
    return x and x:dim() == 0 and x:is_floating_point() and math.abs(x:item() / pattern - 1) < 1e-7 and found
  elseif type(pattern) == "string" then
    return found[pattern] == slot and found
      or not found[pattern] and setmetatable({ [pattern] = slot }, { __index = found })
  end
  local step = graph.makers[slot]
  if not (step and step.type == pattern[1] and is_plain(step, pattern)) then
    return nil
  end
  found = setmetatable(
    { steps = { step, unpack(found.steps) }, [pattern.as or ""] = slot },
    { __index = found }
  )
  for first = 1, (step.type == "Add" or step.type == "Mul") and 2 or 1 do
    local extended = match(graph, pattern[2], step.inputs[first], found)
    extended = extended
      and (not pattern[3] and extended or match(graph, pattern[3], step.inputs[3 - first], extended))
    if extended then
      return extended
    end
  end
end

-- Whether nothing but the matched steps reads the values between them.
local function is_closed(graph, steps, last)
  local uses = {}
  for _, step in ipairs(steps) do
    for _, slot in ipairs(step.inputs) do
      uses[slot] = (uses[slot] or 0) + 1
    end
  end
  for _, step in ipairs(steps) do
    if step ~= last and uses[step.outputs[1]] ~= graph.uses[step.outputs[1]] then
      return false
    end
  end
  return true
end

local function by_name(found, by_slot)
  return setmetatable({}, {
    __index = function(_, name)
      return by_slot[found[name]]
    end,
  })
end

local function fuse(graph, step, name, fusion)
  local found = match(graph, fusion.pattern, step.outputs[1], { steps = {} })
  if not (found and is_closed(graph, found.steps, step)) then
    return
  end
  local constants = by_name(found, graph.constants)
  if fusion.fits and not fusion.fits(constants, by_name(found, graph.makers)) then
    return
  end
  for _, part in ipairs(found.steps) do
    graph.absorbed[part] = part ~= step
  end
  step.type, step.inputs, step.node = name, {}, fusion.settings and fusion.settings(constants) or {}
  step.operator = { inputs = { { name = "its input", form = "" } }, run = fusion.run }
  for i, input in ipairs(fusion.inputs) do
    step.inputs[i] = found[input]
  end
end

---Rewrites the steps of the main graph.
---@param main tycho.onnx.Graph
---@param constants tycho.onnx.Constant[]
return function(main, constants)
  local graph = { constants = {}, makers = {}, uses = {}, absorbed = {} }
  local function count(slot)
    graph.uses[slot] = (graph.uses[slot] or 0) + 1
  end
  for _, constant in ipairs(constants) do
    graph.constants[constant.slot] = constant.value
  end
  for _, output in ipairs(main.outputs) do
    count(output.slot)
  end
  for _, step in ipairs(main.steps) do
    analysis.each_use(step, count)
  end
  for _, step in ipairs(main.steps) do
    if #step.outputs == 1 and step.outputs[1] > 0 then
      graph.makers[step.outputs[1]] = step
      for _, fusion in ipairs(fusions) do
        fuse(graph, step, unpack(fusion))
      end
    end
  end
  local steps = {}
  for _, step in ipairs(main.steps) do
    steps[#steps + 1] = not graph.absorbed[step] and step or nil
  end
  main.steps = steps
end
