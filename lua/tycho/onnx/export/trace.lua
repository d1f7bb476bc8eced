---Runs a model with no kernels and turns its operator calls into a graph. ONNX has no views and no writing in
---place: a write through a view becomes a scatter into the tensor viewed, and its other views are made anew.
local check = require("tycho.check")
local native = require("tycho.native")
local recording = require("tycho.recording")
local rules = require("tycho.onnx.export.rules")
local ty = require("tycho")
local values = require("tycho.onnx.export.values")

local op = values.op

---@class tycho.onnx.Traced A tensor of the trace.
---@field tensor tycho.Tensor Held, so that no other takes its identity.
---@field value tycho.onnx.Symbol
---@field root tycho.onnx.Traced The tensor that owns the elements.
---@field writes integer How many the root had had when `value` was made.
---@field parent? tycho.onnx.Traced
---@field view? fun(x: tycho.onnx.Symbol): tycho.onnx.Symbol Makes this view of the parent.

local Trace = {}
Trace.__index = Trace

local function shaped(value, like)
  value.shape = like.shape
  return value
end

function Trace:own(x, value)
  local traced = { tensor = x, value = value, writes = 0 }
  traced.root, self.traced[native.tensor_identity(x)] = traced, traced
  return traced
end

function Trace:find(x)
  local identity, storage, has_values = native.tensor_identity(x)
  if not self.traced[identity] then
    if not has_values then
      check.fail("%s was not made by an operator, so it cannot be traced", check.describe(x))
    end
    local dtype = native.block_formats[x.dtype] and "float32" or x.dtype -- ONNX has none of GGUF's formats
    local value = values.new({ tensor = x, dtype = dtype, shape = x.shape, name = self.names[identity] })
    self:own(x, value).is_state = storage < self.first_storage
  end
  return self.traced[identity]
end

local function current(traced)
  if traced.writes ~= traced.root.writes then
    traced.value, traced.writes =
      shaped(traced.view(current(traced.parent)), traced.tensor), traced.root.writes
  end
  return traced.value
end

local function viewed(traced, whole)
  return shaped(traced.parent and traced.view(viewed(traced.parent, whole)) or whole, traced.tensor)
end

local function write(traced, value, name)
  local root = traced.root
  if root.is_state then
    check.fail("%s writes to a tensor that outlives the call, and an ONNX graph keeps no state", name)
  elseif traced ~= root then
    local shape, count = root.tensor.shape, root.tensor:numel()
    local places = viewed(traced, values.reshape(values.count_to(count), shape))
    local flat = op.ScatterElements(
      op.Reshape(root.value, { -1 }),
      op.Reshape(places, { -1 }),
      op.Reshape(value, { -1 })
    )
    value = values.reshape(flat, shape)
  end
  root.value, root.writes = shaped(value, root.tensor), root.writes + 1
end

function Trace:symbols(args)
  local symbols = {}
  for key, arg in pairs(args) do
    if ty.is_tensor(arg) then
      symbols[key] = current(self:find(arg))
    else
      symbols[key] = type(arg) == "table" and self:symbols(arg) or arg
    end
  end
  return symbols
end

local function has_complex(list)
  for _, item in pairs(list) do
    if type(item) == "table" and tostring(item.dtype):find("^complex") then
      return true
    end
  end
  return false
end

-- A value for each result. Those of a call that ONNX cannot express carry the fault, in case an output needs them.
local function apply(name, symbols, results)
  local rule, outlines = rules[name] or rules[name:gsub("_$", "")], {}
  for i, y in ipairs(results) do
    outlines[i] = { shape = y.shape, dtype = y.dtype }
  end
  local made = rule
      and (has_complex(symbols) or has_complex(outlines))
      and { false, { case = "on complex numbers" } }
    or rule and { pcall(rule, symbols, unpack(outlines)) }
    or { false, {} }
  if not table.remove(made, 1) then
    ---@type any
    local fault = type(made[1]) == "table" and made[1] or error(made[1], 0)
    local inputs = {}
    for _, symbol in pairs(symbols) do
      inputs[#inputs + 1] = values.is(symbol) and symbol or nil
    end
    inputs[#inputs + 1] = { outputs = #results }
    made = { op.Unsupported(unpack(inputs)) }
    made[1].node.fault = fault.case and name .. " " .. fault.case or name
  end
  return made
end

function Trace:add_view(name, symbols, results, i, parent, value)
  local traced =
    { tensor = results[i], value = value, root = parent.root, writes = parent.root.writes, parent = parent }
  function traced.view(x)
    return apply(name, setmetatable({ x = x, input = x }, { __index = symbols }), results)[i]
  end
  self.traced[native.tensor_identity(results[i])] = traced
end

function Trace:call(name, args, result)
  local results = ty.is_tensor(result) and { result } or type(result) == "table" and result or {}
  if #results == 0 then
    return
  end
  local symbols, first = self:symbols(args), args.x or args.input
  local parent = ty.is_tensor(first) and self:find(first) or nil
  local made = apply(name, symbols, results)
  for i, y in ipairs(results) do
    local value = shaped(values.cast(made[i], y.dtype), y)
    local shares = parent and select(2, native.tensor_identity(y)) == select(2, native.tensor_identity(first))
    if name:find("_$") then
      write(parent, value, name)
    elseif parent and shares and value == parent.value then
      self.aliases[#self.aliases + 1], self.traced[native.tensor_identity(y)] = y, parent
    elseif shares then
      self:add_view(name, symbols, results, i, parent, value)
    else
      self:own(y, value)
    end
  end
end

local function reworded(message)
  if type(message) == "string" and message:find("inside a compiled function") then
    return message
      :gsub(
        "inside a compiled function, where nothing has run yet.*",
        "in a trace: a graph cannot branch on them, nor take a size from them; use ty.where"
      )
      :gsub("inside a compiled function", "in a trace")
  end
  return message
end

---@param run fun(inputs: tycho.Tensor[]): tycho.Tensor[] Calls the model.
---@param outlines { shape: integer[], dtype: string, device: string }[] Its inputs.
---@param names table<number, string> Of the model's own tensors, by identity.
---@return tycho.onnx.Symbol[] inputs
---@return tycho.onnx.Symbol[] outputs
return function(run, outlines, names)
  local self = setmetatable({ traced = {}, aliases = {}, names = names }, Trace)
  self.first_storage = select(2, native.tensor_identity(ty.empty(0)))
  local inputs, outputs, listening = {}, {}, false
  local function listen(...)
    return listening and self:call(...)
  end
  local function body()
    local tensors = {}
    for i, like in ipairs(outlines) do
      tensors[i] = ty.empty(like.shape, { dtype = like.dtype, device = like.device })
      inputs[i] = self:own(tensors[i], values.new({ dtype = like.dtype, shape = like.shape })).value
    end
    listening = true
    for i, y in ipairs(run(tensors)) do
      outputs[i] = current(self:find(y))
    end
  end
  local outer = recording.notes
  recording.notes = { effects = {}, guards = {}, is_export = true }
  local ok, message = pcall(native.trace_operators, listen, body)
  recording.notes = outer
  if not ok then
    error((reworded(message)), 0)
  end
  return inputs, outputs
end
