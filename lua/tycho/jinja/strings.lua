---Python's operations on text, for UTF-8 in Lua strings.
local ffi = require("ffi")
local foreign = require("tycho.support.foreign")
local limits = require("tycho.jinja.limits")

local strings = {}

local CHARACTER, NON_ASCII = ".[\128-\191]*", "[\194-\244][\128-\191]+"

-- Unlike string.find, it takes linear time on any text.
local libc =
  assert(foreign.open({ "libc.so.6" }, "const char *memmem(const char *, size_t, const char *, size_t);"))

local utf8proc
local function unicode()
  utf8proc = utf8proc
    or foreign.open(
      { "libutf8proc.so.3", "libutf8proc.so.2" },
      [[
        int32_t utf8proc_tolower(int32_t);
        int32_t utf8proc_toupper(int32_t);
        const char *utf8proc_category_string(int32_t);
      ]]
    )
  return utf8proc or limits.fail("text beyond ASCII needs utf8proc here; install libutf8proc2")
end

---@param code integer
---@return string
function strings.from_code(code)
  local bytes, lead_room = "", 0x80
  while code >= lead_room do
    bytes, code = string.char(0x80 + code % 64) .. bytes, math.floor(code / 64)
    lead_room = bytes:len() == 1 and 0x20 or lead_room / 2
  end
  return string.char(code + (bytes == "" and 0 or 0x100 - 2 * lead_room)) .. bytes
end

