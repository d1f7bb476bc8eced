---The tokenizer classes of transformers 5. Most take only the vocabulary from tokenizer.json and build the other
---parts themselves, from tokenizer_config.json; the two can disagree, and the class wins.
local check = require("tycho.check")
local fields = require("tycho.tokenizers.fields")
local whisper = require("tycho.tokenizers.whisper")

local classes = {}

---@class tycho.tokenizers.Class
---@field model string The type of model that it is for.
---@field byte_level? boolean
---@field defaults table<string, any> For tokenizer_config.json.
---@field parts fun(config: table, file: table): table Like tokenizer.json, without a vocabulary or post-processor.
---@field template? fun(tokens: table<string, string>, config: table): string[], string[], integer?
---@field extra_tokens? fun(config: table): string[] Special ones, if the configuration lists none.
---@field adjust? fun(added: tycho.tokenizers.AddedTokens, special: tycho.tokenizers.AddedToken[], config: table) Changes flags.
---@field stage? tycho.tokenizers.Stage Follows the decoder.
---@field prompt? string[] The tokens around a prompt, which `skip_special_tokens` leaves out too.

---@type table<string, tycho.tokenizers.Class>
local known = {}

local MARK = "\226\150\129" -- SentencePiece's space, U+2581

local function flag(config, name, default)
  return fields.optional(config, name, "boolean", default)
end

local function like(class, changes)
  return setmetatable(changes, { __index = class })
end

local function bert_parts(config)
  return {
    model = { type = "WordPiece", unk_token = config.unk_token, continuing_subword_prefix = "##" },
    normalizer = {
      type = "BertNormalizer",
      clean_text = true,
      handle_chinese_chars = flag(config, "tokenize_chinese_chars", true),
      strip_accents = flag(config, "strip_accents"),
      lowercase = flag(config, "do_lower_case", true),
    },
    pre_tokenizer = { type = "BertPreTokenizer" },
    decoder = { type = "WordPiece", prefix = "##", cleanup = true },
  }
end

local function byte_level(add_prefix_space, use_regex)
  return {
    type = "ByteLevel",
    add_prefix_space = add_prefix_space,
    trim_offsets = true,
    use_regex = use_regex,
  }
end

local function gpt2_parts(config)
  return {
    model = { type = "BPE" },
    pre_tokenizer = byte_level(flag(config, "add_prefix_space", false), true),
    decoder = byte_level(true, true),
  }
end

local function doubly_separated(first, last)
  return function(tokens)
    local start, stop = tokens[first], tokens[last]
    return { start, "$A", stop }, { start, "$A", stop, stop, "$B", stop }
  end
end

local function roberta_tokens(unknown)
  return {
    bos_token = "<s>",
    eos_token = "</s>",
    cls_token = "<s>",
    sep_token = "</s>",
    unk_token = unknown,
    pad_token = "<pad>",
    mask_token = "<mask>",
  }
end

local function bert_tokens(inputs)
  return {
    unk_token = "[UNK]",
    sep_token = "[SEP]",
    pad_token = "[PAD]",
    cls_token = "[CLS]",
    mask_token = "[MASK]",
    model_input_names = inputs,
  }
end

known.BertTokenizer = {
  model = "WordPiece",
  defaults = bert_tokens({ "input_ids", "token_type_ids", "attention_mask" }),
  parts = bert_parts,
  template = function(tokens)
    local start, stop = tokens.cls_token, tokens.sep_token
    return { start, "$A", stop }, { start, "$A", stop, "$B", stop }, 4
  end,
}
known.DistilBertTokenizer = like(known.BertTokenizer, { defaults = bert_tokens() })
known.MPNetTokenizer = like(
  known.BertTokenizer,
  { defaults = roberta_tokens("[UNK]"), template = doubly_separated("cls_token", "sep_token") }
)

local END = "<|endoftext|>"

known.GPT2Tokenizer = {
  model = "BPE",
  byte_level = true,
  defaults = { bos_token = END, eos_token = END, unk_token = END },
  parts = gpt2_parts,
}
known.RobertaTokenizer = like(
  known.GPT2Tokenizer,
  { defaults = roberta_tokens("<unk>"), template = doubly_separated("cls_token", "sep_token") }
)
known.BartTokenizer = known.RobertaTokenizer

