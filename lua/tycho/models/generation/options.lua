---The options of `generate`: those of the call, over those of the model's generation_config.json.
local check = require("tycho.check")
local S = require("tycho.models.pretrained.settings")

local options = {}

---What transformers has and Tycho lacks. A call may still turn one off.
local unsupported = {
  min_length = S.only(0),
  num_beams = S.only(1),
  num_return_sequences = S.only(1),
  no_repeat_ngram_size = S.only(0),
  typical_p = S.only(1),
  epsilon_cutoff = S.only(0),
  eta_cutoff = S.only(0),
  guidance_scale = S.only(1),
  encoder_repetition_penalty = S.only(1),
  token_healing = S.only(false),
}
for name in
  ([[bad_words_ids begin_suppress_tokens dola_layers exponential_decay_length_penalty force_words_ids
  forced_bos_token_id forced_eos_token_id penalty_alpha sequence_bias top_h watermarking_config]]):gmatch(
    "%S+"
  )
do
  unsupported[name] = S.only()
end

---What generation_config.json may say.
options.settings = S.extend(unsupported, {
  do_sample = S.flag(false),
  temperature = S.number(1),
  top_k = S.natural(50),
  top_p = S.probability(1),
  min_p = S.probability(0),
  repetition_penalty = S.positive(1),
  max_new_tokens = S.natural(),
  max_length = S.natural(),
  min_new_tokens = S.natural(0),
  suppress_tokens = S.list(S.natural(), {}),
})

