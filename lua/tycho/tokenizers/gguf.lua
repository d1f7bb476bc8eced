---Tokenizers as the metadata of GGUF files has them.
local build = require("tycho.tokenizers.build")
local check = require("tycho.check")
local fields = require("tycho.tokenizers.fields")

local gguf = {}

local KEY, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
local NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 2, 3, 4, 5, 6
local SPECIAL = { bos_token = "bos", eos_token = "eos", unk_token = "unknown", pad_token = "padding" }
local LONGEST_MERGED = 256 -- bytes

local GPT2 = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+]]
local WORDS, SPACES =
  [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|]], [[|\s*[\r\n]+|\s+(?!\S)|\s+]]
local SIGNS = [[| ?[^\s\p{L}\p{N}]+[\r\n]*]]
local LEAD, UPPER, LOWER =
  [=[[^\r\n\p{L}\p{N}]?]=], [=[[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]]=], [=[[\p{Ll}\p{Lm}\p{Lo}\p{M}]]=]
local CASED_WORDS = LEAD .. UPPER .. "*" .. LOWER .. "+|" .. LEAD .. UPPER .. "+" .. LOWER .. "*|"

---A file gives only the name of its pre-tokenizer. These split by each of their patterns in turn.
local pre_tokenizers = {
  { names = "smollm starcoder refact command-r codeshell exaone minerva-7b", [[\p{N}]], GPT2 },
  { names = "gpt-2 phi-2", GPT2 },
  { names = "qwen2 deepseek-r1-qwen", WORDS .. [[\p{N}]] .. SIGNS .. SPACES, composes = true },
  { names = "llama-bpe llama3 llama-v3 falcon3", WORDS .. [[\p{N}{1,3}]] .. SIGNS .. SPACES, llama3 = true },
  { names = "smaug-bpe dbrx", WORDS .. [[\p{N}{1,3}]] .. SIGNS .. SPACES },
  { names = "tekken pixtral", CASED_WORDS .. [[\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*]] .. SPACES, llama3 = true },
}

-- ---- Reading ----

