---Reads a model's graphs into steps over numbered slots, and finds everything in them that Tycho cannot run.
local host = require("tycho.onnx.host")
local messages = require("tycho.onnx.messages")
local operators = require("tycho.onnx.operators")
local ty = require("tycho")

local shown = messages.shown

local FIRST_OPSET, LAST_OPSET = 1, 29
local MAX_DEPTH, MAX_NODES, MAX_VALUES_OF_A_NODE = 32, 500000, 4096

---@class tycho.onnx.Value An input or output of a graph.
---@field name string
---@field slot integer
---@field dtype? string Of a tensor, or of a sequence's tensors.
---@field shape? (integer|string)[] A size that varies is its name, or "?".
---@field sequence? boolean
---@field optional? boolean

---@class tycho.onnx.Step
---@field operator tycho.onnx.Operator
---@field type string
---@field name string
---@field node table What the operator's function gets.
---@field inputs integer[] Slots; 0 for one left out.
---@field outputs integer[]
---@field last_uses? integer[] The slots that no later step reads.

---@class tycho.onnx.Graph
---@field steps tycho.onnx.Step[]
---@field inputs tycho.onnx.Value[]
---@field outputs tycho.onnx.Value[]

---@class tycho.onnx.Constant
---@field name string
---@field slot integer
---@field value tycho.Tensor
---@field is_initializer boolean

---@class tycho.onnx.Reader
---@field source tycho.files.Source
---@field opset integer
---@field functions table<string, table>
---@field constants tycho.onnx.Constant[]
---@field lacking table<string, true>
---@field slot_count integer
---@field node_count integer
local Reader = {}
Reader.__index = Reader

-- A scope has `names`, which gives the slot of each value; `depth`; and, in a function, its `attributes`.
local function inner_scope(self, outer, sees_outer)
  if outer.depth == MAX_DEPTH then
    self.source:fail("graphs and functions are nested more than %d deep", MAX_DEPTH)
  end
  local names = setmetatable({}, { __index = sees_outer and outer.names or nil })
  return { names = names, depth = outer.depth + 1, attributes = outer.attributes }
end

function Reader:declare(scope, name)
  if (name or "") == "" then
    return 0
  end
  self.source:expect(not rawget(scope.names, name), 'the value "%s" is made twice', shown(name))
  self.slot_count = self.slot_count + 1
  scope.names[name] = self.slot_count
  return self.slot_count
end

function Reader:find(scope, name)
  self.source:expect(name == "" or scope.names[name], 'the value "%s" is used before it is made', shown(name))
  return scope.names[name] or 0
end

function Reader:lacks(format, ...)
  self.lacking[format:format(...)] = true
end

function Reader:tensor(message)
  local x, lacking = messages.tensor(self.source, message)
  if not x then
    self:lacks("%s tensors", lacking)
  end
  return x
end

function Reader:read_type(value, message)
  local container = message.sequence or message.maybe
  local kind = message.sequence and "sequence" or "optional"
  if message.map or message.sparse or container and (value.sequence or value[kind]) then
    return self:lacks(container and "nested sequences" or "maps and sparse tensors")
  elseif container then
    value[kind] = true
    return self:read_type(value, messages.decode(self.source, "Type", container.item or ""))
  end
  local tensor, lacking = message.tensor or {}, nil
  if (tensor.data_type or 0) ~= 0 then
    value.dtype, lacking = messages.dtype(tensor.data_type)
  end
  if lacking then
    self:lacks("%s tensors", lacking)
  end
  value.shape = tensor.shape and {}
  for d, dim in ipairs(tensor.shape and tensor.shape.dims or {}) do
    value.shape[d] = type(dim.size) == "number" and dim.size >= 0 and dim.size or shown(dim.name or "?")
  end
end

function Reader:value(message, slot)
  self.source:expect(slot > 0, "an input or output of a graph has no name")
  local value = { name = message.name, slot = slot }
  self:read_type(value, message.type or {})
  return value
end

local function as_numbers(list)
  local numbers = {}
  for i, number in ipairs(list) do
    numbers[i] = tonumber(number)
  end
  return numbers
end

local scalar_defaults = { float = 0, int = 0, text = "" }

