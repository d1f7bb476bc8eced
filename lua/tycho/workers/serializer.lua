---Carries Lua values to another Lua state of this process, as a string and a list of tensors.
---
---Plain values go as they are. Each table, function and tensor becomes a numbered node, and `{ number }` stands
---for it, so that cycles and sharing survive. The bytecode in a payload comes from this process, never from a file.
---
---A program's own module is loaded in the other state, and then given the fields that it has here. What it holds
---that cannot be copied, such as FFI data, is looked up at the same place in the other state's module.
local buffer = require("string.buffer")
local bytecode = require("tycho.support.bytecode")
local check = require("tycho.check")
local class = require("tycho.support.class")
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

local libraries = { [ty] = true, [native.functional] = true, [native.tensor_methods] = true }
for _, library in ipairs({ coroutine, io, math, os, string, table }) do
  libraries[library] = true
end

local is_plain = { boolean = true, number = true, string = true }

local function is_native(value)
  local kind = type(value)
  return kind == "userdata" and not check.is_tensor(value) and not class.fields(value)
    or kind == "function" and debug.getinfo(value, "S").what == "C"
end

---Whether a module is the same in every state: Tycho's or LuaJIT's.
local function is_fixed(name)
  local root = name:match("^[^.]*")
  return root == "tycho" or standard[root] and root ~= "_G"
end

local function is_users_function(value)
  local info = type(value) == "function" and debug.getinfo(value, "S")
  return info and info.linedefined >= 0 and not check.is_own_source(info.source)
end

---Users' modules may change their fields, so only those that cannot be copied go by name.
local function name_fields(names, name, module)
  local has_fixed_fields = is_fixed(name) and name ~= "package"
  for key, field in next, module do
    local has_identity = type(field) == "table" or type(field) == "function" or type(field) == "userdata"
    if has_identity and not names[field] and type(key) == "string" then
      local goes_by_name = name == "_G" and standard[key]
        or name ~= "_G" and (has_fixed_fields and not is_users_function(field) or is_native(field))
      names[field] = goes_by_name and not check.is_tensor(field) and { name, key } or nil
    end
  end
end

---The way to each value that the other state can get with `require`.
---@return table<any, string[]>
local function name_modules()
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

local known_names, known_count

---That takes longer than packing a small batch does, so its result serves until another module is loaded.
local function cached_names()
  local count = 0
  for _ in pairs(package.loaded) do
    count = count + 1
  end
  if count ~= known_count then
    known_names, known_count = setmetatable(name_modules(), { __mode = "k" }), count
  end
  return known_names
end

local function compiled_module(value)
  local tree = package.loaded["tycho.nn.tree"]
  return tree and tree.compiled_module(value)
end

local Packer = {}
Packer.__index = Packer

local steps = {
  field = ".%s",
  item = "[%s]",
  upvalue = " -> variable '%s'",
  global = " -> global '%s'",
  metatable = " (metatable)",
  key = " (a key)",
  fields = "",
  module = " -> module '%s'",
}

local function spell(trail)
  return trail.parent and spell(trail.parent) .. steps[trail.step]:format(tostring(trail.key)) or trail.key
end

