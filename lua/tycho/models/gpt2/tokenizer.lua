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
---@field private added table<string, integer> The ids of texts that are one token wherever they stand.
---@field private adds_space? boolean Whether a text's first word counts as following a space.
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

local function fields_of(value)
  return type(value) == "table" and value or {}
end

local function spelled(bytes)
  local letters = {}
  for i = 1, #bytes do
    letters[i] = letter_of[bytes:byte(i)]
  end
  return letters
end

---Other families use the same file, but cut or change the text in ways of their own.
local function check_family(name, whole)
  local cutter, normalizer = fields_of(whole.pre_tokenizer), fields_of(whole.normalizer).type
  if (cutter.type or "ByteLevel") ~= "ByteLevel" or cutter.use_regex == false then
    check.fail("%s: tokenizer.json has another pre_tokenizer than GPT-2's, so its ids would be wrong", name)
  elseif normalizer and normalizer ~= "NFC" then -- which nearly all text is in already
    check.fail("%s: tokenizer.json has a normalizer, which GPT-2's lacks, so its ids would be wrong", name)
  end
end

local function read_files(name, options)
  local optional = { revision = options.revision, optional = true }
  local whole, added, merges = ty.hub.read_json(name, "tokenizer.json", optional), {}, {}
  if whole then
    check_family(name, whole)
    for _, token in ipairs(fields_of(whole.added_tokens)) do
      added[tostring(fields_of(token).content)] = fields_of(token).id
    end
    local model, adds_space = fields_of(whole.model), fields_of(whole.pre_tokenizer).add_prefix_space == true
    return { vocabulary = model.vocab, merges = model.merges, added = added, adds_space = adds_space }
  end
  local vocabulary = ty.hub.read_json(name, "vocab.json", options)
  local text, path = ty.hub.read_text(name, "merges.txt", options)
  ---@cast text string
  if text == "" then
    check.fail("%s: the file is empty; delete it and fetch it again", path)
  end
  for line in text:gsub("^#version[^\r\n]*", ""):gmatch("[^\r\n]+") do
    merges[#merges + 1] = { line:match("^%s*(%S*)%s*(%S*)") }
  end
  added = ty.hub.read_json(name, "added_tokens.json", optional) or added
  return { vocabulary = vocabulary, merges = merges, added = added }
end

---Reads tokenizer.json, or else vocab.json and merges.txt.
---@param name string A model on the hub, or a folder.
---@param options? { revision?: string }
---@return tycho.models.Tokenizer
function Tokenizer.from_pretrained(name, options)
  local found = read_files(name, options or {})
  if type(found.vocabulary) ~= "table" or type(found.merges) ~= "table" then
    check.fail("%s: tokenizer.json has no BPE vocabulary and merges, so it is not GPT-2's", name)
  end
  local self = { ids = {}, tokens = {}, ranks = {}, added = {}, adds_space = found.adds_space }
  for token, id in pairs(found.vocabulary) do
    check.natural(name .. ": each id of the vocabulary", id)
    self.ids[token], self.tokens[id + 1] = id + 1, token
  end
  self.added[END_OF_TEXT] = self.ids[END_OF_TEXT]
  for text, id in pairs(found.added) do
    check.that(type(text) == "string" and text ~= "", name .. ": each added token", "text", text)
    check.natural(name .. ": the id of each added token", id)
    self.added[text], self.tokens[id + 1] = id + 1, table.concat(spelled(text))
  end
  for rank, pair in ipairs(found.merges) do
    self.ranks[type(pair) == "table" and ("%s %s"):format(pair[1], pair[2]) or pair] = rank
  end
  self.end_of_text = self.added[END_OF_TEXT]
  return setmetatable(self, Tokenizer)
end

---The first added token from `start` on, the longest of those at one place, and its place. `places` remembers
---where each comes next, so that the text is searched once for each.
local function next_added(added, text, start, places)
  local first, place = "", #text + 1
  for token in pairs(added) do
    if (places[token] or 0) < start then
      places[token] = text:find(token, start, true) or math.huge
    end
    if places[token] < place or places[token] == place and #token > #first then
      first, place = token, places[token]
    end
  end
  return first, place
end

---The ids of a text's tokens.
---@param text string UTF-8.
---@return integer[]
function Tokenizer:encode(text)
  check.type("encode: text", text, "string")
  local ids, merged, places, start = {}, {}, {}, 1
  while start <= #text do
    local added, place = next_added(self.added, text, start, places)
    local plain = text:sub(start, place - 1)
    for word in words(self.adds_space and plain:find("^[^ ]") and " " .. plain or plain) do
      merged[word] = merged[word] or merge(self.ranks, spelled(word))
      for _, token in ipairs(merged[word]) do
        ids[#ids + 1] = self.ids[token]
          or check.fail("encode: the vocabulary lacks %q; is it damaged?", token)
      end
    end
    ids[#ids + 1], start = self.added[added], place + #added
  end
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