function Reader:attribute(op_type, message, wanted, scope)
  local kind = wanted.kind
  local field = (kind == "flag" or kind == "dtype") and "int" or kind
  local value = message[field] or scalar_defaults[field]
  local stated = messages.attribute_kinds[message.type or 0] or (message.type or 0) == 0 and field
  if kind == "any" then
    return true
  elseif stated ~= field or not value then
    self:lacks("%s with that kind of value for %s", op_type, shown(message.name))
  elseif kind == "flag" then
    return value ~= 0
  elseif kind == "dtype" then
    local dtype, lacking = messages.dtype(tonumber(value))
    return dtype or value ~= 0 and self:lacks("%s tensors", lacking) or nil
  elseif kind == "graph" then
    return self:graph(messages.decode(self.source, "Graph", value), inner_scope(self, scope, true))
  elseif kind == "tensor" then
    return self:tensor(value)
  elseif wanted.words and (value:find("|") or not wanted.words:find("|" .. value .. "|", 1, true)) then
    self:lacks('%s with %s "%s"', op_type, message.name, shown(value))
  elseif op_type == "Constant" then -- whose integers must stay exact
    return value
  else
    return kind == "ints" and as_numbers(value) or kind == "int" and tonumber(value) or value
  end
end

-- A node's attributes by name, with those that a function's body takes from its caller filled in.
local function given_attributes(message, scope)
  local given = {}
  for _, attribute in ipairs(message.attributes) do
    local refers = (attribute.refers_to or "") ~= ""
    given[attribute.name or ""] = not refers and attribute
      or refers and scope.attributes[attribute.refers_to]
      or nil
  end
  given.consumed_inputs = nil -- a hint of the first opsets, with no bearing on results
  return given
end

