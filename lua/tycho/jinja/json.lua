---JSON in which the order of keys counts, since it reaches the prompt: Python's `json.dumps`, and a reader.
local cjson = require("cjson.safe")
local limits = require("tycho.jinja.limits")
local lpeg = require("lpeg")
local strings = require("tycho.jinja.strings")
local values = require("tycho.jinja.values")

local json = {}

local ESCAPES = {
  ['"'] = '\\"',
  ["\\"] = "\\\\",
  ["\n"] = "\\n",
  ["\r"] = "\\r",
  ["\t"] = "\\t",
  ["\b"] = "\\b",
  ["\f"] = "\\f",
}
local WORDS =
  { True = "true", False = "false", None = "null", nan = "NaN", inf = "Infinity", ["-inf"] = "-Infinity" }

local function escape(character)
  local code = strings.code_of(character)
  if code >= 0x10000 then
    return ("\\u%04x\\u%04x"):format(0xd7c0 + math.floor(code / 0x400), 0xdc00 + code % 0x400)
  end
  return ESCAPES[character] or ("\\u%04x"):format(code)
end

local function quote(text, style)
  local special = style.ensure_ascii and '[%c"\\\194-\244][\128-\191]*' or '[%z\1-\31"\\]'
  return '"' .. strings.map(text, special, escape) .. '"'
end

local function scalar(value)
  if not (values.number(value) or value == values.none) then
    values.refuse(value, "cannot be written as JSON")
  end
  local text = values.text(value)
  return WORDS[text] or text
end

---@class tycho.jinja.JsonStyle
---@field comma string
---@field colon string
---@field indent? string
---@field ensure_ascii? boolean
---@field sort_keys? boolean

---@param value any A template's value.
---@param style tycho.jinja.JsonStyle
---@param margin? string The line break and indentation of this level.
---@return string
function json.encode(value, style, margin)
  local kind = values.kind(value)
  if kind ~= "dict" and kind ~= "list" and kind ~= "tuple" then
    return kind == "string" and quote(value, style) or scalar(value)
  end
  limits.enter()
  margin = margin or style.indent and "\n" or ""
  local inner, pieces = limits.join({ margin, style.indent }), {}
  local items = kind == "dict" and values.pairs(value) or value
  if kind == "dict" and style.sort_keys then
    items = values.sorted(items, function(pair)
      return pair[1]
    end)
  end
  for i, item in ipairs(items) do
    limits.spend(4)
    if kind == "dict" then
      local key = quote(type(item[1]) == "string" and item[1] or scalar(item[1]), style)
      pieces[i] = limits.join({ key, style.colon, json.encode(item[2], style, inner) })
    else
      pieces[i] = json.encode(item, style, inner)
    end
  end
  local body = limits.join(pieces, limits.join({ style.comma, inner }))
  body = #pieces > 0 and limits.join({ inner, body, margin }) or ""
  return limits.leave(kind == "dict" and "{" .. body .. "}" or "[" .. body .. "]")
end

---The outline of a JSON text that is known to be valid: each object's keys with their values in turn, and each
---array's items, where a float is true and any other plain value false.
local outline
do
  local P, S, V, C, Cc, Ct = lpeg.P, lpeg.S, lpeg.V, lpeg.C, lpeg.Cc, lpeg.Ct
  local gap, text = S(" \t\r\n,:") ^ 0, '"' * ("\\" * P(1) + (1 - P('"'))) ^ 0 * '"'
  local word = (1 - S(" \t\r\n,]}")) ^ 1
  outline = P({
    gap
      * (
        "{" * Ct(lpeg.Cg(Cc("object"), "type") * (gap * (C(text) / cjson.decode) * V(1)) ^ 0) * gap * "}"
        + "[" * Ct(lpeg.Cg(Cc("array"), "type") * V(1) ^ 0) * gap * "]"
        + text * Cc(false)
        + #(lpeg.R("09", "--") ^ 1 * S(".eE")) * word * Cc(true)
        + word * Cc(false)
      ),
  })
end

local function annotate(value, parts)
  local is_object = parts.type == "object"
  local hints, shapes =
    { __jsontype = parts.type, __jsonorder = is_object and {} or nil, __jsonfloats = {} },
    is_object and {} or parts
  for i = 1, is_object and #parts or 0, 2 do
    table.insert(hints.__jsonorder, parts[i])
    shapes[parts[i]] = parts[i + 1]
  end
  for key, item in pairs(value) do
    hints.__jsonfloats[key] = shapes[key] == true or nil
    if type(item) == "table" then
      annotate(item, shapes[key])
    end
  end
  return setmetatable(value, hints)
end

---Reads JSON into plain tables. Their metatables keep what Lua's tables lose: the order of keys, whether an empty
---one is an array, and which whole numbers were written as floats.
---@param text string
---@return any value
---@return string? problem
function json.decode(text)
  local value, why = cjson.decode(text)
  if type(value) ~= "table" then
    return value, why
  end
  local ok, parts = pcall(outline.match, outline, text)
  if not (ok and parts) then
    return nil, ok and "it holds a zero byte" or "it nests too deeply"
  end
  return annotate(value, parts)
end

return json
