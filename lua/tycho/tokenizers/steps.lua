---The normalisers and pre-tokenizers of tokenizer.json, each as a few of the steps in core/text/pipeline.h.
local bit = require("bit")
local check = require("tycho.check")
local ffi = require("ffi")
local fields = require("tycho.tokenizers.fields")
local patterns = require("tycho.tokenizers.patterns")

local steps = {}

local SPACE, WORD = patterns.SPACE, patterns.WORD
local PUNCTUATION = [=[[!-/:-@\[-`{-~\p{P}]]=]
local CHINESE = [=[[\x{4E00}-\x{9FFF}\x{3400}-\x{4DBF}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}]=]
  .. [=[\x{2B920}-\x{2CEAF}\x{F900}-\x{FAFF}\x{2F800}-\x{2FA1F}]]=]
local GPT2_WORD = ([['(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^_\p{L}\p{N}]+|[_]+(?![^_])|[_]+]]):gsub(
  "_",
  SPACE
)
local BEHAVIORS = { "Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous" }

local function flag(part, name, default)
  return fields.optional(part, name, "boolean", default)
end

local function replace(pattern, text)
  return { kind = "replace", pattern = pattern, text = text }
end

local function split(pattern, behavior, invert)
  check.one_of("behavior", behavior, BEHAVIORS)
  return { kind = "split", pattern = pattern, behavior = behavior, invert = invert }
end

local function normal_form(compose, compatible)
  return function()
    return { kind = "normalize", compose = compose, compatible = compatible }
  end
end

local digit_values = ffi.new("int8_t[256]") -- plus one, and 0 for what is no digit
for value, digit in ("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"):gmatch("()(.)") do
  digit_values[digit:byte()] = value
end

local function from_base64(text)
  local bytes, count, bits, held = ffi.new("uint8_t[?]", #text + 1), 0, 0, 0
  for i = 1, #text do
    local value = digit_values[text:byte(i)]
    if value > 0 then
      held, bits = bit.lshift(held, 6) + value - 1, bits + 6
      if bits >= 8 then
        bits = bits - 8
        bytes[count], count = bit.band(bit.rshift(held, bits), 255), count + 1
      end
    end
  end
  return ffi.string(bytes, count)
end

-- Each gives its steps, with false for one that its settings leave out.
local normalizers = {
  NFC = normal_form(true, false),
  NFD = normal_form(false, false),
  NFKC = normal_form(true, true),
  NFKD = normal_form(false, true),
}

function normalizers.Lowercase()
  return { kind = "lowercase" }
end

function normalizers.StripAccents()
  return replace([[\p{M}]], "")
end

function normalizers.Strip(part)
  return flag(part, "strip_left", true) and replace("\\A[" .. SPACE .. "]+", ""),
    flag(part, "strip_right", true) and replace(("(?<![_])[_]++\\z"):gsub("_", SPACE), "")
end

function normalizers.Replace(part)
  return replace(patterns.of(part), fields.required(part, "content", "string"))
end

function normalizers.Prepend(part)
  return { kind = "prepend", text = fields.required(part, "prepend", "string") }
end

function normalizers.ByteLevel()
  return { kind = "spell_bytes" }
end

function normalizers.Nmt()
  return replace([=[[\x01-\x08\x0B\x0E-\x1F\x7F\x8F\x9F]]=], ""),
    replace([=[[\t\n\f\r\x{1680}\x{200B}-\x{200F}\x{2028}\x{2029}\x{2581}\x{FEFF}\x{FFFD}]]=], " ")
end

function normalizers.Precompiled(part)
  return { kind = "map", text = from_base64(fields.required(part, "precompiled_charsmap", "string")) }
end

function normalizers.BertNormalizer(part)
  local clean, lowercase = flag(part, "clean_text", true), flag(part, "lowercase", true)
  local strip_accents = flag(part, "strip_accents", lowercase)
  return clean and replace([=[[\x00-\x08\x0B\x0C\x0E-\x1F\x7F-\x9F\x{FFFD}\p{Cf}\p{Co}]]=], ""),
    clean and replace("(?! )[" .. SPACE .. "]", " "),
    flag(part, "handle_chinese_chars", true) and { kind = "surround", pattern = CHINESE, text = " " },
    strip_accents and normalizers.NFD(),
    strip_accents and replace([[\p{Mn}]], ""),
    lowercase and normalizers.Lowercase()
end

local pre_tokenizers = {}

function pre_tokenizers.Split(part)
  return split(patterns.of(part), fields.required(part, "behavior", "string"), flag(part, "invert"))
end

function pre_tokenizers.Whitespace()
  return split(("[%s]+|[^%s%s]+"):format(WORD, WORD, SPACE), "Removed", true)
end

function pre_tokenizers.WhitespaceSplit()
  return split("[" .. SPACE .. "]+", "Removed")
end

function pre_tokenizers.Punctuation(part)
  return split(PUNCTUATION, fields.optional(part, "behavior", "string", "Isolated"))
end

function pre_tokenizers.BertPreTokenizer()
  return pre_tokenizers.WhitespaceSplit(), split(PUNCTUATION, "Isolated")
end

function pre_tokenizers.Digits(part)
  return split([[\p{N}]], flag(part, "individual_digits") and "Isolated" or "Contiguous")
end

function pre_tokenizers.CharDelimiterSplit(part)
  return split(patterns.literal(fields.required(part, "delimiter", "string")), "Removed")
end

function pre_tokenizers.ByteLevel(part)
  return flag(part, "add_prefix_space", true) and { kind = "prepend", text = " ", unless_present = true },
    flag(part, "use_regex", true) and split(GPT2_WORD, "Isolated"),
    normalizers.ByteLevel()
end

---The character that a "Metaspace" part has for a space, and where it puts one in front.
---@param part table
---@return string mark
---@return "always"|"first"|"never" scheme
function steps.metaspace(part)
  local mark = fields.required(part, "replacement", "string")
  check.that(mark:find("^.[\128-\191]*$"), "replacement", "one character", mark)
  local scheme = fields.optional(part, "prepend_scheme", "string", "always")
  check.one_of("prepend_scheme", scheme, { "always", "first", "never" })
  return mark, flag(part, "add_prefix_space", true) and scheme or "never"
end

function pre_tokenizers.Metaspace(part)
  local mark, scheme = steps.metaspace(part)
  return replace(" ", mark),
    scheme ~= "never" and {
      kind = "prepend",
      text = mark,
      unless_present = true,
      only_first = scheme == "first",
    },
    flag(part, "split", true) and split(patterns.literal(mark), "MergedWithNext")
end

local function lowered(description, stage, list, known)
  local all = {}
  for _, part in ipairs(fields.parts(description, stage, list, known)) do
    for _, step in ipairs({ known[part.type](part) }) do
      all[#all + 1] = step or nil
    end
  end
  return all
end

---@param description table A decoded tokenizer.json.
---@return table[]
function steps.of_normalizer(description)
  return lowered(description, "normalizer", "normalizers", normalizers)
end

---@param description table
---@return table[]
function steps.of_pre_tokenizer(description)
  return lowered(description, "pre_tokenizer", "pretokenizers", pre_tokenizers)
end

return steps
