local check = require("tycho.check")
local ty = require("tycho")

---A tokenizer with an id for each character of a text. Bytes that are not UTF-8 count as characters too.
---
---    local tokenizer, ids = ty.models.Characters.read("input.txt")
---@class tycho.models.Characters
---@field symbols string[] By id, in order of first appearance.
---@field private ids table<string, integer>
local Characters = {}
Characters.__index = Characters

local CHARACTER = ".[\128-\191]?[\128-\191]?[\128-\191]?"

---The next piece of the file, which ends between characters.
local function read_piece(file)
  local piece, why = file:read(2 ^ 20)
  for _ = 1, piece and 3 or 0 do
    local byte = file:read(1)
    if not byte or not byte:find("[\128-\191]") then
      file:seek("cur", byte and -1 or 0)
      break
    end
    piece = piece .. byte
  end
  return piece, why
end

---Reads a file of any size in pieces.
---@param path string
---@return tycho.models.Characters tokenizer
---@return tycho.Tensor ids The whole text, as int32.
function Characters.read(path)
  check.type("Characters.read: path", path, "string")
  local file, why = io.open(path, "rb")
  local piece
  if file then
    piece, why = read_piece(file)
  end
  local bytes = piece and file and select(2, require("tycho.native").describe_path(path))
  if not (file and piece and bytes >= #piece) then
    return check.fail("cannot read text from %s: %s", path, why or "it is empty, or not a regular file")
  end
  local text, count, symbols, ids = ty.empty({ bytes }, { dtype = "int32" }), 0, {}, {}
  local next_id = text:data_ptr()
  piece = piece:gsub("^\239\187\191", "")
  while piece and count + #piece <= bytes do
    for symbol in piece:gmatch(CHARACTER) do
      if not ids[symbol] then
        symbols[#symbols + 1] = symbol
        ids[symbol] = #symbols
      end
      next_id[count], count = ids[symbol], count + 1
    end
    piece = read_piece(file)
  end
  file:close()
  return setmetatable({ symbols = symbols, ids = ids }, Characters), text:narrow(1, 1, count)
end

---@param text string
---@return integer[]
function Characters:encode(text)
  check.type("encode: text", text, "string")
  local ids = {}
  for symbol in text:gmatch(CHARACTER) do
    ids[#ids + 1] = self.ids[symbol]
      or check.fail("encode: the character %q is not in the vocabulary", symbol)
  end
  return ids
end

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