function Reader:node(message, operator, scope)
  local op_type, given = message.op_type, given_attributes(message, scope)
  local node, names = { opset = self.opset, output_count = #message.outputs }, {}
  for name in pairs(given) do
    names[#names + 1] = name
  end
  table.sort(names) -- so that the constants of branches come in the same order every time
  for _, name in ipairs(names) do
    if operator.attributes[name] then
      node[name] = self:attribute(op_type, given[name], operator.attributes[name], scope)
    else
      self:lacks("%s with the attribute %s", op_type, shown(name))
    end
  end
  for name, wanted in pairs(operator.attributes) do
    self.source:expect(given[name] or not wanted.required, "a %s node lacks its %s", op_type, name)
    if node[name] == nil then
      node[name] = wanted.default
    end
  end
  local fault = operator.unsupported and operator.unsupported(node)
  if fault then
    self:lacks("%s %s", op_type, fault)
  end
  return node
end

function Reader:check_inputs(op_type, operator, slots)
  local last = operator.inputs[#operator.inputs]
  if #slots > #operator.inputs and not (last and last.repeats) then
    return self:lacks("%s with %d inputs", op_type, #slots)
  end
  for i = 1, math.max(#slots, #operator.inputs) do
    local input = operator.inputs[i] or last
    if not input.optional and (slots[i] or 0) == 0 then
      self:lacks("%s without its input %s", op_type, input.name)
    end
  end
end

function Reader:add_constant(name, slot, value, is_initializer)
  if value and slot > 0 then
    self.constants[#self.constants + 1] =
      { name = name, slot = slot, value = value, is_initializer = is_initializer }
  end
end

local function constant_value(node)
  local integers, floats = node.value_int or node.value_ints, node.value_float or node.value_floats
  return node.value
    or (integers or floats) and ty.tensor(integers or floats, { dtype = integers and "int64" or nil })
end

local function function_key(domain, name, overload)
  return table.concat({ domain or "", name or "", overload or "" }, "\0")
end

function Reader:inline(body, message, inputs, outer, steps)
  local scope = inner_scope(self, outer, false)
  scope.attributes = setmetatable(
    given_attributes(message, outer),
    { __index = given_attributes({ attributes = body.defaults }, outer) }
  )
  for i, name in ipairs(body.inputs) do
    scope.names[name] = inputs[i] or 0
  end
  self:steps(body.nodes, scope, steps)
  for i, name in ipairs(message.outputs) do
    outer.names[name] = name ~= "" and self:find(scope, body.outputs[i] or "?") or nil
  end
end

function Reader:step(message, inputs, scope, steps)
  local standard = (message.domain or "") == "" or message.domain == "ai.onnx"
  local operator = standard and operators[message.op_type]
  local node = operator and self:node(message, operator, scope)
  local outputs = {}
  for i, name in ipairs(message.outputs) do
    outputs[i] = self:declare(scope, name)
  end
  if not operator then
    return self:lacks("%s", shown((standard and "" or message.domain .. ".") .. (message.op_type or "")))
  end
  self:check_inputs(message.op_type, operator, inputs)
  if message.op_type == "Constant" then
    local value = constant_value(node)
    self.source:expect(value or next(self.lacking), "a Constant node has no value")
    return self:add_constant(message.outputs[1], outputs[1] or 0, value, false)
  elseif node and node.value and ty.is_tensor(node.value) then
    self.source:expect(node.value:numel() == 1, "a %s node has a value of several elements", message.op_type)
    host.mark(node.value)
  end
  local name = shown((message.name or "") ~= "" and message.name or message.outputs[1])
  steps[#steps + 1] = {
    operator = operator,
    type = message.op_type,
    name = name,
    node = node,
    inputs = inputs,
    outputs = outputs,
  }
end

function Reader:steps(nodes, scope, steps)
  self.node_count = self.node_count + #nodes + 1
  if self.node_count > MAX_NODES then
    self.source:fail("too large: it has more than %d nodes", MAX_NODES)
  end
  for _, message in ipairs(nodes) do
    self:limit_values(message)
    local inputs = {}
    for i, name in ipairs(message.inputs) do
      inputs[i] = self:find(scope, name)
    end
    local body = self.functions[function_key(message.domain, message.op_type, message.overload)]
    if body then
      self:inline(body, message, inputs, scope, steps)
    else
      self:step(message, inputs, scope, steps)
    end
  end
  return steps
end

function Reader:limit_values(message)
  if math.max(#message.inputs, #message.outputs) > MAX_VALUES_OF_A_NODE then
    self.source:fail("too large: a node or graph has more than %d inputs or outputs", MAX_VALUES_OF_A_NODE)
  end
end

---@return tycho.onnx.Graph
function Reader:graph(message, scope)
  if #message.sparse_initializers > 0 then
    self.source:fail("Tycho cannot run its sparse initializers")
  end
  local initialized, inputs, outputs = {}, {}, {}
  for _, tensor in ipairs(message.initializers) do
    initialized[tensor.name or ""] = true
    self:add_constant(tensor.name, self:declare(scope, tensor.name), self:tensor(tensor), true)
  end
  for _, input in ipairs(message.inputs) do
    if not initialized[input.name] then
      inputs[#inputs + 1] = self:value(input, self:declare(scope, input.name))
    end
  end
  local steps = self:steps(message.nodes, scope, {})
  for i, output in ipairs(message.outputs) do
    outputs[i] = self:value(output, self:find(scope, output.name or ""))
  end
  local graph = { steps = steps, inputs = inputs, outputs = outputs }
  self:limit_values(graph)
  return graph
end

local function read_opset(source, model)
  local opset = (tonumber(model.ir_version) or 3) < 3 and FIRST_OPSET or nil
  for _, entry in ipairs(model.opsets) do
    opset = ((entry.domain or "") == "" or entry.domain == "ai.onnx") and tonumber(entry.version) or opset
  end
  source:expect(opset or #model.opsets > 0, "it names no opset, as a file that is cut short would not")
  if opset and (opset < FIRST_OPSET or opset > LAST_OPSET) then
    source:fail(
      "it uses opset %.0f, and Tycho reads up to %d; export it for an earlier one",
      opset,
      LAST_OPSET
    )
  end
  return opset or LAST_OPSET
end

local function fail_lacking(source, lacking)
  local list = {}
  for what in pairs(lacking) do
    list[#list + 1] = what
  end
  table.sort(list)
  local more = #list > 200 and (" and %d more"):format(#list - 200) or ""
  source:fail(
    "Tycho cannot run these parts of the model: %s%s",
    table.concat(list, ", ", 1, math.min(#list, 200)),
    more
  )
end

---@param source tycho.files.Source
---@return tycho.onnx.Graph graph
---@return tycho.onnx.Constant[] constants
---@return table<string, string> metadata
return function(source)
  local model = messages.decode(source, "Model", source.bytes)
  if not model.graph then
    source:fail("truncated, damaged or not an ONNX model: it holds no graph")
  end
  local reader = setmetatable({
    source = source,
    opset = read_opset(source, model),
    functions = {},
    constants = {},
    lacking = {},
    slot_count = 0,
    node_count = 0,
  }, Reader)
  for _, body in ipairs(model.functions) do
    reader.functions[function_key(body.domain, body.name, body.overload)] = body
  end
  local graph = reader:graph(model.graph, { names = {}, depth = 0, attributes = {} })
  if next(reader.lacking) then
    fail_lacking(source, reader.lacking)
  end
  local metadata = {}
  for _, entry in ipairs(model.metadata) do
    metadata[entry.key or ""] = entry.value
  end
  return graph, reader.constants, metadata
end
