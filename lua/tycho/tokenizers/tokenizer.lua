local AddedTokens = require("tycho.tokenizers.added_tokens")
local check = require("tycho.check")
local decoders = require("tycho.tokenizers.decoders")
local ffi = require("ffi")
local methods = require("tycho.support.methods")
local post_processors = require("tycho.tokenizers.post_processors")
local ty = require("tycho")

---Turns text into ids and back. Its ids are those of transformers plus one.
---
---Each special token, such as `eos_token`, is a field that may be set, and `eos_token_id` follows it.
---@class tycho.Tokenizer
---@field bos_token? string
---@field eos_token? string
---@field pad_token? string
---@field bos_token_id? integer
---@field eos_token_id? integer
---@field pad_token_id? integer
---@field special_tokens_map table<string, string> The special tokens by their fields' names.
---@field model_max_length? integer
---@field model_input_names? string[] Which results of `batch` the model was trained with.
---@field padding_side "left"|"right"
---@field truncation_side "left"|"right"
---@field chat_template? string|table<string, string>
---@field clean_up_tokenization_spaces boolean
---@field split_special_tokens boolean
---@field errors "replace"|"keep" What `decode` does with bytes that are no whole character.
---@field _ table What it was built into.
---@field [string] any
local Tokenizer = methods.of("tokenizer")

local function special_tokens_map(self)
  local map = {}
  for name, value in pairs(self) do
    map[name] = type(value) == "string" and name:find("_token$") and value or nil
  end
  return map
end

local function token_field(key)
  return type(key) == "string" and key:match("^(.+_token)_id$")
end

function Tokenizer:__index(key)
  if Tokenizer[key] then
    return Tokenizer[key]
  elseif key == "special_tokens_map" then
    return special_tokens_map(self)
  end
  local token = token_field(key) and rawget(self, token_field(key))
  return token and self:convert_tokens_to_ids(token) or nil
end

function Tokenizer:__newindex(key, value)
  if token_field(key) then
    key, value =
      token_field(key),
      value and (self:convert_ids_to_tokens(value) or check.fail("%s: no token has the id %d", key, value))
  end
  rawset(self, key, value)
end

function Tokenizer:__tostring()
  return ("Tokenizer(%s, %d ids)"):format(self._.parts.model.type, self:size())
end

local function or_field(self, options, name)
  if options[name] == nil then
    return self[name]
  end
  return options[name]
end

---The largest id, which is how many rows an embedding needs.
---
---    local embedding = nn.Embedding(tokenizer:size(), 64)
---@return integer
function Tokenizer:size()
  return self._.added.last_id
end

local function each(values, convert)
  local converted = {}
  for i, value in ipairs(values) do
    converted[i] = convert(value) or check.fail("%s is not in the vocabulary", check.describe(value))
  end
  return converted
end

---The id of a token as the vocabulary spells it, or nil if there is none; or the ids of a list of tokens.
---
---    local stop = tokenizer:convert_tokens_to_ids("<|im_end|>")
---@param tokens string|string[]
---@return any
function Tokenizer:convert_tokens_to_ids(tokens)
  local state = self._
  local function id_of(token)
    check.type("convert_tokens_to_ids: a token", token, "string")
    local added = state.added.by_content[token]
    return added and added.id or (state.model:id(token))
  end
  return type(tokens) == "table" and each(tokens, id_of) or id_of(tokens)
end

local function token_of(state, id, owner)
  if type(id) ~= "number" or id < 1 or id % 1 ~= 0 then
    check.fail("%s: %s is not an id from 1 to %d", owner, check.describe(id), state.added.last_id)
  end
  local added = state.added.by_id[id]
  return added and added.text or (state.model:token(id))
end

---The token of an id as the vocabulary spells it, or nil if there is none; or the tokens of a list of ids.
---
---    print(table.concat(tokenizer:convert_ids_to_tokens(tokenizer:encode("unbelievable")), " "))
---@param ids integer|integer[]|tycho.Tensor
---@return any
function Tokenizer:convert_ids_to_tokens(ids)
  local state = self._
  local function convert(id)
    return token_of(state, id, "convert_ids_to_tokens")
  end
  ids = check.is_tensor(ids) and ids:totable() or ids
  return type(ids) == "table" and each(ids, convert) or convert(ids)
end

local read_adding = check.signature("add_tokens", "* special_tokens?")

