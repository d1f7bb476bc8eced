---The options of `generate`: those of the call, over those of the model's generation_config.json.
local check = require("tycho.check")
local S = require("tycho.models.pretrained.settings")

local options = {}

options.signature = "prompt * max_new_tokens? temperature? top_k? top_p? stop? on_token? compile? min_p? do_sample? "
  .. "repetition_penalty? min_new_tokens? eos_token_id? stop_strings? tokenizer? cache?"

---What generation_config.json may say.
options.settings = {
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
  options.settings[name] = S.only()
end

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

---@return integer[][] prompts
---@return boolean is_batch
---@return integer longest
local function read_prompts(prompt, vocabulary)
  prompt = check.is_tensor(prompt) and prompt:totable() or prompt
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

local function read_stops(args, file)
  local ids, strings = {}, {}
  for _, id in ipairs(args.eos_token_id == nil and as_list(file.eos_token_id) or {}) do
    check.that(type(id) == "number" and id % 1 == 0, "generate: the model's eos_token_id", "an id", id)
    ids[id + 1] = true
  end
  local given =
    { as_list(args.eos_token_id), as_list(args.stop), as_list(args.stop_strings or file.stop_strings) }
  for _, list in ipairs(given) do
    for _, stop in ipairs(list) do
      if type(stop) == "string" and stop ~= "" then
        strings[#strings + 1] = stop
      else
        check.that(is_id(stop, math.huge), "generate: each stop", "an id or a text", stop)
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

---@param model tycho.models.Decoder
---@param args table
---@param has_limit boolean Whether the call itself gave `max_new_tokens`.
---@return tycho.models.GenerateOptions
function options.resolve(model, args, has_limit)
  local stated = model:generation_defaults()
  local file = S.read(options.settings, stated, "generate: model.generation_config.")
  file.states_top_k = stated.top_k ~= nil
  local prompts, is_batch, longest = read_prompts(args.prompt, model.config.vocab_size)
  local limit = not has_limit
    and (file.max_new_tokens or (file.max_length or 0) > longest and file.max_length - longest)
  local resolved = {
    prompts = prompts,
    is_batch = is_batch,
    limit = limit or args.max_new_tokens,
    min_new_tokens = args.min_new_tokens or file.min_new_tokens,
    sampling = read_sampling(args, file),
    repetition_penalty = args.repetition_penalty or file.repetition_penalty,
    suppressed = {},
    tokenizer = args.tokenizer or model.sessions.tokenizer,
    on_token = args.on_token,
    cache = args.cache,
    compile = args.compile,
  }
  for i, id in ipairs(file.suppress_tokens) do
    resolved.suppressed[i] = id + 1
  end
  resolved.stop_ids, resolved.stop_strings = read_stops(args, file)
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
