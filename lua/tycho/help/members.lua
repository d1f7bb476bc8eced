---The names that a value answers to, for completion, `help`, editors and the reference page.
---
---A table that loads members on first use names them in its metatable's `lazy`: a list of tables whose keys they are.
local check = require("tycho.check")
local native = require("tycho.native")

local members = {}

---The fields of a tensor, which `meta/native.lua` describes.
---@return string[]
local function tensor_fields()
  local names = {}
  for i, field in ipairs(require("tycho.help.annotation").natives().Tensor.fields) do
    names[i] = field.name:match("[%w_]+")
  end
  return names
end

---@param value any
---@return boolean
function members.is_callable(value)
  local meta = debug.getmetatable(value)
  return type(value) == "function" or meta ~= nil and rawget(meta, "__call") ~= nil
end

---The string keys of a value, those that it inherits and those that load on first use, sorted. Nothing is loaded.
---@param value any
---@param methods? boolean Whether to give only what can follow a colon.
---@return string[]
function members.names(value, methods)
  local names, seen = {}, {}
  local function add(keys, functions_only)
    for key, member in next, keys do
      if type(key) == "string" and not seen[key] and (not functions_only or type(member) == "function") then
        names[#names + 1], seen[key] = key, true
      end
    end
  end
  if check.is_tensor(value) then
    if not methods then
      names = tensor_fields()
    end
    value = methods and native.tensor_methods or nil
  end
  while not rawequal(value, nil) and not seen[value] do
    seen[value] = true
    local meta = debug.getmetatable(value) or {}
    add(type(value) == "table" and value or {}, methods)
    for _, keys in ipairs(not methods and rawget(meta, "lazy") or {}) do
      add(keys)
    end
    value = rawget(meta, "__index")
    if type(value) == "function" then -- which computes some fields, while the methods are beside it
      for key, member in next, meta do
        add({ [key] = not tostring(key):find("^__") and member or nil }, true)
      end
      value = members.is_class(rawget(meta, "__metatable")) and meta.__metatable or nil -- or in its class
    end
  end
  table.sort(names)
  return names
end

---Whether a value is a table that makes objects and holds their methods.
---@param value any
---@return boolean
function members.is_class(value)
  return type(value) == "table" and rawequal(rawget(value, "__index"), value)
end

---@class tycho.PublicName
---@field name string Such as "ty.exp", "nn.Linear", "F.relu" or "x:sum".
---@field value any

---Everything that can be reached from `ty`, each table's members after it, and then a tensor's methods. It loads
---all of Tycho. The methods of classes are left out: `members.names(class, true)` gives them.
---@return tycho.PublicName[]
function members.public()
  local short = { ["ty.nn"] = "nn", ["ty.optim"] = "optim", ["ty.data"] = "data", ["nn.functional"] = "F" }
  local list, seen = {}, {}
  local function visit(prefix, owner)
    seen[owner] = true
    for _, key in ipairs(members.names(owner)) do
      local found, value = pcall(function()
        return owner[key]
      end)
      if found and key:sub(1, 1) ~= "_" and not rawequal(value, nil) then
        local name = prefix .. key
        list[#list + 1] = { name = name, value = value }
        if type(value) == "table" and not seen[value] and not members.is_class(value) then
          visit((short[name] or name) .. ".", value)
        end
      end
    end
  end
  visit("ty.", require("tycho"))
  visit("x:", native.tensor_methods)
  return list
end

return members
