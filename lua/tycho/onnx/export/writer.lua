---Writes a graph of symbols as an ONNX file.
local messages = require("tycho.onnx.messages")
local native = require("tycho.native")
local output = require("tycho.files.output")
local ty = require("tycho")

local OPSET, IR_VERSION = 18, 8
local LARGEST_INLINE = 2 ^ 31 - 2 ^ 26 -- protobuf stops at 2 GiB, and the graph needs room too
local PAGE = 4096

local is_float = {}
for name in ("alpha beta bias epsilon gamma cubic_coeff_a"):gmatch("%S+") do
  is_float[name] = true
end

local kind_numbers = {}
for number, kind in ipairs(messages.attribute_kinds) do
  kind_numbers[kind] = number
end

local function attribute_message(name, value)
  value = (name == "to" or name == "dtype") and messages.type_numbers[value] or value
  local item = type(value) == "table" and value[1] or value
  local kind = type(item) == "string" and "text" or is_float[name] and "float" or "int"
  kind = type(value) == "table" and kind .. "s" or kind
  return { name = name, type = kind_numbers[kind], [kind] = value }
end

local Writer = {}
Writer.__index = Writer

function Writer:new_name(stem)
  local name = stem
  while self.taken[name] do
    self.count = self.count + 1
    name = ("%s_%d"):format(stem, self.count)
  end
  self.taken[name] = true
  return name
end

local function small_constant(value)
  local numbers, words = {}, { value.dtype, table.concat(value.shape, ",") }
  for i, number in ipairs(value.numbers) do
    numbers[i] = number == true and 1 or number or 0
    words[i + 2] = type(numbers[i]) == "number" and ("%a"):format(numbers[i]) or tostring(numbers[i])
  end
  return numbers, table.concat(words, " ")
end

function Writer:add_constant(value)
  local x, key = value.tensor, value
  if not x then
    local numbers
    numbers, key = small_constant(value)
    x = ty.tensor(numbers, { dtype = value.dtype:find("int") and "int64" or "float64" })
      :to(value.dtype)
      :reshape(value.shape)
  end
  if not self.names[key] then
    self.names[key] = self:new_name(value.name or "constant")
    if value.tensor then
      self.initializers[#self.initializers + 1] = messages.of_tensor(x:to(value.dtype), self.names[key])
    else -- as a node, since an initializer would be taken for a weight
      local attribute = { name = "value", type = kind_numbers.tensor, tensor = messages.of_tensor(x) }
      self.nodes[#self.nodes + 1] =
        { op_type = "Constant", outputs = { self.names[key] }, attributes = { attribute } }
    end
  end
  self.names[value] = self.names[key]
end

function Writer:add_node(node)
  local message = {
    op_type = node.type,
    name = self:new_name(node.name or node.type),
    inputs = {},
    outputs = {},
    attributes = {},
  }
  for i, input in ipairs(node.inputs) do
    if input and not self.names[input] then
      if input.node then -- arithmetic on open sizes, made after the trace
        self:add_node(input.node)
      else
        self:add_constant(input)
      end
    end
    message.inputs[i] = self.names[input] or ""
  end
  for i, value in ipairs(node.outputs) do
    self.names[value] = self.names[value] or self:new_name(node.type:lower())
    message.outputs[i] = self.names[value]
  end
  for name, value in pairs(node.attributes) do
    message.attributes[#message.attributes + 1] = attribute_message(name, value)
  end
  table.sort(message.attributes, function(a, b)
    return a.name < b.name
  end)
  self.nodes[#self.nodes + 1] = message
end

function Writer:declare(ends)
  local list = {}
  for i, declared in ipairs(ends) do
    local dims = {}
    for d, size in ipairs(declared.shape) do
      dims[d] =
        { [type(size) == "number" and "size" or "name"] = size or ("%s_size%d"):format(declared.name, d) }
    end
    self.names[declared.value], self.taken[declared.name] = declared.name, true
    local tensor = { data_type = messages.type_numbers[declared.value.dtype], shape = { dims = dims } }
    list[i] = { name = declared.name, type = { tensor = tensor } }
  end
  return list
end

local function byte_count(tensor)
  return tensor.raw_data:numel() * tensor.raw_data:element_size()
end

-- Points the large initializers at a file of their own, and returns its pieces.
local function move_outside(path, initializers)
  local pieces, offset = {}, 0
  for _, tensor in ipairs(initializers) do
    local length = byte_count(tensor)
    if length >= 1024 then
      tensor.location, tensor.external =
        1, {
          { key = "location", value = path:match("[^/]*$") },
          { key = "offset", value = ("%.0f"):format(offset) },
          { key = "length", value = ("%.0f"):format(length) },
        }
      pieces[#pieces + 1], pieces[#pieces + 2] = tensor.raw_data, ("\0"):rep(-length % PAGE)
      tensor.raw_data, offset = nil, offset + length + -length % PAGE
    end
  end
  return pieces
end

---@class tycho.onnx.End An input or output of the file.
---@field name string
---@field value tycho.onnx.Symbol
---@field shape (integer|string|false)[]

---@param path string
---@param graph { name: string, nodes: table[], inputs: tycho.onnx.End[], outputs: tycho.onnx.End[] }
---@param external_data? boolean By default, only for weights that one file cannot hold.
return function(path, graph, external_data)
  local self = setmetatable({ names = {}, taken = {}, count = 0, nodes = {}, initializers = {} }, Writer)
  local inputs, outputs = self:declare(graph.inputs), self:declare(graph.outputs)
  for _, node in ipairs(graph.nodes) do
    self:add_node(node)
  end
  local bytes = 0
  for _, tensor in ipairs(self.initializers) do
    bytes = bytes + byte_count(tensor)
  end
  local weights = (external_data or bytes > LARGEST_INLINE)
    and move_outside(path .. ".data", self.initializers)
  local model = {
    ir_version = IR_VERSION,
    producer_name = "Tycho",
    producer_version = ty.version,
    opsets = { { domain = "", version = OPSET } },
    graph = {
      name = graph.name,
      nodes = self.nodes,
      initializers = self.initializers,
      inputs = inputs,
      outputs = outputs,
    },
  }
  -- Neither earlier file is replaced until both new ones are written, or a graph could get another's weights.
  local pending = { native.encode_onnx("Model", model) }
  native.write_file(path, function()
    if weights and not pending[1] then
      output.write(path .. ".data", weights)
    end
    return table.remove(pending)
  end)
end