local function pre_tokenizer_named(name)
  local known = {}
  for _, pre in ipairs(pre_tokenizers) do
    for own in pre.names:gmatch("%S+") do
      known[#known + 1] = own
      if own == name then
        return pre
      end
    end
  end
  return check.fail(
    "the pre-tokenizer %s is not supported; these are: %s",
    check.describe(name),
    table.concat(known, ", ")
  )
end

local function byte_level_parts(metadata, vocab)
  local pre, splits = pre_tokenizer_named(metadata[KEY .. "pre"]), {}
  for i, pattern in ipairs(pre) do
    splits[i] = { type = "Split", pattern = { Regex = pattern }, behavior = "Isolated" }
  end
  splits[#splits + 1] = { type = "ByteLevel", add_prefix_space = false, use_regex = false }
  local merges = fields.required(metadata, KEY .. "merges", "table")
  return {
    model = { type = "BPE", vocab = vocab, merges = merges, ignore_merges = pre.llama3 },
    normalizer = pre.composes and { type = "NFC" } or nil,
    pre_tokenizer = { type = "Sequence", pretokenizers = splits },
    decoder = { type = "ByteLevel" },
  },
    pre.llama3 or false
end

---SentencePiece joins the neighbours that make the piece with the best score.
local function merges_by_score(tokens, scores, kinds, vocab)
  local order, merges = {}, {}
  for id, token in ipairs(tokens) do
    check.that(
      type(scores[id]) == "number" and scores[id] == scores[id],
      "each token's score",
      "a number",
      scores[id]
    )
    order[#order + 1] = (kinds[id] or NORMAL) == NORMAL and #token <= LONGEST_MERGED and id or nil
  end
  table.sort(order, function(a, b)
    return scores[a] > scores[b] or (scores[a] == scores[b] and a < b)
  end)
  for _, id in ipairs(order) do
    local token = tokens[id]
    for cut = 1, #token - 1 do
      local left = token:sub(1, cut)
      merges[#merges + 1] = vocab[left] and vocab[token:sub(cut + 1)] and { left, token:sub(cut + 1) } or nil
    end
  end
  return merges
end

local function sentencepiece_parts(metadata, vocab, tokens, kinds, unknown)
  local adds_space = fields.optional(metadata, KEY .. "add_space_prefix", "boolean", true)
  local merges = merges_by_score(tokens, fields.required(metadata, KEY .. "scores", "table"), kinds, vocab)
  local normalizers = { { type = "Replace", pattern = { String = " " }, content = "▁" } }
  local decoders = {
    { type = "Replace", pattern = { String = "▁" }, content = " " },
    { type = "ByteFallback" },
    { type = "Fuse" },
  }
  if adds_space then
    normalizers[2], decoders[4] =
      { type = "Prepend", prepend = "▁" }, { type = "Strip", content = " ", start = 1, stop = 0 }
  end
  return {
    model = {
      type = "BPE",
      vocab = vocab,
      merges = merges,
      byte_fallback = true,
      fuse_unk = true,
      unk_token = unknown,
    },
    normalizer = { type = "Sequence", normalizers = normalizers },
    decoder = { type = "Sequence", decoders = decoders },
  },
    true
end

local function chat_templates(metadata)
  local named = {}
  for key, text in pairs(metadata) do
    if key:sub(1, #TEMPLATE + 1) == TEMPLATE .. "." then
      named[key:sub(#TEMPLATE + 2)] = text
    end
  end
  if not next(named) then
    return metadata[TEMPLATE]
  end
  named.default = metadata[TEMPLATE]
  return named
end

---@param metadata table<string, any>
---@return tycho.Tokenizer? tokenizer Nil if the file has none.
function gguf.read(metadata)
  local model = fields.optional(metadata, KEY .. "model", "string", "none")
  if model == "none" or model == "no_vocab" then
    return nil
  end
  check.one_of(KEY .. "model", model, { "gpt2", "llama" })
  local tokens, kinds =
    fields.required(metadata, KEY .. "tokens", "table"),
    fields.optional(metadata, KEY .. "token_type", "table", {})
  local vocab, added, config = {}, {}, { chat_template = chat_templates(metadata) }
  for id, token in ipairs(tokens) do
    check.type("each token", token, "string")
    vocab[token] = vocab[token] or id - 1
    if token ~= "" and (kinds[id] == UNKNOWN or kinds[id] == CONTROL or kinds[id] == USER_DEFINED) then
      added[#added + 1] =
        { id = id - 1, content = token, special = kinds[id] ~= USER_DEFINED, normalized = false }
    end
  end
  for name, key in pairs(SPECIAL) do
    config[name] = tokens[fields.optional(metadata, KEY .. key .. "_token_id", "number", -1) + 1]
  end
  local read_parts = model == "gpt2" and byte_level_parts or sentencepiece_parts
  local file, adds_bos = read_parts(metadata, vocab, tokens, kinds, config.unk_token)
  file.added_tokens = added
  config.add_bos_token = fields.optional(metadata, KEY .. "add_bos_token", "boolean", adds_bos)
  config.add_eos_token = metadata[KEY .. "add_eos_token"]
  return build(file, config)
end

-- ---- Writing ----

local PROBE =
  "It's 1234567, and WE'LL pay\n\n\tcamelCase(x)/\n $3.50   now...\r\n  42 Übergröße 語 🙂 don't  "

local function token_lists(state, size)
  local tokens, kinds, scores, merges = {}, {}, {}, {}
  local last_id, _, merge_count = state.model:sizes()
  for rank = merge_count, 1, -1 do
    local left, right = state.model:merge(rank)
    merges[rank], scores[state.model:id(left .. right) or 0] = left .. " " .. right, -rank
  end
  for id = 1, size do
    local added = state.added.by_id[id]
    local token = added and added.content or id <= last_id and state.model:token(id) ---@type any
    local text = token or ("[PAD%d]"):format(id - 1) ---@type string
    tokens[id], scores[id] = text, scores[id] or -1e9
    kinds[id] = added and (added.special and CONTROL or USER_DEFINED)
      or not token and UNUSED
      or state.parts.model.byte_fallback and text:find("^<0x%x%x>$") and BYTE
      or NORMAL
  end
  return tokens, kinds, scores, merges
end

local function encodes_alike(tokenizer, metadata)
  local plain = {}
  for key, field in pairs(metadata) do
    plain[key] = field[2]
  end
  return table.concat(assert(gguf.read(plain)):encode(PROBE), " ")
    == table.concat(tokenizer:encode(PROBE), " ")
end

---The format has a few kinds of tokenizer by name. This takes the first that encodes a trying text as this one does.
---@param tokenizer any
---@param size integer Of the model's vocabulary.
---@return table<string, tycho.files.GgufValue>
function gguf.describe(tokenizer, size)
  if not tokenizer then
    return { [KEY .. "model"] = { "string", "none" } }
  end
  local state, templates = tokenizer._, tokenizer.chat_template
  check.that(state.parts.model.type == "BPE", "the tokenizer of a GGUF file", "BPE", state.parts.model.type)
  local tokens, kinds, scores, merges = token_lists(state, size)
  local is_sentencepiece, around = state.parts.model.byte_fallback, tokenizer:encode("a")
  local metadata = {
    [KEY .. "model"] = { "string", is_sentencepiece and "llama" or "gpt2" },
    [KEY .. "tokens"] = { "string", tokens },
    [KEY .. "token_type"] = { "int32", kinds },
    [KEY .. (is_sentencepiece and "scores" or "merges")] = is_sentencepiece and { "float32", scores }
      or { "string", merges },
  }
  for name, key in pairs(SPECIAL) do
    local id = tokenizer[name] and tokenizer:convert_tokens_to_ids(tokenizer[name])
    metadata[KEY .. key .. "_token_id"] = { "uint32", id and id - 1 }
    if key == "bos" or key == "eos" then
      metadata[KEY .. "add_" .. key .. "_token"] =
        { "bool", #around > 1 and around[key == "bos" and 1 or #around] == id }
    end
  end
  for name, text in pairs(type(templates) == "table" and templates or { default = templates }) do
    metadata[name == "default" and TEMPLATE or TEMPLATE .. "." .. name] = { "string", text }
  end
  local choices = is_sentencepiece and { true, false } or pre_tokenizers ---@type any[]
  for _, choice in ipairs(choices) do
    if type(choice) == "boolean" then
      metadata[KEY .. "add_space_prefix"] = { "bool", choice }
    else
      metadata[KEY .. "pre"] = { "string", choice.names:match("%S+") }
    end
    if encodes_alike(tokenizer, metadata) then
      return metadata
    end
  end
  return check.fail("GGUF has no name that Tycho knows for the way in which this tokenizer splits text")
end

return gguf
