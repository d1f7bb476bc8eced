---What the uses of a graph's values say about them.
local host = require("tycho.onnx.host")

local analysis = {}

---The graphs among a step's attributes.
---@param step tycho.onnx.Step
---@return tycho.onnx.Graph[]
function analysis.branches(step)
  local node = step.node
  return node.body and { node.body } or { node.then_branch, node.else_branch }
end

---Calls `visit` for each step, and after it for those of its branches.
---@param graph tycho.onnx.Graph
---@param visit fun(step: tycho.onnx.Step)
function analysis.each_step(graph, visit)
  for _, step in ipairs(graph.steps) do
    visit(step)
    for _, branch in ipairs(analysis.branches(step)) do
      analysis.each_step(branch, visit)
    end
  end
end

---Calls `visit` with each slot that a step reads, itself or in its branches.
---@param step tycho.onnx.Step
---@param visit fun(slot: integer)
function analysis.each_use(step, visit)
  for _, slot in ipairs(step.inputs) do
    visit(slot)
  end
  for _, branch in ipairs(analysis.branches(step)) do
    for _, inner in ipairs(branch.steps) do
      analysis.each_use(inner, visit)
    end
    for _, output in ipairs(branch.outputs) do
      visit(output.slot)
    end
  end
end

local function reads_only_shape(step)
  return step.type == "Shape" or step.type == "Size"
end

---The slots that operators read as numbers, with those that they are worked out from; and the slots of statistics.
local function find_settings(graph, constants)
  local steps, small, settings, statistics = {}, { [0] = true }, {}, {}
  for _, constant in ipairs(constants) do
    small[constant.slot] = constant.value:numel() <= host.LIMIT
  end
  analysis.each_step(graph, function(step)
    steps[#steps + 1] = step
    local from_small = true
    for _, slot in ipairs(step.inputs) do
      from_small = from_small and small[slot]
    end
    for _, slot in ipairs(step.outputs) do
      small[slot] = from_small or reads_only_shape(step)
    end
  end)
  for k = #steps, 1, -1 do
    local step, feeds_setting = steps[k], false
    for _, slot in ipairs(step.outputs) do
      feeds_setting = feeds_setting or slot > 0 and settings[slot] and not reads_only_shape(step)
    end
    for i, slot in ipairs(step.inputs) do
      local form = (step.operator.inputs[i] or {}).form
      settings[slot] = settings[slot] or small[slot] and (feeds_setting or form == "#" or form == "$")
      statistics[slot] = statistics[slot] or (step.operator.statistics or {})[i]
    end
  end
  return settings, statistics
end

---For each constant's slot: "parameter" for a float initializer that training may change, "known" for a small
---value that the host keeps, "buffer" for any other initializer, and "constant" for the rest.
---@param graph tycho.onnx.Graph
---@param constants tycho.onnx.Constant[]
---@return table<integer, string>
function analysis.roles(graph, constants)
  local settings, statistics = find_settings(graph, constants)
  local roles = {}
  for _, constant in ipairs(constants) do
    local x, slot = constant.value, constant.slot
    local is_weight = constant.is_initializer and x:is_floating_point() and x:dim() > 0 and not settings[slot]
    roles[slot] = is_weight and (statistics[slot] and "buffer" or "parameter")
      or x:numel() <= host.LIMIT and "known"
      or constant.is_initializer and "buffer"
      or "constant"
  end
  return roles
end

---Lays out constant matrices in memory as their operators want them.
---@param graph tycho.onnx.Graph
---@param constants tycho.onnx.Constant[]
function analysis.lay_out(graph, constants)
  local by_columns = {}
  analysis.each_step(graph, function(step)
    by_columns[step.inputs[step.operator.by_columns] or 0] = true
  end)
  for _, constant in ipairs(constants) do
    local x = constant.value
    constant.value = by_columns[constant.slot] and x:dim() == 2 and x:t():contiguous():t() or x
  end
end

---Gives each step of the main graph `last_uses`, the slots that no later step reads.
---@param graph tycho.onnx.Graph
function analysis.mark_last_uses(graph)
  local seen = { [0] = true }
  for _, output in ipairs(graph.outputs) do
    seen[output.slot] = true
  end
  for k = #graph.steps, 1, -1 do
    local last = {}
    analysis.each_use(graph.steps[k], function(slot)
      last[#last + 1], seen[slot] = not seen[slot] and slot or nil, true
    end)
    graph.steps[k].last_uses = last
  end
end

return analysis
