---The tokenizers of models on the hub.
---
---    local tokenizer = ty.tokenizers.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
---    print(tokenizer:decode(tokenizer:encode("The stars")))
local build = require("tycho.tokenizers.build")
local check = require("tycho.check")
local reading = require("tycho.tokenizers.reading")

local tokenizers = {}

local read = check.signature("ty.tokenizers.from_pretrained", "source * revision? optional? tokenizer_class?")

---Opens the tokenizer of a model on the hub or in a folder. With `optional`, one that has none gives nil.
---
---    local tokenizer = ty.tokenizers.from_pretrained("google-bert/bert-base-uncased")
---@param ... any source, { revision, optional, tokenizer_class }
---@return tycho.Tokenizer
function tokenizers.from_pretrained(...)
  local args = read(...)
  check.type("ty.tokenizers.from_pretrained: source", args.source, "string")
  check.type("ty.tokenizers.from_pretrained: tokenizer_class", args.tokenizer_class or "", "string")
  return reading.open(args.source, args) --[[@as tycho.Tokenizer]]
end

local function decoded(name, value, decode)
  check.that(type(value) == "table" or type(value) == "string", name, "a table or JSON text", value)
  return type(value) == "string" and reading.naming(name, decode, (value:gsub("^\239\187\191", ""))) or value
end

---Makes a tokenizer from what tokenizer.json and tokenizer_config.json hold, as tables or as JSON text. The ids in
---them count from 0, as in the files.
---
---    local model = { type = "BPE", vocab = { a = 0, b = 1, ab = 2 }, merges = { "a b" } }
---    print(ty.tokenizers.new({ model = model }):encode("aba")[1]) -- 3
---@param description table|string
---@param config? table|string
---@return tycho.Tokenizer
function tokenizers.new(description, config)
  local file = decoded("ty.tokenizers.new: description", description, reading.decode_description)
  return reading.naming(
    "ty.tokenizers.new",
    build,
    file,
    decoded("ty.tokenizers.new: config", config or {}, reading.decode)
  )
end

---Reads JSON into tables that keep the order of their keys when a chat template writes them out.
---
---    local tools = ty.tokenizers.parse_json('[{"name": "now", "parameters": {}}]')
---@param text string
---@return any
function tokenizers.parse_json(text)
  return require("tycho.tokenizers.chat").parse_json(text)
end

return tokenizers