---The way to a value from the nearest module that holds it, or nil.
local function path_from_module(trail)
  local path = not trail.module and trail.parent and path_from_module(trail.parent)
  if path then
    local key = trail.index or trail.key
    path[#path + 1] = { step = trail.step, key = (type(key) == "string" or type(key) == "number") and key }
  end
  return path or trail.module and { module = trail.module } or nil
end

---What stands for `value`, which is reached from `parent` by `step` with `key`.
function Packer:refer(value, parent, step, key, index)
  local kind = type(value)
  if kind == "nil" or kind == "boolean" or kind == "number" then
    return value
  elseif kind == "string" then
    self.strings[value] = true
    return value
  elseif ffi.istype("int64_t", value) or ffi.istype("uint64_t", value) or ffi.istype("complex", value) then
    return value
  elseif not self.references[value] then
    local sent, stand_in = value, rawget(debug.getmetatable(value) or {}, "__stand_in")
    if stand_in and not compiled_module(value) then -- the value holds recordings or caches that only this thread may use
      sent = stand_in(value)
      if not sent then
        return false
      end
    end
    self.queue[#self.queue + 1] = { value = sent, parent = parent, step = step, key = key, index = index }
    self.references[value] = { #self.queue }
  end
  return self.references[value]
end

function Packer:table_node(value, trail)
  local node = { keys = {}, items = {} }
  node.metatable = trail.module ~= "_G" and self:refer(debug.getmetatable(value), trail, "metatable") or nil
  local tree = package.loaded["tycho.nn.tree"] -- which alone knows that a table is a module
  node.module_fields = tree and self:refer(tree.fields[value], trail, "fields")
  for key, item in next, value do
    if not (trail.module == "_G" and standard[key]) then
      node.keys[#node.keys + 1] = self:refer(key, trail, "key")
      node.items[#node.keys] = self:refer(item, trail, type(key) == "string" and "field" or "item", key)
    end
  end
  return node
end

function Packer:function_node(fn, trail)
  local node, used = { code = string.dump(fn), upvalues = {}, globals = {} }, bytecode.names(fn)
  for i = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, i)
    local cell = tostring(debug.upvalueid(fn, i))
    node.upvalues[i] = { cell = cell, value = self:refer(value, trail, "upvalue", name, i) }
    self.uses_require = self.uses_require or rawequal(value, require)
  end
  self.uses_require = self.uses_require or used.globals.require or used.globals.package
  for text in pairs(used.strings) do
    self.strings[text] = true
  end
  node.keeps_globals = self.root.modules_by_name
  local environment = getfenv(fn)
  local is_in_module = environment ~= _G and self:own_module(environment) -- as `module(...)` makes
  node.environment = is_in_module and self:refer(environment, trail, "module", is_in_module) or nil
  for name in pairs(used.globals) do
    if name == "_G" or not standard[name] and not (is_in_module and rawget(environment, name) ~= nil) then
      local defined, value = pcall(function()
        return environment[name]
      end)
      if defined then
        node.globals[name] = self:refer(value, trail, "global", name)
      end
    end
  end
  return node
end

---The name of a module whose present fields must go along.
function Packer:own_module(value)
  local name = self.copies_modules and self.names[value]
  return name and #name == 1 and not is_fixed(name[1]) and not is_native(value) and name[1] or nil
end

function Packer:node(trail)
  local value = trail.value
  trail.module = self:own_module(value)
  if check.is_tensor(value) and not native.is_freed(value) then
    self.tensors[#self.tensors + 1] = value
    local is_member = ty.is_parameter(value) or ty.is_buffer(value)
    local requires_grad = value.requires_grad and value.is_leaf or nil
    return {
      tensor = #self.tensors,
      role = is_member and native.role(value) or nil,
      requires_grad = requires_grad,
    }
  elseif self.names[value] and not trail.module then
    return { name = self.names[value] }
  elseif compiled_module(value) then
    return { compiled = self:refer(compiled_module(value), trail, "fields") }
  elseif class.fields(value) then
    return { object = self:refer(class.fields(value), trail, "fields") }
  elseif type(value) == "table" or type(value) == "function" and not is_native(value) then
    local node = (type(value) == "table" and self.table_node or self.function_node)(self, value, trail)
    node.module = trail.module
    return node
  elseif native.share(value) then -- part of a tokenizer
    self.tensors[#self.tensors + 1] = native.share(value)
    return { shared = #self.tensors }
  elseif path_from_module(trail) then
    return { path = path_from_module(trail) }
  end
  local kinds = { thread = "a coroutine", cdata = "FFI data", ["function"] = "a C function of no module" }
  check.fail(
    "%s: %s is %s, which cannot go to another thread; make it inside the function%s",
    self.root.owner,
    spell(trail),
    kinds[type(value)]
      or check.is_tensor(value) and "a freed tensor"
      or io.type(value) and "an open file"
      or "a userdata",
    self.root.remedy and ", or " .. self.root.remedy or ""
  )
end

---Adds the modules that a function may `require` as it runs: those whose name, or folder, is a string in reach.
function Packer:add_required_modules()
  for name, module in pairs(self.uses_require and package.loaded or {}) do
    if self:own_module(module) and (self.strings[name] or self.strings[name:match("^.*%.") or name]) then
      self:refer(module, self.queue[1], "module", name)
    end
  end
end

---Adds what the program has put in Lua's libraries and Tycho's tables, as far as the code in reach names it.
---A function in a layer's class counts in any case, since Tycho's own code may call it.
function Packer:add_patches()
  local Module = package.loaded["tycho.nn.module"]
  for holder, name in pairs(self.copies_modules and self.names or {}) do
    local is_class = Module and Module.is_class(holder) and is_fixed(name[1])
    for key, item in pairs((is_class or libraries[holder]) and holder or {}) do
      local is_named = self.strings[key]
      if is_named and is_plain[type(item)] or (is_named or is_class) and is_users_function(item) then
        local trail = { key = table.concat(name, ".") }
        self.patches[("%p %s"):format(holder, tostring(key))] =
          { self:refer(holder, trail, "fields"), key, self:refer(item, trail, "field", key) }
      end
    end
  end
end

---@class tycho.workers.Root What is packed.
---@field owner string Starts each message.
---@field name string What messages call the value.
---@field remedy? string What else helps when a part cannot be copied.
---@field modules_by_name? boolean Whether the other state keeps its modules and globals as they are.

---@param value table
---@param root tycho.workers.Root
---@return string, tycho.Tensor[]
function serializer.pack(value, root)
  local packer = setmetatable(
    { root = root, references = {}, queue = {}, tensors = {}, strings = {}, patches = {} },
    Packer
  )
  packer.copies_modules = not root.modules_by_name
  packer.names = packer.copies_modules and name_modules() or cached_names()
  local nodes = {}
  packer:refer(value, nil, nil, root.name)
  while packer.queue[#nodes + 1] do
    nodes[#nodes + 1] = packer:node(packer.queue[#nodes + 1])
    if #nodes == #packer.queue then
      packer:add_required_modules()
      packer:add_patches()
    end
  end
  nodes[1].patches = packer.patches
  return buffer.encode(nodes), packer.tensors
end

local function find_by_name(name)
  local value = require(name[1])
  for i = 2, #name do
    value = value[name[i]]
  end
  if rawequal(value, nil) then
    error(("the other thread's own copy of the module has no %s"):format(table.concat(name, ".")), 0)
  end
  return value
end

---A module that has no file starts empty if it cannot be loaded here: it may be in `package.loaded` alone, or use its
---host's globals.
local function load_module(name)
  local ok, module = pcall(require, name)
  if not ok and package.searchpath(name, package.path) then
    error(module, 0)
  end
  return ok and module or {}
end

---Nil where the module, freshly loaded, has nothing yet.
local function find_by_path(path)
  local value = load_module(path.module)
  for _, hop in ipairs(path) do
    if hop.step == "metatable" then
      value = debug.getmetatable(value)
    elseif hop.step == "fields" then
      value = class.fields(value)
    elseif type(value) == "function" and hop.step == "upvalue" then
      value = select(2, debug.getupvalue(value, hop.key))
    else
      local holder = type(value) == "function" and getfenv(value) or value
      value = type(holder) == "table" and hop.key and rawget(holder, hop.key) or nil
    end
  end
  return value
end

---Other workers hold the same tensor, so a role goes on a view of it.
local function with_role(x, node)
  if node.role == "parameter" then
    return ty.parameter(x, node.requires_grad or false)
  end
  x = node.role == "buffer" and ty.buffer(x) or x
  return node.requires_grad and x:detach():requires_grad_() or x
end

local function create(node, tensors)
  if node.path then
    return find_by_path(node.path)
  end
  local loaded = node.module and load_module(node.module)
  return node.tensor and with_role(tensors[node.tensor], node)
    or node.shared and native.from_shared(tensors[node.shared])
    or node.name and find_by_name(node.name)
    or node.code and assert(loadstring(node.code))
    or node.object and newproxy(true)
    or type(loaded) == "table" and loaded
    or {}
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
    if not node.keeps_globals or rawequal(rawget(_G, name), nil) then
      rawset(_G, name, resolve(value))
    end
  end
  setfenv(fn, resolve(node.environment) or _G)
end

local function fill_table(t, node, resolve)
  if node.module_fields then
    require("tycho.nn.tree").fields[t] = resolve(node.module_fields)
  end
  for key in next, t ~= _G and t or {} do
    rawset(t, key, nil)
  end
  for k, key in ipairs(node.keys) do
    if not rawequal(resolve(key), nil) then
      rawset(t, resolve(key), resolve(node.items[k]))
    end
  end
  debug.setmetatable(t, resolve(node.metatable))
end

---The table that others already refer to becomes the compiled module.
local function fill_compiled(t, module)
  local compiled = ty.compile(module)
  for key, field in next, compiled do
    t[key] = field
  end
  setmetatable(t, getmetatable(compiled))
end

---@param bytes string
---@param tensors tycho.Tensor[]
---@return any
function serializer.unpack(bytes, tensors)
  local nodes, made, cells = buffer.decode(bytes), {}, {} ---@cast nodes table[]
  local function resolve(value)
    if type(value) == "table" then
      return made[value[1]]
    end
    return value
  end
  for i, node in ipairs(nodes) do
    made[i] = create(node, tensors)
  end
  for i, node in ipairs(nodes) do
    if node.code then
      fill_function(made[i], node, resolve, cells)
    elseif node.keys then
      fill_table(made[i], node, resolve)
    end
    if node.module then
      package.loaded[node.module] = made[i]
    end
  end
  for i, node in ipairs(nodes) do
    if node.object then
      class.bind(made[i], resolve(node.object))
    elseif node.compiled then
      fill_compiled(made[i], resolve(node.compiled))
    end
  end
  for _, patch in pairs(nodes[1].patches) do
    rawset(resolve(patch[1]), patch[2], resolve(patch[3]))
  end
  return made[1]
end

return serializer