---Adds texts that are one token wherever they stand, and returns how many ids are new.
---
---    tokenizer:add_tokens({ "<tool>", { content = "<pad>", lstrip = true } }, { special_tokens = true })
---@param tokens (string|table)[]
---@param options? { special_tokens?: boolean }
---@return integer
function Tokenizer:add_tokens(tokens, options)
  local state, special = self._, read_adding(options).special_tokens
  check.list("add_tokens: tokens", tokens)
  local before, trial = state.added.last_id, state.added:copy()
  for _, token in ipairs(tokens) do
    trial:add(AddedTokens.read(token, special))
  end
  -- Only once they are accepted does anything change.
  state.pipelines = { [false] = trial:pipeline(state.pre_tokenizer, false) }
  state.added = trial
  return trial.last_id - before
end

local ENCODING =
  "text_pair? add_special_tokens? split_special_tokens? max_length? truncation? truncation_side?"
local read_encoding = check.signature("encode", "* " .. ENCODING, { add_special_tokens = true })

local function resolve_truncation(self, owner, args)
  if args.truncation == nil then
    args.truncation = args.max_length ~= nil
  end
  if args.truncation == true then
    args.truncation = "longest_first"
  elseif args.truncation then
    check.one_of(owner .. ": truncation", args.truncation, { "longest_first", "only_first", "only_second" })
  end
  args.max_length = args.max_length or self.model_max_length
  if args.max_length and args.truncation then
    check.natural(owner .. ": max_length", args.max_length)
  end
  args.truncation = args.max_length and args.truncation
  args.truncation_side = or_field(self, args, "truncation_side")
  check.one_of(owner .. ": truncation_side", args.truncation_side, { "left", "right" })
  return args
end

