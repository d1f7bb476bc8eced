local check = require("tycho.check")
local merge = require("tycho.models.gpt2.merge")
local ty = require("tycho")
local words = require("tycho.models.gpt2.words")

---GPT-2's byte-level BPE. Its ids are those of transformers plus one.
---@class tycho.models.Tokenizer
---@field end_of_text? integer The id of "<|endoftext|>".
---@field private ids table<string, integer>
---@field private tokens table<integer, string>
---@field private ranks table<string, integer> Of merges, by "left right".
local Tokenizer = {}
Tokenizer.__index = Tokenizer
require("tycho.recording").self_guarded[Tokenizer] = true

local END_OF_TEXT = "<|endoftext|>"

-- The vocabulary spells each byte as a visible character: itself, or else the next free one from U+0100.
local letter_of, byte_of, free = {}, {}, 256
for byte = 0, 255 do
  local code = byte
  if byte <= 32 or (byte >= 127 and byte <= 160) or byte == 173 then
    code, free = free, free + 1
  end
  local letter = code < 128 and string.char(code) or string.char(192 + math.floor(code / 64), 128 + code % 64)
  letter_of[byte], byte_of[letter] = letter, string.char(byte)
end

local function read_files(name, options)
  local whole = ty.hub.read_json(name, "tokenizer.json", { revision = options.revision, optional = true })
  if whole then
    local model = type(whole.model) == "table" and whole.model or {}
    return model.vocab, model.merges
  end
  local vocabulary, merges = ty.hub.read_json(name, "vocab.json", options), {}
  for line in ty.hub.read_text(name, "merges.txt", options):gsub("^#version[^\n]*", ""):gmatch("[^\r\n]+") do
    merges[#merges + 1] = line
  end
  return vocabulary, merges
end

---Reads tokenizer.json, or else vocab.json and merges.txt.
---@param name string A model on the hub, or a folder.
---@param options? { revision?: string }
---@return tycho.models.Tokenizer
function Tokenizer.from_pretrained(name, options)
  local vocabulary, merges = read_files(name, options or {})
  if type(vocabulary) ~= "table" or type(merges) ~= "table" then
    check.fail("%s: tokenizer.json has no BPE vocabulary and merges, so it is not GPT-2's", name)
  end
  local ids, tokens, ranks = {}, {}, {}
  for token, id in pairs(vocabulary) do
    check.natural(name .. ": each id of the vocabulary", id)
    ids[token], tokens[id + 1] = id + 1, token
  end
  for rank, pair in ipairs(merges) do
    ranks[type(pair) == "table" and ("%s %s"):format(pair[1], pair[2]) or pair] = rank
  end
  return setmetatable(
    { ids = ids, tokens = tokens, ranks = ranks, end_of_text = ids[END_OF_TEXT] },
    Tokenizer
  )
end

local function letters_of(word)
  local letters = {}
  for i = 1, #word do
    letters[i] = letter_of[word:byte(i)]
  end
  return letters
end

---The ids of a text's tokens.
---@param text string UTF-8.
---@return integer[]
function Tokenizer:encode(text)
  check.type("encode: text", text, "string")
  local ids, merged, start = {}, {}, 1
  repeat
    local mark = self.end_of_text and text:find(END_OF_TEXT, start, true)
    for word in words(text:sub(start, mark and mark - 1 or -1)) do
      merged[word] = merged[word] or merge(self.ranks, letters_of(word))
      for _, token in ipairs(merged[word]) do
        ids[#ids + 1] = self.ids[token]
          or check.fail("encode: the vocabulary lacks %q; is it damaged?", token)
      end
    end
    if mark then
      ids[#ids + 1], start = self.end_of_text, mark + #END_OF_TEXT
    end
  until not mark
  return ids
end

---The bytes that the ids stand for. A character may be spread over several ids: see `stream`.
---@param ids integer[]|tycho.Tensor
---@return string
function Tokenizer:decode(ids)
  local list, tokens = ty.is_tensor(ids) and ids:totable() or ids, {}
  check.that(type(list) == "table", "decode: ids", "a list or a tensor of one dimension", ids)
  for i, id in ipairs(list) do
    tokens[i] = self.tokens[id]
      or check.fail("decode: %s is not an id from 1 to %d", check.describe(id), #self.tokens)
  end
  return (table.concat(tokens):gsub(".[\128-\191]*", byte_of))
end

---Makes a function that takes one id after another and returns the whole characters that each completes.
---@return fun(id: integer): string
function Tokenizer:stream()
  local held = ""
  return function(id)
    local text = held .. self:decode({ id })
    local unfinished = text:find("[\192-\247]$")
      or text:find("[\224-\247][\128-\191]$")
      or text:find("[\240-\247][\128-\191][\128-\191]$")
      or #text + 1
    held = text:sub(unfinished)
    return text:sub(1, unfinished - 1)
  end
end

return Tokenizer
