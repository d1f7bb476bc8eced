---Finds the modules, parameters and buffers that a module holds. Nothing is registered ahead of time but the
---order of its fields, so replacing a field or appending to a list needs no notice.
local check = require("tycho.check")
local ty = require("tycho")

local tree = {}

---Each module's field names, in order of first assignment. A name is also a key, whose value says whether
---the field belongs in `state_dict`.
---@type table<table, table>
tree.fields = setmetatable({}, { __mode = "k" })

---@param value any
---@return boolean
function tree.is_module(value)
  return tree.fields[value] ~= nil
end

---The module that `ty.compile` was given, if the value is what it returned for one.
---@param value any
---@return table?
function tree.compiled_module(value)
  local class = type(value) == "table" and getmetatable(value)
  local fn = type(class) == "table" and rawget(class, "__noun") == "compiled" and value._compiled
  return tree.is_module(fn) and fn or nil
end

---For each module, and each plain table in one: "parameter" or "buffer" under the keys that were last seen to hold
---one. Lua gives no notice when a field is overwritten, so this is how a plain tensor in such a place is found.
---@type table<table, table<any, string>>
tree.roles = setmetatable({}, { __mode = "k" })

local seen_parameters = setmetatable({}, { __mode = "k" })

---The module that a value is or, if it is compiled, stands for.
---@param value any
---@return any module Or nil.
function tree.module_of(value)
  return tree.is_module(value) and value or tree.compiled_module(value)
end

---The same, where anything else is an error.
---@param value any
---@param what? string The argument's name.
---@return any module
function tree.checked_module(value, what)
  local module = tree.module_of(value)
  check.that(module or not what, what --[[@as string]], "a module", value)
  return module or check.fail("expected a module, got %s", check.describe(value))
end

---@class tycho.nn.Member
---@field name string As in `state_dict`: "h.0.weight".
---@field path string As in Lua: ".h[1].weight".
---@field value any
---@field kind "module"|"parameter"|"buffer"
---@field holder table The module, or the plain table in one, that has it under `key`.
---@field key string|integer

local function kind_of(value)
  if check.is_tensor(value) then
    return ty.is_parameter(value) and "parameter" or ty.is_buffer(value) and "buffer" or nil
  elseif type(value) == "table" then
    return tree.module_of(value) and "module" or not getmetatable(value) and "table" or nil
  end
end

local none = {}

