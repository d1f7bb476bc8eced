---Makes a tokenizer from a decoded tokenizer.json and tokenizer_config.json, as transformers would.
local AddedTokens = require("tycho.tokenizers.added_tokens")
local Tokenizer = require("tycho.tokenizers.tokenizer")
local check = require("tycho.check")
local classes = require("tycho.tokenizers.classes")
local decoders = require("tycho.tokenizers.decoders")
local fields = require("tycho.tokenizers.fields")
local native = require("tycho.native")
local post_processors = require("tycho.tokenizers.post_processors")
local steps = require("tycho.tokenizers.steps")

local NAMED = { "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token" }
local NO_LIMIT = 1e15 -- transformers writes 1e30

local model_fields = {
  BPE = {
    unk_token = { "string" },
    continuing_subword_prefix = { "string" },
    end_of_word_suffix = { "string" },
    fuse_unk = { "boolean", false },
    byte_fallback = { "boolean", false },
    ignore_merges = { "boolean", false },
  },
  WordPiece = {
    unk_token = { "string", "[UNK]" },
    continuing_subword_prefix = { "string", "##" },
    max_input_chars_per_word = { "number", 100 },
  },
  Unigram = { unk_id = { "number" }, byte_fallback = { "boolean", false } },
  WordLevel = { unk_token = { "string", "<unk>" } },
}

---A model's settings, without its vocabulary. Old files do not name the type.
local function model_settings(model)
  local guess = model.merges and "BPE"
    or model.max_input_chars_per_word and "WordPiece"
    or model.unk_id and "Unigram"
  local settings = { type = fields.optional(model, "type", "string", guess or "WordLevel") }
  if not model_fields[settings.type] then
    check.fail("the model %s is not supported", check.describe(settings.type))
  elseif fields.optional(model, "dropout", "number", 0) ~= 0 then
    check.fail("the model's dropout, which draws merges at random, is not supported")
  end
  for name, field in pairs(model_fields[settings.type]) do
    settings[name] = fields.optional(model, name, field[1], field[2])
  end
  return settings
end

local function table_or_json(model, name)
  return type(model[name]) == "string" and model[name] or fields.required(model, name, "table")
end

local function with_defaults(config, defaults)
  local whole = {}
  for _, source in ipairs({ defaults, config }) do
    for key, value in pairs(source) do
      whole[key] = value
    end
  end
  return whole
end

