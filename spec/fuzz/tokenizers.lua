-- The targets for a tokenizer's files.
local json = require("cjson")
local mutate = require("spec.fuzz.mutate")
local samples = require("spec.tokenizers.samples")
local shell = require("spec.support.shell")
local ty = require("tycho")

local TEXT = "  Undo the <m> abc, a\u{301}ａ 日本 12\r\n🎉 <0x41> \0 ab "

local function listed(words)
  local list = {}
  for word in words:gmatch("%S+") do
    list[#list + 1] = word
  end
  return list
end

local function sequence(name, types)
  local parts = {}
  for i, kind in ipairs(listed(types)) do
    -- Every part has every setting, so that it stays valid when its type is changed.
    parts[i] = {
      type = kind,
      pattern = i % 2 == 0 and { String = "a" } or { Regex = [=[(?i:b)\s*|[^\w[.,]]{1,2}|\d*]=] },
      behavior = "Isolated",
      content = "b",
      prepend = "c",
      replacement = "▁",
      delimiter = "c",
      start = 1,
      stop = 1,
      precompiled_charsmap = "EAAAAACAAQBhDQAAAAAAgAAAAABiAA==", -- maps "a" to "b"
    }
  end
  return { type = "Sequence", [name] = parts }
end

local function descriptions()
  local added = {
    { id = 6, content = "<m>", lstrip = true, special = true },
    { id = 7, content = "ab", single_word = true, rstrip = true },
  }
  local template = require("tycho.tokenizers.post_processors").describe(
    { "a", "$A" },
    { "$A", "a", "$B" },
    2,
    string.len
  )
  local small =
    { type = "BPE", unk_token = "?", vocab = { ["?"] = 0, a = 1, b = 2, ab = 3 }, merges = { "a b" } }
  return {
    samples.word_piece({ added_tokens = added }),
    samples.byte_level({ model = small, post_processor = template }),
    samples.byte_fallback({ model = small, added_tokens = added }),
    samples.unigram({
      added_tokens = added,
      normalizer = sequence("normalizers", "Replace Precompiled NFKD Strip Prepend"),
      pre_tokenizer = sequence("pretokenizers", "Split Metaspace Digits"),
      decoder = sequence("decoders", "Replace Metaspace Fuse Strip"),
    }),
  }
end

local function encoded(values)
  for i, value in ipairs(values) do
    values[i] = json.encode(value)
  end
  return values
end

local function run(_, folder)
  local tokenizer = ty.tokenizers.from_pretrained(folder)
  local ids, text_of, pieces = tokenizer:encode(TEXT), tokenizer:stream(), {}
  for i = 1, #ids + 1 do
    pieces[i] = text_of(ids[i])
  end
  assert(table.concat(pieces) == tokenizer:decode(ids), "wrong result: the stream differs")
  tokenizer:batch({ TEXT, { "", TEXT } }, { max_length = 20 })
end

local function seeds()
  return encoded(descriptions())
end

local names = {
  type = listed(
    [[BPE WordPiece Unigram WordLevel NFC NFKC Lowercase StripAccents Strip Replace Prepend ByteLevel Nmt
    Precompiled BertNormalizer Split Whitespace Punctuation Digits CharDelimiterSplit Metaspace Fuse ByteFallback
    BPEDecoder CTC RobertaProcessing Sequence]]
  ),
  behavior = listed("Removed MergedWithPrevious MergedWithNext Contiguous"),
  Regex = listed([[.* \b (?=a) (?<=a)|$ \X (a|ab)*c [ \]]),
}

return {
  description = { file = "tokenizer.json", anonymous = true, seeds = seeds, run = run },
  parts = {
    file = "tokenizer.json",
    anonymous = true,
    seeds = seeds,
    run = run,
    mutate = function(bytes, _, random)
      local description = json.decode(bytes)
      mutate.tree(description, random, names)
      return json.encode(description)
    end,
  },
  settings = {
    file = "tokenizer_config.json",
    anonymous = true,
    run = run,
    seeds = function(folder)
      shell.write(folder .. "/tokenizer.json", json.encode(samples.word_piece()))
      local configs = {}
      for i, class in ipairs({ "BertTokenizer", "MPNetTokenizerFast", "PreTrainedTokenizerFast" }) do
        configs[i] = {
          tokenizer_class = class,
          do_lower_case = false,
          model_max_length = 9,
          padding_side = "left",
          pad_token = { content = "<m>", lstrip = true },
          cls_token = "[CLS]",
          additional_special_tokens = { "ab" },
          extra_special_tokens = { image_token = "<i>" },
          added_tokens_decoder = i > 1 and { ["11"] = { content = "the", special = true } } or nil,
          chat_template = { { name = "default", template = "x" } },
        }
      end
      return encoded(configs)
    end,
  },
}
