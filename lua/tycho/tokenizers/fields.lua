---Reads the fields of decoded JSON, and refuses those of the wrong kind.
local check = require("tycho.check")
local json = require("cjson.safe")

local fields = {}

local MAX_DEPTH = 16

---A field, or `default` if it is absent or null.
---@param part table
---@param name string|integer
---@param kind "string"|"number"|"boolean"|"table"
---@param default? any
---@return any
function fields.optional(part, name, kind, default)
  local value = part[name]
  if value == nil or value == json.null then
    return default
  elseif type(value) ~= kind then
    local wanted = kind == "table" and "a list or an object" or "a " .. kind
    check.that(false, type(name) == "string" and name or "entry " .. name, wanted, value)
  end
  return value
end

---@param part table
---@param name string|integer
---@param kind "string"|"number"|"boolean"|"table"
---@return any
function fields.required(part, name, kind)
  local value = fields.optional(part, name, kind)
  if value == nil then
    check.fail("%s is missing", type(name) == "string" and name or "entry " .. name)
  end
  return value
end

---@param part table
---@param name string|integer
---@param default? integer Without one, the field is required.
---@return integer
function fields.natural(part, name, default)
  local value = default and fields.optional(part, name, "number", default)
    or fields.required(part, name, "number")
  check.natural(tostring(name), value)
  return value
end

---The parts of one stage of tokenizer.json in order, with each "Sequence" opened.
---@param description table
---@param stage string Such as "normalizer".
---@param list string What a "Sequence" of that stage calls its list.
---@param known table<string, any> Parts of another type are refused.
---@return table[]
function fields.parts(description, stage, list, known)
  local parts = {}
  local function add(part, depth)
    local kind = fields.optional(part, "type", "string")
    if kind == "Sequence" and depth < MAX_DEPTH then
      local inner = fields.required(part, list, "table")
      for i = 1, #inner do
        add(fields.required(inner, i, "table"), depth + 1)
      end
    elseif known[kind] then
      parts[#parts + 1] = part
    else
      check.fail("the %s %s is not supported", stage, kind and check.describe(kind) or "with no type")
    end
  end
  local whole = fields.optional(description, stage, "table")
  if whole then
    add(whole, 1)
  end
  return parts
end

return fields
