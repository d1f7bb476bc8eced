-- Decoded tokenizer.json files that are small enough to work out by hand. Their ids count from 0.
local samples = {}

local function with(description, changes)
  for key, value in pairs(changes or {}) do
    description[key] = value
  end
  return description
end

local function bytes_spelt(spell)
  local vocab = {}
  for byte = 0, 255 do
    vocab[spell(byte)] = byte
  end
  return vocab
end

-- Each byte's id is the byte. Then come "he", " t", " the" and "ll".
function samples.byte_level(changes)
  local shifted = 255
  local vocab = bytes_spelt(function(byte)
    local is_visible = string.char(byte):find("[!-~\161-\172\174-\255]")
    shifted = shifted + (is_visible and 0 or 1)
    local code = is_visible and byte or shifted
    return code < 128 and string.char(code) or string.char(192 + math.floor(code / 64), 128 + code % 64)
  end)
  return with({
    pre_tokenizer = { type = "ByteLevel", add_prefix_space = false },
    decoder = { type = "ByteLevel" },
    model = {
      type = "BPE",
      vocab = with(vocab, { he = 256, ["Ġt"] = 257, ["Ġthe"] = 258, ll = 259 }),
      merges = { "h e", "Ġ t", { "Ġt", "he" }, "l l" },
    },
  }, changes)
end

function samples.byte_fallback(changes)
  local vocab = bytes_spelt(function(byte)
    return ("<0x%02X>"):format(byte)
  end)
  return with({
    pre_tokenizer = { type = "Metaspace", replacement = "▁", prepend_scheme = "first", split = false },
    decoder = {
      type = "Sequence",
      decoders = {
        { type = "Replace", pattern = { String = "▁" }, content = " " },
        { type = "ByteFallback" },
        { type = "Fuse" },
        { type = "Strip", content = " ", start = 1, stop = 0 },
      },
    },
    model = {
      type = "BPE",
      byte_fallback = true,
      vocab = with(vocab, { ["▁"] = 256, a = 257, ["▁a"] = 258 }),
      merges = { "▁ a" },
    },
  }, changes)
end

samples.WORDS = { "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "un", "##do", "." }

function samples.word_piece(changes)
  local vocab = {}
  for id, token in ipairs(samples.WORDS) do
    vocab[token] = id - 1
  end
  return with({
    normalizer = { type = "BertNormalizer" },
    pre_tokenizer = { type = "BertPreTokenizer" },
    post_processor = { type = "BertProcessing", cls = { "[CLS]", 2 }, sep = { "[SEP]", 3 } },
    decoder = { type = "WordPiece" },
    model = { type = "WordPiece", vocab = vocab },
  }, changes)
end

function samples.unigram(changes)
  return with({
    normalizer = { type = "NFKC" },
    model = {
      type = "Unigram",
      unk_id = 0,
      vocab = { { "<unk>", 0 }, { "a", -2 }, { "b", -2 }, { "c", -5.5 }, { "ab", -1 }, { "bc", -3 } },
    },
  }, changes)
end

return samples
