---Patterns for PCRE2. Those of tokenizer.json are written for Oniguruma, which reads a few things differently.
local check = require("tycho.check")
local fields = require("tycho.tokenizers.fields")

local patterns = {}

local MAX_BYTES = 8192

---Unicode's white space, to go between brackets. PCRE2's own \s adds a Mongolian separator.
patterns.SPACE = [[\t-\r\x85\p{Z}]]
-- The ranges are circled and squared letters.
local LETTERS = [[\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\x{24B6}-\x{24E9}]]
  .. [[\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189}]]
---Unicode's word characters, likewise.
patterns.WORD = LETTERS .. [[\x{200C}\x{200D}]]

local classes = { s = patterns.SPACE, w = LETTERS .. [[\xB2\xB3\xB9\xBC-\xBE]], h = "0-9A-Fa-f" }

---@param text string
---@return string
function patterns.literal(text)
  return (
    text:gsub("[%z\1-\47\58-\64\91-\96\123-\127]", function(byte)
      return ("\\x%02X"):format(byte:byte())
    end)
  )
end

local function refuse(source, what)
  check.fail("the pattern %s has %s, which is not supported", check.describe(source), what)
end

---The translation of the escape at `at`, and its length.
local function escape(source, at, in_brackets)
  local letter = source:sub(at + 1, at + 1)
  local class, opposite = classes[letter], classes[letter:lower()]
  local code = source:match("^u(%x%x%x%x)", at + 1)
  if class then
    return in_brackets and (letter == "w" and LETTERS or class) or "[" .. class .. "]", 2
  elseif opposite and not in_brackets then
    return "[^" .. opposite .. "]", 2
  elseif code then
    return "\\x{" .. code .. "}", 6
  elseif letter == "v" then
    return "\\x0B", 2
  elseif letter:find("[HKQ]") then
    refuse(source, "\\" .. letter)
  end
  local whole = source:match("^\\[pPx]%b{}", at) or "\\" .. letter
  return whole, #whole
end

local function translated(source)
  local out, at, depth = {}, 1, 0
  while at <= #source do
    local text, length = source:sub(at, at), nil
    if text == "\\" then
      text, length = escape(source, at, depth > 0)
    elseif depth > 0 and source:find("^%[:%^?%a+:%]", at) then
      text = source:match("^.-%]", at)
    elseif depth > 0 and (source:find("^&&", at) or source:find("^%[%^", at)) then
      refuse(source, source:sub(at, at + 1) .. " between brackets")
    elseif text == "[" then -- brackets inside brackets are a union
      depth = depth + 1
      text, length = depth == 1 and source:match("^%[%^?%]?", at) or "", depth > 1 and 1 or nil
    elseif text == "]" and depth > 0 then
      depth = depth - 1
      text, length = depth == 0 and text or "", 1
    elseif depth == 0 and source:find("^{%d*,?%d*}%+", at) then
      refuse(source, "a repeated interval") -- PCRE2 would take it as possessive
    elseif depth == 0 and source:find("^{,%d+}", at) then
      text, length = "{0", 1
    elseif depth == 0 and source:find("^%(%*", at) then
      refuse(source, "(*")
    elseif depth == 0 and source:find("^%(%?[imx-]+[:)]", at) then
      text = source:match("^.-[:)]", at):gsub("m", "s")
    end
    out[#out + 1], at = text, at + (length or #text)
  end
  return table.concat(out)
end

---The pattern of a part such as "Split" or "Replace", and its text if it is no regular expression.
---@param part table
---@return string pattern
---@return string? literal
function patterns.of(part)
  local pattern = fields.required(part, "pattern", "table")
  local literal = fields.optional(pattern, "String", "string")
  local source = literal or fields.required(pattern, "Regex", "string")
  if #source > MAX_BYTES then
    check.fail("a pattern has %d bytes, and the limit is %d", #source, MAX_BYTES)
  end
  return literal and patterns.literal(literal) or translated(source), literal
end

return patterns
