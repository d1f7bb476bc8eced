local Module = require("tycho.nn.module")
local analysis = require("tycho.onnx.analysis")
local check = require("tycho.check")
local fuse = require("tycho.onnx.fusion")
local host = require("tycho.onnx.host")
local interpreter = require("tycho.onnx.interpreter")
local read_plan = require("tycho.onnx.plan")
local recording = require("tycho.recording")
local shown = require("tycho.onnx.messages").shown
local ty = require("tycho")

---An ONNX graph as a module. Its weights are fields, under the names that the file gives them.
---@class tycho.onnx.Model: tycho.nn.Module
---@field inputs tycho.onnx.Value[]
---@field outputs tycho.onnx.Value[]
---@field metadata table<string, string>
---@field private _plan table
---@field private _anchor tycho.Tensor An empty buffer that `to` moves and casts, and so tells where to compute.
local Model = Module:extend("OnnxModel")

local Plan = {} -- a metatable, so that `clone` shares the plan and no walk of the module enters it

local function free_field(self, name)
  while self[name] ~= nil or name == "_hooks" do
    name = name .. "_"
  end
  return name
end

---@param source tycho.files.Source
---@param checks_sizes boolean
function Model:init(source, checks_sizes)
  local graph, constants, metadata = read_plan(source)
  local plan = setmetatable({ graph = graph, file = source.name, known = {}, fields = {} }, Plan)
  recording.self_guarded[plan] = true
  self._plan, self.inputs, self.outputs, self.metadata = plan, graph.inputs, graph.outputs, metadata
  self:register_buffer("_anchor", ty.zeros(0), false)
  analysis.lay_out(graph, constants)
  local roles = analysis.roles(graph, constants)
  for _, constant in ipairs(constants) do
    local slot, role = constant.slot, roles[constant.slot]
    if role == "known" then
      plan.known[slot] = host.mark(constant.value)
    else
      plan.fields[slot] = free_field(self, role == "constant" and "_constant" .. slot or constant.name)
    end
    if role == "parameter" then
      self[plan.fields[slot]] = ty.parameter(constant.value)
    elseif role ~= "known" then
      self:register_buffer(plan.fields[slot], constant.value, role == "buffer")
    end
  end
  plan.checks_sizes, plan.takes_any_batch = checks_sizes, next(plan.known) == nil
  fuse(graph, constants)
  analysis.mark_last_uses(graph)
end

---@return string
function Model:extra_repr()
  return self._plan.file
end

local function names_of(values)
  local names = {}
  for i, value in ipairs(values) do
    names[i] = shown(value.name)
  end
  return table.concat(names, ", ")
end

-- An exporter writes the sizes that it fixed into the graph as numbers, which are wrong for other sizes. Many files fix
-- a batch size needlessly, though, and a graph with no small constants cannot have it built in.
local function check_sizes(input, x, plan)
  for d, size in ipairs(plan.checks_sizes and input.shape or {}) do
    if type(size) == "number" and size ~= x:size(d) and not (d == 1 and plan.takes_any_batch) then
      check.fail(
        'the input "%s" is %s, but the file was made for [%s]; export it with open sizes, '
          .. "or load it with { check_sizes = false } if its graph does not depend on them",
        shown(input.name),
        check.describe(x),
        table.concat(input.shape, ", ")
      )
    end
  end
end

local function check_tensor(input, x, call)
  local dtype = input.dtype == "float32" and call.float or input.dtype
  local shape = not input.sequence and input.shape or nil
  local fits = ty.is_tensor(x) and x.dtype == (dtype or x.dtype) and (not shape or x:dim() == #shape)
  if not fits then
    local wanted = ("%s%s"):format(
      dtype or "a tensor",
      shape and "[" .. table.concat(shape, ", ") .. "]" or ""
    )
    check.that(false, ('the input "%s"'):format(shown(input.name)), wanted, x)
  elseif x.device ~= call.device then
    check.fail(
      'the input "%s" is on %s, and the model on %s; move one with :to(device)',
      shown(input.name),
      x.device,
      call.device
    )
  end
end

local function check_input(input, value, call)
  if input.optional and not value then
    return
  elseif not input.sequence then
    return check_tensor(input, value, call)
  end
  check.that(type(value) == "table", ('the input "%s"'):format(shown(input.name)), "a list of tensors", value)
  for _, x in ipairs(value) do
    check_tensor(input, x, call)
  end
end

local function is_expanded(x)
  for _, stride in ipairs(x:stride()) do
    if stride == 0 then
      return true
    end
  end
  return false
end

-- What the host knows is shared between calls, and what was expanded cannot be written: the caller gets copies.
local function handed_out(value, call)
  if type(value) == "table" then
    local list = {}
    for i, x in ipairs(value) do
      list[i] = handed_out(x, call)
    end
    return list
  end
  local needs_copy = value and (host.known(value) or is_expanded(value))
  return needs_copy and interpreter.place(call, value):clone() or value or nil
end

local function fail_in_step(step, message)
  if type(message) ~= "string" or not step then
    error(message, 0)
  end
  check.fail('%s node "%s": %s', step.type, step.name, (message:gsub("^[^\n]-:%d+: ", "")))
end

---@param ... any The graph's inputs, in order. A sequence is a list of tensors.
---@return any ... Its outputs.
function Model:forward(...)
  local plan, inputs = self._plan, { ... }
  local graph, slots = plan.graph, {}
  local call = { slots = slots, device = self._anchor.device, float = self._anchor.dtype }
  if select("#", ...) > #graph.inputs then
    check.fail("takes %d inputs (%s), got %d", #graph.inputs, names_of(graph.inputs), select("#", ...))
  end
  for i, input in ipairs(graph.inputs) do
    check_input(input, inputs[i], call)
    if ty.is_tensor(inputs[i]) then
      check_sizes(input, inputs[i], plan)
    end
  end
  for slot, value in pairs(plan.known) do
    slots[slot] = value
  end
  for slot, field in pairs(plan.fields) do
    slots[slot] = self[field]
  end
  local ok, outputs = pcall(interpreter.run, call, graph, unpack(inputs, 1, #graph.inputs))
  if not ok then
    fail_in_step(call.step, outputs)
  end
  for i = 1, #graph.outputs do
    outputs[i] = handed_out(outputs[i], call)
  end
  return unpack(outputs, 1, #graph.outputs)
end

return Model