local names = {}
for name in pairs(options.settings) do
  names[#names + 1] = name .. "?"
end
table.sort(names)
options.signature = "prompt * stop? on_token? compile? tokenizer? cache? attention_mask? eos_token_id? pad_token_id? "
  .. "stop_strings? "
  .. table.concat(names, " ")

---@class tycho.models.GenerateOptions
---@field prompts integer[][]
---@field is_batch boolean
---@field limit integer Of new tokens.
---@field min_new_tokens integer
---@field sampling tycho.models.Sampling
---@field repetition_penalty number
---@field suppressed integer[]
---@field stop_ids table<integer, true>
---@field stop_strings string[]
---@field tokenizer? any
---@field on_token? fun(id: integer, row: integer): boolean?
---@field cache? tycho.models.Cache
---@field compile? boolean

local function as_list(value)
  return type(value) == "table" and value or { value or nil }
end

local function is_id(id, vocabulary)
  return type(id) == "number" and id % 1 == 0 and id >= 1 and id <= vocabulary
end

local function as_table(value)
  return check.is_tensor(value) and value:totable() or value
end

---@return integer[][] prompts
---@return boolean is_batch
---@return integer longest
local function read_prompts(prompt, vocabulary)
  prompt = as_table(prompt)
  local is_batch, longest = type(prompt) == "table" and type(prompt[1]) == "table", 0
  local prompts = is_batch and prompt or { prompt }
  check.list("generate: prompt", prompts)
  for _, ids in ipairs(prompts) do
    check.that(
      type(ids) == "table" and #ids > 0,
      "generate: prompt",
      "a list of one id or more, or a list of those",
      ids
    )
    check.list("generate: prompt", ids)
    for i = 1, #ids do
      if not is_id(ids[i], vocabulary) then
        check.that(false, "generate: each id of the prompt", ("from 1 to %d"):format(vocabulary), ids[i])
      end
    end
    longest = math.max(longest, #ids)
  end
  return prompts, is_batch, longest
end

local function run_of(ids, id, first, step)
  local count = 0
  while ids[first + count * step] == id do
    count = count + 1
  end
  return count
end

-- `generate(tokenizer:batch(texts), options)` drops the mask, as Lua keeps only a call's first result there. Padding
-- shows as runs of one id that differ in length from row to row.
local function refuse_padding(prompts, id)
  for _, ids in ipairs(prompts) do
    if
      run_of(ids, id, 1, 1) ~= run_of(prompts[1], id, 1, 1)
      or run_of(ids, id, #ids, -1) ~= run_of(prompts[1], id, #ids, -1)
    then
      check.fail(
        "generate: the prompts may be padded with the id %d; pass the attention_mask that tokenizer:batch gives, "
          .. "or give them as lists",
        id
      )
    end
  end
end

---The prompts without their padding, which a mask marks. Without one, transformers takes the padding id in a tensor
---for padding, unless that id also ends a text.
local function without_padding(prompts, args, file, is_batch, tokenizer)
  local mask, kept = as_table(args.attention_mask), {}
  local stated = args.pad_token_id or type(file.pad_token_id) == "number" and file.pad_token_id + 1
  local padding = stated
  for _, id in ipairs(as_list(args.eos_token_id or file.eos_token_id)) do
    padding = (args.eos_token_id and id or id + 1) ~= padding and padding
  end
  local knows = check.has(tokenizer, "batch") -- it pads with its end token if it has no other
  local suspect = knows and (tokenizer.pad_token_id or tokenizer.eos_token_id) or stated
  if suspect and suspect ~= padding and not mask and check.is_tensor(args.prompt) then
    refuse_padding(prompts, suspect)
  end
  if not (mask or padding and check.is_tensor(args.prompt)) then
    return prompts
  end
  mask = mask and (is_batch and mask or { mask })
  for i, ids in ipairs(prompts) do
    local fits = not mask
      or type(mask) == "table" and #mask == #prompts and type(mask[i]) == "table" and #mask[i] == #ids
    check.that(fits, "generate: attention_mask", "in the shape of the prompt", args.attention_mask)
    kept[i] = {}
    for j, id in ipairs(ids) do
      if mask and mask[i][j] and mask[i][j] ~= 0 or not mask and id ~= padding then
        table.insert(kept[i], id)
      end
    end
    if not kept[i][1] then
      check.fail("generate: prompt %d is all padding", i)
    end
  end
  return kept
end

local function read_suppressed(args, file, vocabulary)
  local given, ids = args.suppress_tokens, {}
  check.list("generate: suppress_tokens", given or {})
  for _, id in ipairs(given or file.suppress_tokens) do
    check.that(not given or is_id(id, math.huge), "generate: each of suppress_tokens", "an id", id)
    id = given and id or id + 1
    ids[#ids + 1] = id <= vocabulary and id or nil
  end
  return ids
end

local function read_stops(args, file)
  local ids, strings = {}, {}
  for _, id in ipairs(args.eos_token_id == nil and as_list(file.eos_token_id) or {}) do
    check.that(type(id) == "number" and id % 1 == 0, "generate: the model's eos_token_id", "an id", id)
    ids[id + 1] = true
  end
  for _, kind in ipairs({
    { name = "eos_token_id", wanted = "an id", ids = true },
    { name = "stop", wanted = "an id or a text", ids = true, texts = true },
    { name = "stop_strings", wanted = "a text", texts = true, default = file.stop_strings },
  }) do
    local list = as_list(args[kind.name] or kind.default)
    check.list("generate: " .. kind.name, list)
    for _, stop in ipairs(list) do
      if kind.texts and type(stop) == "string" and stop ~= "" then
        strings[#strings + 1] = stop
      else
        check.that(kind.ids and is_id(stop, math.huge), "generate: each " .. kind.name, kind.wanted, stop)
        ids[stop] = true
      end
    end
  end
  return ids, strings
end

local function read_sampling(args, file)
  local asks = args.temperature or args.top_k or args.top_p or args.min_p
  local draws = args.do_sample or args.do_sample == nil and (asks or file.do_sample)
  local top_k = args.top_k or (file.do_sample or args.do_sample or file.states_top_k) and file.top_k
  return {
    temperature = draws and (args.temperature or file.temperature) or 0,
    top_k = top_k ~= 0 and top_k or nil,
    top_p = args.top_p or file.top_p,
    min_p = args.min_p or file.min_p,
  }
end

local function read_file(model, args)
  local stated = S.read({}, model:generation_defaults())
  for name, setting in pairs(unsupported) do
    if args[name] ~= nil then
      setting.verify("generate: " .. name, args[name])
      stated[name] = nil
    end
  end
  local file = S.read(options.settings, stated, "generate: the model's ")
  file.states_top_k = stated.top_k ~= nil
  return file
end

local function read_limit(args, file, longest)
  if args.max_length then
    local fits = is_id(args.max_length, math.huge) and args.max_length > longest
    check.that(
      fits,
      "generate: max_length",
      ("more than the prompt's %d ids"):format(longest),
      args.max_length
    )
    return args.max_length - longest
  end
  return file.max_new_tokens or (file.max_length or 0) > longest and file.max_length - longest
end

---@param model tycho.models.Decoder
---@param args table
---@param has_limit boolean Whether the call itself gave `max_new_tokens`.
---@return tycho.models.GenerateOptions
function options.resolve(model, args, has_limit)
  local file, vocabulary = read_file(model, args), model.config.vocab_size
  local prompts, is_batch, longest = read_prompts(args.prompt, vocabulary)
  local stop_ids, stop_strings = read_stops(args, file)
  local tokenizer = args.tokenizer or model.sessions.tokenizer
  local resolved = {
    prompts = without_padding(prompts, args, file, is_batch, tokenizer),
    is_batch = is_batch,
    limit = not has_limit and read_limit(args, file, longest) or args.max_new_tokens,
    min_new_tokens = args.min_new_tokens or file.min_new_tokens,
    sampling = read_sampling(args, file),
    repetition_penalty = args.repetition_penalty or file.repetition_penalty,
    suppressed = read_suppressed(args, file, vocabulary),
    stop_ids = stop_ids,
    stop_strings = stop_strings,
    tokenizer = tokenizer,
    on_token = args.on_token,
    cache = args.cache,
    compile = args.compile,
  }
  check.positive_integer("generate: pad_token_id", args.pad_token_id or 1)
  check.natural("generate: max_new_tokens", resolved.limit)
  check.natural("generate: min_new_tokens", resolved.min_new_tokens)
  options.settings.repetition_penalty.verify("generate: repetition_penalty", resolved.repetition_penalty)
  check.type("generate: do_sample", args.do_sample or false, "boolean")
  check.type("generate: compile", args.compile or false, "boolean")
  check.callable("generate: on_token", args.on_token or print)
  local decodes = not resolved.stop_strings[1] or check.has(resolved.tokenizer, "stream")
  check.that(decodes, "generate: tokenizer", "given to stop at a text", resolved.tokenizer)
  return resolved
end

return options
