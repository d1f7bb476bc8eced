local Source = require("tycho.files.source")
local check = require("tycho.check")
local ffi = require("ffi")
local ty = require("tycho")

---A tokenizer with an id for each character of a text.
---
---    local tokenizer, ids = ty.models.Characters.read("input.txt")
---@class tycho.models.Characters
---@field symbols string[] By id, in order of first appearance.
---@field private ids table<string, integer>
local Characters = {}
Characters.__index = Characters

local LF, CR = 10, 13

---The bytes of the UTF-8 character that starts with `byte`.
local function length_from(byte)
  return byte < 0x80 and 1 or byte < 0xe0 and 2 or byte < 0xf0 and 3 or 4
end

local read_options = check.signature("Characters.read", "* encoding?")

---Reads a text file of any size. Every line end becomes "\n".
---
---    local characters, ids = ty.models.Characters.read("input.txt")
---@param path string
---@param options? { encoding?: string } Default: what a byte-order mark declares, or else UTF-8.
---@return tycho.models.Characters tokenizer
---@return tycho.Tensor ids The whole text, as int32.
function Characters.read(path, options)
  check.type("Characters.read: path", path, "string")
  local source = Source.text(path, read_options(options).encoding):check_content()
  local text, ascii_ids = ty.empty({ source.size }, { dtype = "int32" }), ffi.new("int32_t[256]")
  local bytes, next_id, symbols, ids, count, at = source:pointer(0, 0), text:data_ptr(), {}, {}, 0, 0
  while at < source.size do
    local byte = bytes[at]
    local id, length = ascii_ids[byte], 1
    if id == 0 then
      local symbol = byte == CR and "\n" or source:string(at, length_from(byte))
      if not ids[symbol] then
        symbols[#symbols + 1] = symbol
        ids[symbol] = #symbols
      end
      id, length = ids[symbol], byte == CR and at + 1 < source.size and bytes[at + 1] == LF and 2 or #symbol
      ascii_ids[byte] = byte < 0x80 and byte ~= CR and id or 0
    end
    next_id[count], count, at = id, count + 1, at + length
  end
  source.bytes:free()
  return setmetatable({ symbols = symbols, ids = ids }, Characters), text:narrow(1, 1, count)
end

---The ids of a text's characters.
---
---    ty.models.Characters.read("input.txt"):encode("hello")
---@param text string
---@return integer[]
function Characters:encode(text)
  check.type("encode: text", text, "string")
  local ids = {}
  for symbol in text:gsub("\r\n?", "\n"):gmatch(".[\128-\191]*") do
    ids[#ids + 1] = self.ids[symbol]
      or check.fail("encode: the character %q is not in the vocabulary", symbol)
  end
  return ids
end

---The text that the ids stand for.
---
---    ty.models.Characters.read("input.txt"):decode({ 2, 1 })
---@param ids integer[]
---@return string
function Characters:decode(ids)
  check.list("decode: ids", ids)
  local symbols = {}
  for i, id in ipairs(ids) do
    symbols[i] = self.symbols[id]
      or check.fail("decode: %s is not an id from 1 to %d", check.describe(id), #self.symbols)
  end
  return table.concat(symbols)
end

return Characters