known.WhisperTokenizer = like(known.GPT2Tokenizer, {
  prompt = { "<|startofprev|>", "<|startoftranscript|>" },
  template = whisper.template,
  stage = whisper.without_timestamps,
})

local QWEN_WORD = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*]]
  .. [[|\s*[\r\n]+|\s+(?!\S)|\s+]]

known.Qwen2Tokenizer = like(known.GPT2Tokenizer, {
  defaults = { eos_token = END, unk_token = END, pad_token = END },
  adjust = function(added, special)
    for _, token in ipairs(special) do
      added:add(added.read(token.content, true)) -- without the flags that the files give it
    end
  end,
  parts = function(config)
    local parts = gpt2_parts(config)
    local words = { type = "Split", pattern = { Regex = QWEN_WORD }, behavior = "Isolated", invert = false }
    parts.pre_tokenizer.use_regex = false
    parts.normalizer = { type = "NFC" }
    parts.pre_tokenizer = { type = "Sequence", pretokenizers = { words, parts.pre_tokenizer } }
    return parts
  end,
})

local function metaspace(scheme, split)
  return { type = "Metaspace", replacement = MARK, prepend_scheme = scheme, split = split }
end

local function fallback_decoder(strips)
  local spaces = { type = "Replace", pattern = { String = MARK }, content = " " }
  local strip = strips and { type = "Strip", content = " ", start = 1, stop = 0 } or nil
  return { type = "Sequence", decoders = { spaces, { type = "ByteFallback" }, { type = "Fuse" }, strip } }
end

known.LlamaTokenizer = {
  model = "BPE",
  defaults = { bos_token = "<s>", eos_token = "</s>", unk_token = "<unk>", padding_side = "left" },
  parts = function(config)
    local adds_space = flag(config, "add_prefix_space", true)
    return {
      model = { type = "BPE", fuse_unk = true, byte_fallback = true },
      pre_tokenizer = metaspace(
        not adds_space and "never" or flag(config, "legacy") and "always" or "first",
        false
      ),
      decoder = fallback_decoder(adds_space),
    }
  end,
}

known.GemmaTokenizer = {
  model = "BPE",
  defaults = {
    bos_token = "<bos>",
    eos_token = "<eos>",
    unk_token = "<unk>",
    pad_token = "<pad>",
    mask_token = "<mask>",
    padding_side = "left",
  },
  parts = function(config)
    return {
      model = { type = "BPE", fuse_unk = true, byte_fallback = true, unk_token = config.unk_token },
      normalizer = { type = "Replace", pattern = { String = " " }, content = MARK },
      decoder = fallback_decoder(false),
    }
  end,
}

---The first part of a type in a stage of a file that has been checked.
local function find_part(part, kind)
  if type(part) ~= "table" or part.type == kind then
    return type(part) == "table" and part or nil
  end
  for _, inner in ipairs(part.type == "Sequence" and (part.normalizers or part.pretokenizers) or {}) do
    local found = find_part(inner, kind)
    if found then
      return found
    end
  end
end

local function unigram_parts(file, unknown, scheme)
  return {
    model = { type = "Unigram", unk_id = unknown },
    normalizer = find_part(file.normalizer, "Precompiled"),
    pre_tokenizer = {
      type = "Sequence",
      pretokenizers = { { type = "WhitespaceSplit" }, metaspace(scheme, true) },
    },
    decoder = metaspace(scheme, true),
  }
end

known.XLMRobertaTokenizer = {
  model = "Unigram",
  defaults = roberta_tokens("<unk>"),
  template = doubly_separated("bos_token", "eos_token"),
  parts = function(config, file)
    return unigram_parts(file, 3, flag(config, "add_prefix_space", true) and "always" or "never")
  end,
}

