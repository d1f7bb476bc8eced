local Source = require("tycho.files.source")
local check = require("tycho.check")
local ffi = require("ffi")
local ty = require("tycho")

---A tokenizer with an id for each character of a text. Bytes that are not UTF-8 count as characters too.
---
---    local tokenizer, ids = ty.models.Characters.read("input.txt")
---@class tycho.models.Characters
---@field symbols string[] By id, in order of first appearance.
---@field private ids table<string, integer>
local Characters = {}
Characters.__index = Characters

---The bytes of the character at `at`: of a whole UTF-8 sequence, or else 1.
local function length_at(source, at)
  local bytes = source:pointer(at, 1)
  local length = bytes[0] < 0xc2 and 1 or bytes[0] < 0xe0 and 2 or bytes[0] < 0xf0 and 3 or 4
  for i = 1, length - 1 do
    if at + i >= source.size or bytes[i] < 0x80 or bytes[i] >= 0xc0 then
      return 1
    end
  end
  return length
end

---Reads a file of any size in pieces.
---@param path string
---@return tycho.models.Characters tokenizer
---@return tycho.Tensor ids The whole text, as int32.
function Characters.read(path)
  check.type("Characters.read: path", path, "string")
  local source, symbols, ids, count = Source.open(path), {}, {}, 0
  local text, ascii_ids = ty.empty({ source.size }, { dtype = "int32" }), ffi.new("int32_t[256]")
  local bytes, next_id, at = source:pointer(0, 0), text:data_ptr(), source:has(0, "\239\187\191") and 3 or 0
  while at < source.size do
    local id, length = ascii_ids[bytes[at]], 1
    if id == 0 then
      local symbol = source:string(at, length_at(source, at))
      if not ids[symbol] then
        symbols[#symbols + 1] = symbol
        ids[symbol] = #symbols
      end
      id, length = ids[symbol], #symbol
      ascii_ids[bytes[at]] = bytes[at] < 0x80 and id or 0
    end
    next_id[count], count, at = id, count + 1, at + length
  end
  return setmetatable({ symbols = symbols, ids = ids }, Characters), text:narrow(1, 1, count)
end

---The ids of a text's characters.
---@param text string
---@return integer[]
function Characters:encode(text)
  check.type("encode: text", text, "string")
  local source, ids, at = Source.from_string("the text", text), {}, 0
  while at < source.size do
    local symbol = source:string(at, length_at(source, at))
    ids[#ids + 1] = self.ids[symbol]
      or check.fail("encode: the character %q is not in the vocabulary", symbol)
    at = at + #symbol
  end
  return ids
end

---The text that the ids stand for.
---@param ids integer[]
---@return string
function Characters:decode(ids)
  check.type("decode: ids", ids, "table")
  local symbols = {}
  for i, id in ipairs(ids) do
    symbols[i] = self.symbols[id]
      or check.fail("decode: %s is not an id from 1 to %d", check.describe(id), #self.symbols)
  end
  return table.concat(symbols)
end

return Characters