-- Names first, then positions. A plain table has no order of assignment, so its names are sorted.
local function keys_of(holder)
  local names, positions, roles = {}, {}, tree.roles[holder] or none
  for i, name in ipairs(tree.fields[holder] or {}) do
    names[i] = name
  end
  local plain = not tree.is_module(holder)
  for key in next, plain and roles or none do -- a module hears of it when an emptied field is set again
    roles[key] = not rawequal(rawget(holder, key), nil) and roles[key] or nil
  end
  for key, value in next, holder do
    local list = type(key) == "number" and positions or plain and type(key) == "string" and names
    if list and (roles[key] or kind_of(value)) then
      list[#list + 1] = key
    end
  end
  if plain then
    table.sort(names)
  end
  table.sort(positions)
  for _, position in ipairs(positions) do
    names[#names + 1] = position
  end
  return names
end
jit.off(keys_of) -- Debian 12's LuaJIT can miscompile `next`

---Notes what a place holds from now on, whatever it held before.
---@param holder table
---@param key any
---@param value any
---@return string? kind
function tree.note_role(holder, key, value)
  local kind, roles = kind_of(value), tree.roles[holder]
  local role = (kind == "parameter" or kind == "buffer") and kind or nil
  if role or roles then
    roles = roles or {}
    tree.roles[holder], roles[key] = roles, role
  end
  if role == "parameter" then
    seen_parameters[value] = true
  end
  return kind
end

-- As in PyTorch, a plain tensor may replace a buffer, and is then one, but may not replace a parameter.
local function kind_at(holder, key, value, path)
  local role = tree.roles[holder] and tree.roles[holder][key]
  if role == "parameter" and seen_parameters[value] then
    return role
  elseif not role or not check.is_tensor(value) or kind_of(value) then
    return tree.note_role(holder, key, value)
  elseif role == "parameter" then
    check.fail(
      "a plain tensor has replaced the parameter model%s, and would be neither trained nor saved; assign "
        .. "ty.parameter(t), write into the parameter with .data = t, or set the field to nil first",
      (type(key) == "number" and "%s[%s]" or "%s.%s"):format(path, key)
    )
  end
  return role
end

local function gather(holder, name, path, members, open)
  open[holder] = true
  for _, key in ipairs(keys_of(holder)) do
    local value = rawget(holder, key)
    local kind = kind_at(holder, key, value, path)
    if kind and not open[value] then
      local counted = type(key) == "number"
      local inner_name = name .. (counted and key - 1 or key)
      local inner_path = (counted and "%s[%s]" or "%s.%s"):format(path, key)
      if kind == "table" then
        gather(value, inner_name .. ".", inner_path, members, open)
      else
        members[#members + 1] =
          { name = inner_name, path = inner_path, value = value, kind = kind, holder = holder, key = key }
      end
    end
  end
  open[holder] = nil
  return members
end

local function note_held(module, held)
  held[module] = true
  for _, member in ipairs(gather(module, "", "", {}, {})) do
    if tree.is_module(member.value) and not held[member.value] then
      note_held(member.value, held)
    end
  end
  return held
end

-- A compiled module stands for that module, unless it is only a faster way to one that is held anyway.
local function members_of(module, name, path, open)
  local members, held = {}, nil
  for _, member in ipairs(gather(module, name, path, {}, open)) do
    local inner = member.kind == "module" and tree.compiled_module(member.value)
    held = held or inner and note_held(module, {})
    if not (inner and (held[inner] or open[inner])) then
      members[#members + 1], member.value = member, inner or member.value
    end
  end
  return members
end

---What `module` holds itself, in fields or in plain tables in fields.
---@param module table
---@return tycho.nn.Member[]
function tree.members(module)
  return members_of(tree.checked_module(module), "", "", {})
end

---Fails if a plain tensor has replaced one of the module's own parameters. It is cheap enough for every call.
---@param module table
function tree.check_parameters(module)
  local roles, names = tree.roles[module], tree.fields[module]
  for i = 1, roles and #names or 0 do
    local name = names[i]
    if roles[name] == "parameter" and not seen_parameters[rawget(module, name)] then
      kind_at(module, name, rawget(module, name), "")
    end
  end
end

---Puts a plain tensor, or its own again, in the place of a parameter or buffer.
---@param member tycho.nn.Member
---@param x tycho.Tensor
function tree.substitute(member, x)
  seen_parameters[x] = seen_parameters[x] or member.kind == "parameter" or nil
  rawset(member.holder, member.key, x)
  tree.roles[member.holder][member.key] = member.kind
end

local function descend(node, list, open)
  list[#list + 1] = node
  local members = members_of(node.value, node.name == "" and "" or node.name .. ".", node.path, open)
  for _, member in ipairs(members) do
    if member.kind ~= "module" then
      list[#list + 1] = member
    end
  end
  open[node.value] = true -- a child may refer back to it
  for _, member in ipairs(members) do
    if member.kind == "module" then
      descend(member, list, open)
    end
  end
  open[node.value] = nil
  return list
end

---`module` and everything below it, in PyTorch's order. What is shared comes once for each of its names.
---@param module table
---@return tycho.nn.Member[]
function tree.all(module)
  return descend({ name = "", path = "", value = tree.checked_module(module), kind = "module" }, {}, {})
end

---The members of one kind, each under its first name only.
---@param members tycho.nn.Member[]
---@param kind string
---@return tycho.nn.Member[]
function tree.distinct(members, kind)
  local list, seen = {}, {}
  for _, member in ipairs(members) do
    if member.kind == kind and not seen[member.value] then
      list[#list + 1], seen[member.value] = member, true
    end
  end
  return list
end

return tree