known.T5Tokenizer = {
  model = "Unigram",
  defaults = { eos_token = "</s>", unk_token = "<unk>", pad_token = "<pad>" },
  parts = function(_, file)
    return unigram_parts(file, 2, "always")
  end,
  template = function(tokens)
    return { "$A", tokens.eos_token }, { "$A", tokens.eos_token, "$B", tokens.eos_token }
  end,
  extra_tokens = function(config)
    local tokens = {}
    for i = 1, math.min(fields.natural(config, "extra_ids", 100), 10000) do
      tokens[i] = ("<extra_id_%d>"):format(i - 1)
    end
    return tokens
  end,
}

known.Wav2Vec2CTCTokenizer = {
  model = "WordLevel",
  defaults = {
    bos_token = "<s>",
    eos_token = "</s>",
    unk_token = "<unk>",
    pad_token = "<pad>",
    word_delimiter_token = "|",
  },
  parts = function(config)
    if flag(config, "do_lower_case") or fields.optional(config, "target_lang", "string") then
      check.fail("do_lower_case and target_lang are not supported for Wav2Vec2CTCTokenizer")
    end
    local space = config.word_delimiter_token
    local letters =
      { type = "CTC", pad_token = config.pad_token, word_delimiter_token = space, cleanup = false }
    local spaces = { type = "Replace", pattern = { String = space }, content = " " }
    local trim = { type = "Strip", content = " ", start = 2 ^ 30, stop = 2 ^ 30 }
    return {
      model = { type = "WordLevel", unk_token = config.unk_token },
      normalizer = { type = "Replace", pattern = { String = " " }, content = space },
      pre_tokenizer = {
        type = "Split",
        pattern = { Regex = "(?m:.)" },
        behavior = "Isolated",
        invert = false,
      },
      decoder = { type = "Sequence", decoders = { letters, spaces, { type = "Fuse" }, trim } },
    }
  end,
  adjust = function(added, _, config)
    for _, token in ipairs(added:list()) do
      local is_space = token.content == config.word_delimiter_token
      token.lstrip, token.rstrip = not is_space, not is_space
      token.special = token.special and not is_space
    end
  end,
}

classes.GENERIC = "PreTrainedTokenizerFast" -- takes tokenizer.json as it is

local by_model_type = {}
for class, model_types in pairs({
  DistilBertTokenizer = "distilbert",
  BertTokenizer = "bert electra ernie convbert nomic_bert",
  MPNetTokenizer = "mpnet",
  GPT2Tokenizer = "gpt2 gpt_neo gptj opt phi starcoder2",
  RobertaTokenizer = "roberta bart longformer",
  WhisperTokenizer = "whisper",
  Qwen2Tokenizer = "qwen2 qwen2_moe qwen3 qwen3_moe",
  GemmaTokenizer = "gemma gemma2 gemma3 gemma3_text",
  XLMRobertaTokenizer = "xlm-roberta",
  T5Tokenizer = "t5 mt5",
  Wav2Vec2CTCTokenizer = "wav2vec2 hubert",
  [classes.GENERIC] = "mistral mixtral ministral phi3 modernbert",
}) do
  for model_type in model_types:gmatch("%S+") do
    by_model_type[model_type] = class
  end
end

---The name of the class that AutoTokenizer picks.
---@param config table tokenizer_config.json
---@param model_config table config.json
---@return string?
function classes.choose(config, model_config)
  local registered = by_model_type[model_config.model_type]
  if registered == classes.GENERIC or model_config.model_type == "qwen2" then -- whose files often name a wrong one
    return registered
  end
  return fields.optional(config, "tokenizer_class", "string")
    or fields.optional(model_config, "tokenizer_class", "string")
    or registered
end

---@param name? string
---@return tycho.tokenizers.Class?
function classes.find(name)
  return name and known[name:gsub("Fast$", "")] or nil
end

---Whether a file is of the kind that a class builds. One that is not would come out as nonsense.
---@param class tycho.tokenizers.Class
---@param file table A tokenizer.json that has been checked.
---@param model_type string
---@return boolean
function classes.fits(class, file, model_type)
  return class.model == model_type and not class.byte_level == not find_part(file.pre_tokenizer, "ByteLevel")
end

return classes
