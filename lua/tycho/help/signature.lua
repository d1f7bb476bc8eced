---How operators and Lua functions are called, for `help`, editors and the reference page.
local check = require("tycho.check")

local signature = {}

---@class tycho.Parameter
---@field name string
---@field kind string As in the operator table.
---@field type string In LuaCATS.
---@field default? string As Lua source, counted from 1; "nil" if it may simply be left out.
---@field named_only boolean

local TYPES = {
  tensor = "tycho.Tensor",
  tensors = "tycho.Tensor[]",
  operand = "tycho.Tensor|number|boolean",
  number = "number|boolean",
  real = "number",
  reals = "number|number[]",
  bool = "boolean",
  text = "string",
  dtype = "tycho.Dtype",
  device = "string",
  generator = "tycho.Generator",
}
for kind in ("int dim newdim position"):gmatch("%a+") do
  TYPES[kind] = "integer"
end
for kind in ("ints shape dims positions"):gmatch("%a+") do
  TYPES[kind] = "integer|integer[]"
end

local COUNTED = { dim = true, newdim = true, dims = true, position = true, positions = true }

---@param kind string
---@param default string
---@return string
local function lua_default(kind, default)
  local number = tonumber(default)
  if default == "none" and not ("|" .. kind .. "|"):find("|none|") then
    return "nil"
  elseif number and COUNTED[kind] then
    return tostring(number < 0 and number or number + 1)
  elseif TYPES[kind] == "string" or kind == "dtype" or not TYPES[kind] then
    return ("%q"):format(default)
  end
  return (default:gsub("inf", "math.huge"))
end

---@param row { args: string }
---@return tycho.Parameter[]
function signature.parameters(row)
  local parameters, named_only = {}, false
  for item in row.args:gmatch("[^,]+") do
    local kind, name, default = item:match("^%s*(%S+)%s+([%w_]+)=?(%S*)")
    named_only = named_only or not kind
    if kind then
      parameters[#parameters + 1] = {
        name = name,
        kind = kind,
        type = TYPES[kind] or (kind:gsub("[^|]+", '"%0"')),
        default = default ~= "" and lua_default(kind, default) or nil,
        named_only = named_only,
      }
    end
  end
  return parameters
end

---@param value any
---@return string
local function literal(value)
  if type(value) == "table" then
    local items = {}
    for i, item in ipairs(value) do
      items[i] = tostring(item)
    end
    return items[1] and "{ " .. table.concat(items, ", ") .. " }" or "nil"
  end
  return type(value) == "string" and ("%q"):format(value)
    or type(value) == "function" and "nil"
    or tostring(value)
end

---The parameters of the `check.signature` reader that a function uses.
---@param fn function
---@return tycho.Parameter[]
local function read_by(fn)
  local parameters, named_only = {}, false
  for i = 1, debug.getinfo(fn, "u").nups do
    local reader = check.readers[select(2, debug.getupvalue(fn, i))]
    if reader then
      for name, optional in reader.signature:gmatch("([%w_*]+)(%??)") do
        named_only = named_only or name == "*"
        local default = optional == "?" and literal(reader.defaults[name]) or nil
        local parameter =
          { name = name, kind = "any", type = "any", default = default, named_only = named_only }
        parameters[#parameters + 1] = name ~= "*" and parameter or nil
      end
      break
    end
  end
  return parameters
end

---The parameters of a Lua function, without `self`.
---@param fn function
---@param notes tycho.Annotation Its comment, which says what is optional.
---@return tycho.Parameter[]
function signature.of_function(fn, notes)
  local optional, declared, info = {}, {}, debug.getinfo(fn, "u")
  for _, param in ipairs(notes.params) do
    optional[param.name:match("[^?]*")] = param.name:find("?", 1, true) and "nil" or false
  end
  for i = 1, info.nparams + 1 do
    local name = i <= info.nparams and debug.getlocal(fn, i) or "..."
    -- An undocumented `...` is only there to refuse a surplus.
    local wanted = name ~= "..." or info.isvararg and optional[name] ~= nil
    if wanted and name ~= "self" then
      local default = optional[name] or nil
      declared[#declared + 1] =
        { name = name, kind = "any", type = "any", default = default, named_only = false }
    end
  end
  -- A reader knows the defaults and options, but may be for only some of the arguments.
  local read = read_by(fn)
  if #read == 0 or #declared == 0 or declared[1].name == "..." or declared[1].name == read[1].name then
    return #read > 0 and read or declared
  elseif declared[#declared].name == "options" or declared[#declared].name == "..." then
    table.remove(declared)
    for _, parameter in ipairs(read) do
      parameter.named_only = true
      declared[#declared + 1] = parameter
    end
  end
  return declared
end

---Such as `ty.sum(x, dim?, keepdim = false, { dtype? })`.
---@param name string
---@param parameters { name: string, default?: string, named_only?: boolean }[]
---@return string
function signature.format(name, parameters)
  local positional, named = {}, {}
  for _, parameter in ipairs(parameters) do
    local suffix = parameter.default == "nil" and "?"
      or parameter.default and " = " .. parameter.default
      or ""
    table.insert(parameter.named_only and named or positional, parameter.name .. suffix)
  end
  positional[#positional + 1] = #named > 0 and "{ " .. table.concat(named, ", ") .. " }" or nil
  return ("%s(%s)"):format(name, table.concat(positional, ", "))
end

---The ways to call a row, such as "ty.exp", "F.relu" and "x:exp".
---@param row { name: string, functional: boolean, everywhere: boolean, internal: boolean, method: boolean }
---@return string[]
function signature.names(row)
  local names = {}
  if not row.internal then
    names[#names + 1] = not row.functional and "ty." .. row.name or nil
    names[#names + 1] = (row.functional or row.everywhere) and "F." .. row.name:match("[^.]*$") or nil
    names[#names + 1] = row.method and "x:" .. row.name or nil
  end
  return names
end

return signature