local function encode(self, owner, text, text_pair, args)
  local state, split, texts = self._, or_field(self, args, "split_special_tokens") and true or false, {}
  state.pipelines[split] = state.pipelines[split] or state.added:pipeline(state.pre_tokenizer, split)
  for i = 1, text_pair == nil and 1 or 2 do
    local given = select(i, text, text_pair)
    check.type(owner .. (i == 1 and ": text" or ": text_pair"), given, "string")
    texts[i] = state.pipelines[split]:run(given, state.model)
  end
  return post_processors.apply(state.templates[#texts], texts, args)
end

---The ids of a text's tokens, with the special tokens that the model expects around them.
---
---    local ids = tokenizer:encode("The stars", { add_special_tokens = false })
---@param text string UTF-8.
---@param options? { text_pair?: string, add_special_tokens?: boolean, split_special_tokens?: boolean, max_length?: integer, truncation?: boolean|string, truncation_side?: string }
---@return integer[]
function Tokenizer:encode(text, options)
  local args = resolve_truncation(self, "encode", read_encoding(options))
  return (encode(self, "encode", text, args.text_pair, args))
end

local read_batch = check.signature(
  "batch",
  "* " .. ENCODING .. " padding? padding_side? pad_to_multiple_of? device?",
  { add_special_tokens = true, padding = "longest", pad_to_multiple_of = 1 }
)

local function padded_length(rows, args)
  local length = 0
  for _, row in ipairs(rows) do
    length = math.max(length, #row)
  end
  if args.padding == "max_length" then
    check.natural('batch: with padding = "max_length", max_length', args.max_length)
    length = math.max(length, args.max_length)
  end
  return math.ceil(length / args.pad_to_multiple_of) * args.pad_to_multiple_of
end

---Encodes texts, or pairs of texts, and pads them to one length.
---
---    local ids, mask = tokenizer:batch({ "A short text", "and a rather longer one" }, { max_length = 128 })
---@param texts (string|string[])[]
---@param options? table Those of `encode`, and padding, padding_side, pad_to_multiple_of and device.
---@return tycho.Tensor ids int64 [texts, length].
---@return tycho.Tensor attention_mask bool, and false for padding.
---@return tycho.Tensor token_type_ids int64, from 1.
function Tokenizer:batch(texts, options)
  check.list("batch: texts", texts)
  local args = resolve_truncation(self, "batch", read_batch(options))
  local side, seconds = or_field(self, args, "padding_side"), args.text_pair
  check.one_of("batch: padding_side", side, { "left", "right" })
  check.one_of(
    "batch: padding",
    args.padding == true and "longest" or args.padding,
    { "longest", "max_length" }
  )
  check.positive_integer("batch: pad_to_multiple_of", args.pad_to_multiple_of)
  check.that(
    not seconds or type(seconds) == "table" and #seconds == #texts,
    "batch: text_pair",
    "a list as long as the texts",
    seconds
  )
  local rows, types = {}, {}
  for i = 1, #texts do
    local text, second = texts[i], seconds and seconds[i]
    if type(text) == "table" and #text == 2 and not seconds then
      text, second = text[1], text[2]
    end
    rows[i], types[i] = encode(self, "batch", text, second, args)
  end

  local shape = { #rows, padded_length(rows, args) }
  local ids = ty.full(shape, self.pad_token_id or self.eos_token_id or 1, { dtype = "int64" })
  local mask, type_ids = ty.zeros(shape, { dtype = "bool" }), ty.ones(shape, { dtype = "int64" })
  local id_at, mask_at = ffi.cast("int64_t *", ids:data_ptr()), ffi.cast("bool *", mask:data_ptr())
  local type_at = ffi.cast("int64_t *", type_ids:data_ptr())
  for i, row in ipairs(rows) do
    local before = (i - 1) * shape[2] + (side == "left" and shape[2] - #row or 0) - 1
    for j = 1, #row do
      id_at[before + j], mask_at[before + j], type_at[before + j] = row[j], true, types[i][j]
    end
  end
  local device = args.device or "cpu"
  return ids:to(device), mask:to(device), type_ids:to(device)
end

local DECODING = "* skip_special_tokens? clean_up_tokenization_spaces? errors?"
local read_decoding, read_streaming = check.signature("decode", DECODING), check.signature("stream", DECODING)

---A function that takes each id and then nil, and passes the text on to `emit`.
local function decoder(self, owner, args, emit)
  local state, errors = self._, or_field(self, args, "errors")
  check.one_of(owner .. ": errors", errors, { "replace", "keep" })
  local mode = { streaming = owner == "stream", keep_bytes = errors == "keep" }
  function mode.is_added(token)
    return state.added.by_content[token] and not state.model:id(token)
  end
  emit = state.class.stage and state.class.stage(emit, mode) or emit
  emit = or_field(self, args, "clean_up_tokenization_spaces") and decoders.clean_up(emit, mode) or emit
  for i = #state.stages, 1, -1 do
    emit = state.stages[i](emit, mode)
  end
  local prompt, is_first, in_prompt = args.skip_special_tokens and state.class.prompt or {}, true, false
  return function(id)
    if id == nil then
      return emit(nil)
    end
    local token, added = token_of(state, id, owner), state.added.by_id[id]
    if token then
      in_prompt, is_first = is_first and token == prompt[1] or in_prompt and token ~= prompt[2], false
      if not (in_prompt or args.skip_special_tokens and added and added.special) then
        emit(token)
      end
    end
  end
end

---The text that the ids stand for. Ids past the vocabulary, which some models have rows for, give nothing.
---
---    print(tokenizer:decode(ids, { skip_special_tokens = true }))
---@param ids integer|integer[]|tycho.Tensor
---@param options? { skip_special_tokens?: boolean, clean_up_tokenization_spaces?: boolean, errors?: string }
---@return string
function Tokenizer:decode(ids, options)
  local list = check.is_tensor(ids) and ids.ndim == 1 and ids:totable()
    or type(ids) == "number" and { ids }
    or ids
  check.that(type(list) == "table", "decode: ids", "a list or a tensor of one dimension", ids)
  check.list("decode: ids", list)
  local pieces = {}
  local feed = decoder(self, "decode", read_decoding(options), function(piece)
    pieces[#pieces + 1] = piece
  end)
  for _, id in ipairs(list) do
    feed(id)
  end
  feed(nil)
  return table.concat(pieces)
end

---Makes a function that takes one id after another and returns the whole characters that each completes. Called
---with no id, it returns what it still holds and starts afresh.
---
---    local text_of = tokenizer:stream()
---    for _, id in ipairs(ids) do io.write(text_of(id)) end
---    print(text_of())
---@param options? table Those of `decode`.
---@return fun(id?: integer): string
function Tokenizer:stream(options)
  local args, text = read_streaming(options), ""
  local function collect(piece)
    text = text .. (piece or "")
  end
  local feed = decoder(self, "stream", args, collect)
  return function(id)
    text = ""
    feed(id)
    feed = id and feed or decoder(self, "stream", args, collect)
    return text
  end
end

---A conversation as the text that the model was trained to continue. Encode it without special tokens.
---
---    local prompt = tokenizer:apply_chat_template({ { role = "user", content = "Hi" } }, { add_generation_prompt = true })
---@param messages table[]
---@param options? table
---@return string
function Tokenizer:apply_chat_template(messages, options)
  return require("tycho.tokenizers.chat").apply(self, messages, options)
end

---Writes the tokenizer into a folder, which it makes, for Tycho and transformers to open.
---
---    tokenizer:save_pretrained("tuned")
---@param path string
function Tokenizer:save_pretrained(path)
  require("tycho.tokenizers.saving")(self, path)
end

return Tokenizer
