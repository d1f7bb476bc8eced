---Copies the caller's Lua values into a template's.
local json = require("cjson")
local limits = require("tycho.jinja.limits")
local values = require("tycho.jinja.values")

local inputs = {}

local function ranks(names)
  local rank = {}
  for name, position in names:gmatch("(%S+)()") do
    rank[name] = position
  end
  return rank
end

-- Lua's tables have no order, so the fields of messages and tools get the one that models were trained on.
local USUAL_ORDER = ranks(
  "role id type function name title description content arguments parameters properties items enum required"
)
-- Nor can they tell [] from {}. These fields hold objects.
local OBJECTS = ranks("arguments parameters properties items additionalProperties $defs definitions")

local function has_number_keys_only(source)
  for key in next, source do
    if type(key) ~= "number" then
      return false
    end
  end
  return true
end

local function ordered_keys(source, order)
  local keys, rank = {}, order and {} or USUAL_ORDER
  for position, key in ipairs(order or {}) do
    rank[key] = rank[key] or position
  end
  for key in next, source do
    keys[#keys + 1] = type(key) == "string" and key
      or limits.fail("a table with named entries also has the key %s", tostring(key))
  end
  table.sort(keys, function(a, b)
    local x, y = rank[a] or math.huge, rank[b] or math.huge
    return x < y or x == y and a < b
  end)
  return keys
end

---@param source any
---@param name string The field that holds it.
---@param order? string[] Keys that come first.
---@return any
function inputs.convert(source, name, order)
  local kind = type(source)
  limits.allow_for_input(kind == "string" and #source + 16 or 16)
  if kind == "string" or kind == "boolean" then
    return source
  elseif kind == "number" then
    return source % 1 == 0 and math.abs(source) <= 2 ^ 53 and values.integer(source) or values.float(source)
  elseif rawequal(source, json.null) then
    return values.none
  elseif kind ~= "table" then
    limits.fail("%s holds a %s; a template takes only text, numbers, booleans and tables", name, kind)
  end

  local hints = type(getmetatable(source)) == "table" and getmetatable(source) or {}
  local function convert_item(key, label)
    local item = rawget(source, key)
    if item == nil then
      limits.fail("%s is a list with a hole at %d", name, key)
    elseif hints.__jsonfloats and hints.__jsonfloats[key] and type(item) == "number" then
      return values.float(item)
    end
    local required = key == "properties" and rawget(source, "required")
    return inputs.convert(item, label, type(required) == "table" and required or nil)
  end
  limits.enter()
  local is_object = hints.__jsontype == "object" or not hints.__jsontype and OBJECTS[name]
  if next(source) == nil and is_object or not has_number_keys_only(source) then
    local dict = values.dict()
    for _, key in ipairs(ordered_keys(source, hints.__jsonorder or order)) do
      values.put(dict, key, convert_item(key, key))
    end
    return limits.leave(dict)
  end
  local list = values.list({})
  for _ in next, source do
    list[#list + 1] = convert_item(#list + 1, "an item of " .. name)
  end
  return limits.leave(list)
end

return inputs
