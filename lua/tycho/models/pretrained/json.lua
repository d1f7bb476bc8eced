---Reads and writes `config.json` and its like. Lua cannot tell 1.0 from 1, `[]` from `{}` or `null` from nothing, and
---transformers can: so a file is written with the spellings of the text that it was read from.
local check = require("tycho.check")
local cjson = require("cjson.safe")
local ty = require("tycho")

local json = { null = cjson.null }

---One of a model's JSON files, with its nulls, and its text.
---@param source string
---@param file string
---@param options { revision?: string, optional?: boolean }
---@return table? fields
---@return string? text
---@return string? path
function json.read(source, file, options)
  local text, path = ty.hub.read_text(source, file, options)
  if not text then
    return nil
  end
  local fields, why = cjson.decode(text)
  if type(fields) ~= "table" or fields[1] ~= nil then
    check.fail("%s: not a JSON object (%s); delete it and fetch it again", path, why or "a list or a value")
  end
  return fields, text, path
end

---Calls `fn`, and puts the path of the file that it is reading before any error.
---@param path string
---@param fn function
---@param ... any
---@return any
function json.naming(path, fn, ...)
  local ok, result = pcall(fn, ...)
  if not ok then
    local line = check.user_line()
    check.fail("%s: %s", path, result:sub(1, #line) == line and result:sub(#line + 1) or result)
  end
  return result
end

local function number_text(value, spelling)
  if value % 1 == 0 and math.abs(value) < 2 ^ 53 then
    return (spelling == "float" and "%.1f" or "%.0f"):format(value)
  elseif value ~= value or math.abs(value) == math.huge then
    return value ~= value and "NaN" or value > 0 and "Infinity" or "-Infinity"
  end
  local short = ("%.15g"):format(value)
  return tonumber(short) == value and short or ("%.17g"):format(value)
end

local function encode(value, spelling, spellings, indent)
  if type(value) == "number" then
    return number_text(value, spelling)
  elseif type(value) ~= "table" then
    local text = cjson.encode(value)
    return text and text:gsub("\\/", "/") or check.fail("cannot write %s as JSON", check.describe(value))
  end
  local items, is_list = {}, value[0] == nil and (#value > 0 or next(value) == nil and spelling == "list")
  for key, item in (is_list and ipairs or pairs)(value) do
    local text = encode(item, is_list and spelling or spellings[key], spellings, indent .. "  ")
    items[#items + 1] = is_list and text or ("\n%s  %s: %s"):format(indent, encode(tostring(key)), text)
  end
  if is_list then
    return "[" .. table.concat(items, ", ") .. "]"
  end
  table.sort(items)
  return "{" .. table.concat(items, ",") .. (items[1] and "\n" .. indent or "") .. "}"
end

---@param fields table
---@param original? string The text that they were read from.
---@param declared? table<string, tycho.models.Setting>
---@return string
function json.encode(fields, original, declared)
  local whole, spellings = {}, {}
  for key, value in pairs(original and cjson.decode(original) or {}) do
    whole[key] = value == json.null and value or nil
  end
  for key in (original or ""):gmatch('"([%w_]+)"%s*:[%s%[]*%-?%d+[.eE]') do
    spellings[key] = "float"
  end
  for key in (original or ""):gmatch('"([%w_]+)"%s*:%s*%[%s*%]') do
    spellings[key] = "list"
  end
  for key, value in pairs(fields) do
    local setting = (declared or {})[key] or {}
    whole[key] = value == false and setting.nullable and json.null or value
    spellings[key] = setting.spelling or spellings[key]
  end
  return encode(whole, nil, spellings, "") .. "\n"
end

return json
