---Carries Lua values to another Lua state of this process, as a string and a list of tensors.
---
---Plain values go as they are. Each table, function and tensor becomes a numbered node, and `{ number }` stands
---for it, so that cycles and sharing survive. The bytecode in a payload comes from this process, never from a file.
local buffer = require("string.buffer")
local bytecode = require("tycho.support.bytecode")
local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")
local ty = require("tycho")

local serializer = {}

local standard = {}
for name in
  ([[_G _VERSION assert bit collectgarbage coroutine debug dofile error ffi gcinfo getfenv getmetatable io ipairs
  jit load loadfile loadstring math module newproxy next os package pairs pcall print rawequal rawget rawset require
  select setfenv setmetatable string table tonumber tostring type unpack xpcall]]):gmatch("%S+")
do
  standard[name] = true
end

local function is_native(value)
  local kind = type(value)
  return kind == "userdata" and not check.is_tensor(value)
    or kind == "function" and debug.getinfo(value, "S").what == "C"
end

---Users' modules may change their fields, so only those that cannot be copied go by name.
local function name_fields(names, name, module)
  local is_fixed = name:find("^tycho%f[.%z]") or (standard[name] and name ~= "package")
  for key, field in next, module do
    local has_identity = type(field) == "table" or type(field) == "function" or type(field) == "userdata"
    if has_identity and not names[field] and type(key) == "string" then
      local goes_by_name = name == "_G" and standard[key] or name ~= "_G" and (is_fixed or is_native(field))
      names[field] = goes_by_name and not check.is_tensor(field) and { name, key } or nil
    end
  end
end

---The way to each value that the other state can get with `require`.
---@return table<any, string[]>
function serializer.name_modules()
  local names = {}
  for name, module in pairs(package.loaded) do
    if type(module) == "table" or type(module) == "function" then
      names[module] = { name }
    end
  end
  for name, module in pairs(package.loaded) do
    if type(module) == "table" then
      name_fields(names, name, module)
    end
  end
  for key, operator in pairs(native.operators) do
    names[operator] = names[operator] or { "tycho.native", "operators", key }
  end
  return names
end

local Packer = {}
Packer.__index = Packer

local function spell(trail)
  return trail.parent and spell(trail.parent) .. trail.step:format(tostring(trail.key)) or trail.key
end

---What stands for `value`, which is reached from `parent` by `step` with `key`.
function Packer:refer(value, parent, step, key)
  local kind = type(value)
  if kind == "nil" or kind == "boolean" or kind == "number" or kind == "string" then
    return value
  elseif ffi.istype("int64_t", value) or ffi.istype("uint64_t", value) then
    return value
  elseif not self.references[value] then
    self.queue[#self.queue + 1] = { value = value, parent = parent, step = step, key = key }
    self.references[value] = { #self.queue }
  end
  return self.references[value]
end

function Packer:table_node(value, trail)
  local node =
    { keys = {}, items = {}, metatable = self:refer(debug.getmetatable(value), trail, " (%s)", "metatable") }
  local tree = package.loaded["tycho.nn.tree"] -- which alone knows that a table is a module
  node.module_fields = tree and self:refer(tree.fields[value], trail, " (%s)", "fields")
  for key, item in next, value do
    node.keys[#node.keys + 1] = self:refer(key, trail, " (%s)", "a key")
    node.items[#node.keys] = self:refer(item, trail, type(key) == "string" and ".%s" or "[%s]", key)
  end
  return node
end

function Packer:function_node(fn, trail)
  local node = { code = string.dump(fn), upvalues = {}, globals = {} }
  for i = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, i)
    local cell = tostring(debug.upvalueid(fn, i))
    node.upvalues[i] = { cell = cell, value = self:refer(value, trail, " -> variable '%s'", name) }
  end
  local environment = getfenv(fn)
  for name in pairs(bytecode.names(fn).globals) do
    if not standard[name] then
      local defined, value = pcall(function()
        return environment[name]
      end)
      if defined then
        node.globals[name] = self:refer(value, trail, " -> global '%s'", name)
      end
    end
  end
  return node
end

function Packer:node(trail)
  local value = trail.value
  if check.is_tensor(value) then
    self.tensors[#self.tensors + 1] = value
    local is_member = ty.is_parameter(value) or ty.is_buffer(value)
    return { tensor = #self.tensors, role = is_member and native.role(value) or nil }
  elseif self.names[value] then
    return { name = self.names[value] }
  elseif type(value) == "table" then
    return self:table_node(value, trail)
  elseif type(value) == "function" and not is_native(value) then
    return self:function_node(value, trail)
  end
  local kinds = { thread = "a coroutine", cdata = "FFI data", ["function"] = "a C function of no module" }
  check.fail(
    "data.Loader: %s is %s, which cannot go to another thread; make it inside the function, or use workers = 0",
    spell(trail),
    kinds[type(value)] or io.type(value) and "an open file" or "a userdata"
  )
end

---@param value table
---@param name string What to call the value in messages.
---@param names? table From `name_modules`, which takes longer than packing a small batch does.
---@return string, tycho.Tensor[]
function serializer.pack(value, name, names)
  names = names or serializer.name_modules()
  local packer = setmetatable({ names = names, references = {}, queue = {}, tensors = {} }, Packer)
  local nodes = {}
  packer:refer(value, nil, nil, name)
  while packer.queue[#nodes + 1] do
    nodes[#nodes + 1] = packer:node(packer.queue[#nodes + 1])
  end
  return buffer.encode(nodes), packer.tensors
end

local function find_by_name(name)
  local value = require(name[1])
  for i = 2, #name do
    value = value[name[i]]
  end
  if rawequal(value, nil) then
    error(("data.Loader: a worker's own copy of the module has no %s"):format(table.concat(name, ".")), 0)
  end
  return value
end

---Other workers hold the same tensor, so a role goes on a view of it.
local function with_role(x, role)
  return role == "parameter" and ty.parameter(x, false) or role == "buffer" and ty.buffer(x) or x
end

local function fill_function(fn, node, resolve, cells)
  for i, upvalue in ipairs(node.upvalues) do
    local shared = cells[upvalue.cell]
    if shared then
      debug.upvaluejoin(fn, i, shared.fn, shared.index)
    else
      debug.setupvalue(fn, i, resolve(upvalue.value))
      cells[upvalue.cell] = { fn = fn, index = i }
    end
  end
  for name, value in pairs(node.globals) do
    rawset(_G, name, resolve(value))
  end
end

---@param bytes string
---@param tensors tycho.Tensor[]
---@return any
function serializer.unpack(bytes, tensors)
  local nodes, made, cells = buffer.decode(bytes), {}, {} ---@cast nodes table[]
  local function resolve(value)
    return type(value) == "table" and made[value[1]] or value
  end
  for i, node in ipairs(nodes) do
    made[i] = node.tensor and with_role(tensors[node.tensor], node.role)
      or node.name and find_by_name(node.name)
      or node.code and assert(loadstring(node.code))
      or {}
  end
  for i, node in ipairs(nodes) do
    if node.code then
      fill_function(made[i], node, resolve, cells)
    elseif node.keys then
      if node.module_fields then
        require("tycho.nn.tree").fields[made[i]] = resolve(node.module_fields)
      end
      for k, key in ipairs(node.keys) do
        made[i][resolve(key)] = resolve(node.items[k])
      end
      debug.setmetatable(made[i], resolve(node.metatable))
    end
  end
  return made[1]
end

return serializer
