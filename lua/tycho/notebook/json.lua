---JSON for Jupyter, with settings that no cell can change.
local cjson = require("cjson").new()
local native = require("tycho.native")

local json = {}

local REPLACEMENT = "\u{FFFD}"
-- Lua cannot tell an empty list from an empty object. These fields of the protocol are lists.
local EMPTY_LISTS = {}
for _, field in ipairs({ "help_links", "history", "matches", "payload", "traceback" }) do
  EMPTY_LISTS[field] = ('"%s":[]'):format(field)
end

local function mend_character(bytes)
  for length = 2, math.min(#bytes, 4) do
    if native.is_utf8(bytes:sub(1, length)) then
      return bytes:sub(1, length) .. REPLACEMENT:rep(#bytes - length)
    end
  end
  return REPLACEMENT:rep(#bytes)
end

---Bytes that are not UTF-8 become U+FFFD.
---@param value table
---@return string
function json.encode(value)
  local text = cjson.encode(value):gsub('"([%l_]+)":{}', EMPTY_LISTS)
  return native.is_utf8(text) and text or (text:gsub("[\128-\255][\128-\191]*", mend_character))
end

---@param text string
---@return table? object Without its nulls. Nothing if the text is no object.
function json.decode(text)
  local ok, object = pcall(cjson.decode, text)
  if ok and type(object) == "table" and object[1] == nil then
    for key, value in pairs(object) do
      if value == cjson.null then
        object[key] = nil
      end
    end
    return object
  end
end

return json