---@param character string
---@return integer code The replacement character's, if it is not UTF-8.
function strings.code_of(character)
  local code = character:byte() % (#character == 1 and 0x100 or 2 ^ (7 - #character))
  for i = 2, #character do
    code = code * 64 + character:byte(i) % 64
  end
  return #character <= 4 and code <= 0x10ffff and code or 0xfffd
end

---@param text string
---@return boolean
function strings.is_ascii(text)
  limits.spend(#text / 4)
  return not text:find("[\128-\255]")
end

---@param text string
---@return string[]
function strings.characters(text)
  limits.spend(2 * #text)
  local list = {}
  for character in text:gmatch(CHARACTER) do
    list[#list + 1] = character
  end
  return list
end

---@param text string
---@return integer
function strings.length(text)
  limits.spend(#text / 2)
  return (select(2, text:gsub(CHARACTER, "")))
end

---Replaces each match of a pattern that takes linear time, and whose replacements are short.
---@param text string
---@param pattern string
---@param replace fun(match: string, ...: string): string?
---@return string
function strings.map(text, pattern, replace)
  limits.spend(1 + #text / 2)
  local result = text:gsub(pattern, function(...)
    limits.spend(8)
    return replace(...)
  end)
  limits.spend_text(#result)
  return result
end

local function set_of(list)
  local set = {}
  for _, item in ipairs(list) do
    set[item] = true
  end
  return set
end

local SPACES = set_of({ "\t", "\n", "\v", "\f", "\r", "\28", "\29", "\30", "\31", " " })
for _, code in ipairs({ 0x85, 0xa0, 0x1680, 0x2028, 0x2029, 0x202f, 0x205f, 0x3000 }) do
  SPACES[strings.from_code(code)] = true
end
for code = 0x2000, 0x200a do
  SPACES[strings.from_code(code)] = true
end

---The first position from `at` whose character is not in the set, which is white space if absent.
---@param text string
---@param at integer
---@param set? table<string, boolean>
---@return integer
function strings.skip(text, at, set)
  while (set or SPACES)[text:match("^" .. CHARACTER, at)] do
    limits.spend(3)
    at = text:match("^" .. CHARACTER .. "()", at)
  end
  return at
end

---@param text string
---@param characters? string White space if absent.
---@param side? "left"|"right" Both if absent.
---@return string
function strings.strip(text, characters, side)
  limits.spend_text(#text)
  local set = characters and set_of(strings.characters(characters)) or SPACES
  local first, last = side == "right" and 1 or strings.skip(text, 1, set), #text
  while side ~= "left" and last >= first do
    local start = last
    while start > math.max(first, last - 3) and text:find("^[\128-\191]", start) do
      start = start - 1
    end
    if not set[text:sub(start, last)] then
      break
    end
    limits.spend(3)
    last = start - 1
  end
  return text:sub(first, last)
end

---@param text string
---@param wanted string
---@param from? integer
---@return integer? position In bytes, from 1.
function strings.find(text, wanted, from)
  local start, skipped = ffi.cast("const char *", text), (from or 1) - 1
  local found = libc.memmem(start + skipped, #text - skipped, wanted, #wanted)
  local position = found ~= nil and tonumber(found - start) + 1 or nil
  limits.spend(4 + ((position or #text) - skipped + #wanted) / 16)
  return position
end

local function split_words(text, most)
  local words, at = {}, strings.skip(text, 1)
  while at <= #text do
    local stop = #words == most and #text + 1 or at
    while stop <= #text and not SPACES[text:match("^" .. CHARACTER, stop)] do
      limits.spend(3)
      stop = text:match("^" .. CHARACTER .. "()", stop)
    end
    limits.spend_text(stop - at)
    words[#words + 1], at = text:sub(at, stop - 1), strings.skip(text, stop)
  end
  return words
end

---@param text string
---@param separator? string Runs of white space if absent.
---@param most? integer The most cuts, unless it is negative.
---@return string[]
function strings.split(text, separator, most)
  if not separator then
    return split_words(text, most)
  elseif separator == "" then
    limits.fail("the separator is empty")
  end
  local parts, at = {}, 1
  repeat
    local found = #parts ~= most and strings.find(text, separator, at)
    limits.spend_text((found or #text) - at)
    parts[#parts + 1], at = text:sub(at, (found or 0) - 1), (found or 0) + #separator
  until not found
  return parts
end

---@param text string
---@param old string
---@param new string
---@param most? integer
---@return string
function strings.replace(text, old, new, most)
  if old ~= "" then
    return limits.join(strings.split(text, old, most), new)
  end
  local pieces, characters = {}, strings.characters(text)
  for i = 1, #characters + 1 do
    pieces[2 * i - 1], pieces[2 * i] = (not most or most < 0 or i <= most) and new or "", characters[i]
  end
  return limits.join(pieces)
end

---@param text string
---@return string
function strings.upper(text)
  return strings.map(text:upper(), NON_ASCII, function(character)
    return character == "ß" and "SS"
      or strings.from_code(unicode().utf8proc_toupper(strings.code_of(character)))
  end)
end

---@param text string
---@return string
function strings.lower(text)
  return strings.map(text:lower(), NON_ASCII, function(character)
    return strings.from_code(unicode().utf8proc_tolower(strings.code_of(character)))
  end)
end

---@param text string
---@return string
function strings.capitalize(text)
  local first = text:match(CHARACTER) or ""
  return strings.upper(first) .. strings.lower(text:sub(#first + 1))
end

---Python's `title`: a word is a run of letters that have a case.
---@param text string
---@return string
function strings.title(text)
  local in_word = false
  return strings.map(text, CHARACTER, function(character)
    local upper, lower = strings.upper(character), strings.lower(character)
    local result = in_word and lower or upper
    in_word = upper ~= lower
    return result
  end)
end

local ESCAPES = { ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t", ["\\"] = "\\\\" }

---Python's `repr`.
---@param text string
---@return string
function strings.quoted(text)
  local quote = text:find("'", 1, true) and not text:find('"', 1, true) and '"' or "'"
  local function escape(character)
    local code = strings.code_of(character)
    if ESCAPES[character] or character == quote then
      return ESCAPES[character] or "\\" .. quote
    elseif code < 0x80 or ffi.string(unicode().utf8proc_category_string(code)):find("^[CZ]") then
      return (code < 0x100 and "\\x%02x" or code < 0x10000 and "\\u%04x" or "\\U%08x"):format(code)
    end
  end
  return quote .. strings.map(text, "[%c\\\194-\244" .. quote .. "][\128-\191]*", escape) .. quote
end

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ["'"] = "&#39;", ['"'] = "&#34;" }

---@param text string
---@return string
function strings.escape_html(text)
  return strings.map(text, "[&<>'\"]", function(character)
    return ENTITIES[character]
  end)
end

return strings