---The special tokens that have names, in the order in which new ones get ids, and those that have none.
local function special_tokens(config, class)
  local extra = fields.optional(config, "extra_special_tokens", "table", {})
  local given, names = with_defaults(config, extra[1] and {} or extra), {}
  for name, value in pairs(given) do
    if
      type(name) == "string"
      and name:find("_token$")
      and (type(value) == "string" or type(value) == "table")
    then
      names[#names + 1] = name
    end
  end
  local places = {}
  for place, name in ipairs(NAMED) do
    places[name] = tostring(place)
  end
  table.sort(names, function(a, b)
    return (places[a] or "_" .. a) < (places[b] or "_" .. b)
  end)
  local tokens, by_name = {}, {}
  for i, name in ipairs(names) do
    tokens[i] = AddedTokens.read(given[name], true)
    tokens[i].special, by_name[name] = true, tokens[i].content
  end
  local unnamed = {}
  extra = extra[1] and extra or fields.optional(config, "additional_special_tokens", "table", {})
  for i, token in
    ipairs(not extra[1] and class and class.extra_tokens and class.extra_tokens(config) or extra)
  do
    tokens[#tokens + 1] = AddedTokens.read(token, true)
    unnamed[i] = tokens[#tokens].content
  end
  return tokens, by_name, unnamed
end

local function add_tokens(added, lists, special, by_name)
  for _, list in ipairs(lists) do
    for _, token in ipairs(AddedTokens.read_all(list)) do
      added:add(token)
    end
  end
  for _, token in ipairs(special) do
    if not added.by_content[token.content] then
      added:add(token)
    end
  end
  for _, content in pairs(by_name) do
    (added.by_content[content] or {}).special = true
  end
end

local function template_of(tokens, config)
  local bos = fields.optional(config, "add_bos_token", "boolean") and tokens.bos_token
  local eos = fields.optional(config, "add_eos_token", "boolean") and tokens.eos_token
  local single, pair = {}, {}
  for i, item in ipairs({ bos or false, "$A", eos or false, bos or false, "$B", eos or false }) do
    single[#single + 1], pair[#pair + 1] = i <= 3 and item or nil, item or nil
  end
  return single, pair, #single + 1
end

local function post_processor(tokenizer, file, class, config)
  local template = class and class.template
  if not template and fields.optional(file, "post_processor", "table") then
    return file.post_processor
  end
  local single, pair, second = (template or template_of)(
    setmetatable({}, {
      __index = function(_, name)
        return tokenizer[name] or template and check.fail("%s is missing", name)
      end,
    }),
    config
  )
  return post_processors.describe(single, pair, second, function(token)
    return (
      tokenizer:convert_tokens_to_ids(token) or check.fail("the vocabulary lacks %s", check.describe(token))
    ) - 1
  end)
end

local function side(config, name, part)
  local value = fields.optional(config, name, "string")
    or fields.optional(part, "direction", "string", "right"):lower()
  check.one_of(name, value, { "left", "right" })
  return value
end

local function chat_template(config)
  if type(config.chat_template) ~= "table" then
    return fields.optional(config, "chat_template", "string")
  end
  local by_name = {}
  for key, entry in pairs(config.chat_template) do
    if type(entry) == "table" then
      by_name[fields.required(entry, "name", "string")] = fields.required(entry, "template", "string")
    else
      by_name[key] = fields.required(config.chat_template, key, "string")
    end
  end
  return by_name
end

---Nil for a class of transformers that Tycho does not know.
local function input_names(config)
  local name = fields.optional(config, "tokenizer_class", "string", classes.GENERIC)
  local class = classes.find(name)
  local names =
    fields.optional(config, "model_input_names", "table", class and class.defaults.model_input_names)
  if names or class or name == classes.GENERIC or name == "TokenizersBackend" then
    return { unpack(names or { "input_ids", "attention_mask" }) }
  end
end

---What a class needs to build the same parts again.
local function saved_settings(config, class)
  local settings = {}
  for key, value in pairs(config) do
    if type(value) ~= "table" and type(key) == "string" and not key:find("_file$") then
      settings[key] = value
    end
  end
  if
    not class and classes.find(fields.optional(config, "tokenizer_class", "string"))
    or type(config.tokenizer_class) ~= "string"
  then
    settings.tokenizer_class = classes.GENERIC -- or the class would replace the parts that were kept
  end
  settings.name_or_path, settings.chat_template = nil, nil
  return settings
end

---@param file table tokenizer.json
---@param given table tokenizer_config.json
---@param rebuild? boolean Whether the class replaces the file's parts: by default, if it fits them.
---@return tycho.Tokenizer
return function(file, given, rebuild)
  for _, read in ipairs({ steps.of_normalizer, steps.of_pre_tokenizer, decoders.read, post_processors.read }) do
    read(file) -- an unknown part is refused even if a class would replace it
  end
  local model = fields.required(file, "model", "table")
  local settings = model_settings(model)
  local class = classes.find(fields.optional(given, "tokenizer_class", "string"))
  class = class and (rebuild or classes.fits(class, file, settings.type)) and class or nil
  local padding = fields.optional(file, "padding", "table", {})
  local config = with_defaults(given, class and class.defaults or { pad_token = padding.pad_token })
  local special, by_name, unnamed = special_tokens(config, class)

  local parts = class and class.parts(with_defaults(by_name, config), file) or {}
  if class and rebuild ~= false then
    settings = model_settings(parts.model)
  else
    local decoder = fields.optional(file, "decoder", "table", parts.decoder)
    class, parts =
      nil, { normalizer = file.normalizer, pre_tokenizer = file.pre_tokenizer, decoder = decoder }
  end
  parts.model = settings
  local merges = settings.type == "BPE" and table_or_json(model, "merges") or {}
  local vocabulary = native.token_model(settings, table_or_json(model, "vocab"), merges)

  local added = AddedTokens.new(vocabulary, steps.of_normalizer(parts))
  local in_file = fields.optional(file, "added_tokens", "table", {})
  local in_config = fields.optional(config, "added_tokens_decoder", "table")
  add_tokens(added, { class and in_config and {} or in_file, in_config }, special, by_name)
  if class and class.adjust then
    class.adjust(added, special, with_defaults(by_name, config))
  end

  local limit = fields.optional(config, "model_max_length", "number")
    or fields.optional(config, "max_len", "number")
  local cleans = fields.optional(config, "clean_up_tokenization_spaces", "boolean", false)
  local self = with_defaults(by_name, {
    model_max_length = limit and limit < NO_LIMIT and limit or nil,
    model_input_names = input_names(given),
    padding_side = side(config, "padding_side", padding),
    truncation_side = side(config, "truncation_side", fields.optional(file, "truncation", "table", {})),
    chat_template = chat_template(config),
    clean_up_tokenization_spaces = cleans and settings.type ~= "BPE",
    split_special_tokens = fields.optional(config, "split_special_tokens", "boolean", false),
    errors = "replace",
    _ = {
      model = vocabulary,
      added = added,
      pre_tokenizer = steps.of_pre_tokenizer(parts),
      stages = decoders.read(parts),
      pipelines = {},
      parts = parts,
      class = class or {},
      unnamed = unnamed,
      config = saved_settings(config, class),
    },
  })
  setmetatable(self, Tokenizer)
  parts.post_processor = post_processor(self, file, class, config)
  self._.templates = post_processors.read(parts)
  self:encode("") -- which compiles the patterns
  return self
end
