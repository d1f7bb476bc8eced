---The arguments of `transcribe`, and the settings of generation_config.json behind them.
local check = require("tycho.check")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local options = {}

local function of_type(kind)
  return {
    verify = function(name, value)
      check.type(name, value, kind)
    end,
  }
end

---What generation_config.json may say, and for some of it the options of `transcribe`. Its ids count from 0.
options.settings = {
  decoder_start_token_id = S.natural(),
  eos_token_id = S.natural(50256),
  no_timestamps_token_id = S.natural(),
  prev_sot_token_id = S.natural(),
  suppress_tokens = S.list(S.natural(), {}),
  begin_suppress_tokens = S.list(S.natural(), {}),
  forced_decoder_ids = S.table(),
  lang_to_id = S.table(),
  task_to_id = S.table(),
  language = of_type("string"),
  task = of_type("string"),
  return_timestamps = of_type("boolean"),
  max_initial_timestamp_index = S.natural(),
  max_length = S.count(),
  max_new_tokens = S.count(),
  condition_on_prev_tokens = S.flag(false),
  compression_ratio_threshold = S.number(),
  logprob_threshold = of_type("number"),
  no_speech_threshold = S.probability(),
  num_beams = S.only(1),
  repetition_penalty = S.only(1),
  no_repeat_ngram_size = S.only(0),
  min_length = S.only(0),
  min_new_tokens = S.only(0),
  bad_words_ids = S.only(),
  sequence_bias = S.only(),
}

local OVERRIDES = "language? task? return_timestamps? max_new_tokens? condition_on_prev_tokens? "
  .. "compression_ratio_threshold? logprob_threshold? no_speech_threshold?"
options.read = check.signature(
  "transcribe",
  "samples sample_rate? * prompt? temperature? on_chunk? compile? " .. OVERRIDES,
  { temperature = 0, compile = true }
)

---The settings of the model, with those of the call over them.
---@param model tycho.models.Whisper
---@param args table
---@return table
function options.merge(model, args)
  local given = S.read({}, model.generation_config or model.config)
  given.decoder_start_token_id = given.decoder_start_token_id or model.config.decoder_start_token_id
  given.eos_token_id = type(given.eos_token_id) == "table"
      and #given.eos_token_id == 1
      and given.eos_token_id[1]
    or given.eos_token_id
  for name in OVERRIDES:gmatch("[%w_]+") do
    if args[name] ~= nil then
      given[name] = args[name]
    end
  end
  local settings = S.read(options.settings, given, "transcribe: ")
  settings.temperatures = type(args.temperature) == "table" and args.temperature or { args.temperature }
  check.that(
    settings.temperatures[1],
    "transcribe: temperature",
    "a number or a list of them",
    args.temperature
  )
  S.list(S.number()).verify("transcribe: temperature", settings.temperatures)
  check.type("transcribe: compile", args.compile, "boolean")
  check.type("transcribe: prompt", args.prompt or "", "string")
  check.type("transcribe: on_chunk", args.on_chunk or print, "function")
  if
    settings.no_speech_threshold and not (settings.logprob_threshold and settings.no_timestamps_token_id)
  then
    check.fail("transcribe: no_speech_threshold needs logprob_threshold, and a model with timestamps")
  elseif (args.prompt or settings.condition_on_prev_tokens) and not settings.prev_sot_token_id then
    local id = model.tokenizer:convert_tokens_to_ids("<|startofprev|>")
    settings.prev_sot_token_id = (
      id or check.fail("transcribe: the model has no token to start a prompt with")
    ) - 1
  end
  return settings
end

---@param model tycho.models.Whisper
---@param args table
---@return tycho.Tensor samples One channel, at the model's rate.
function options.samples(model, args)
  local x, rate = args.samples, model.preprocessor_config.sampling_rate
  local fits = check.is_tensor(x)
    and x:is_floating_point()
    and (x:dim() == 1 or x:dim() == 2 and #x >= 1 and #x <= 64)
  check.that(
    fits,
    "transcribe: samples",
    "floats [samples] or [channels, samples], as ty.audio.load gives",
    x
  )
  x = x:dim() == 2 and x:float():mean(1) or x
  if not x:isfinite():all():item() then
    check.fail("transcribe: the samples hold NaN or infinity")
  end
  check.range("transcribe: sample_rate", args.sample_rate or rate, 1)
  return ty.audio.resample(x, args.sample_rate or rate, rate)
end

---@param model tycho.models.Whisper
---@param settings table
---@param compile boolean
---@return tycho.models.WhisperRules
function options.rules(model, settings, compile)
  local size = model.config.vocab_size
  local function mask(...)
    local suppressed = ty.zeros({ size }, { dtype = "bool" })
    for _, list in ipairs({
      settings.suppress_tokens,
      { settings.return_timestamps and settings.no_timestamps_token_id or nil },
      ...,
    }) do
      for _, id in ipairs(list) do
        if id < size then
          suppressed[id + 1] = true
        end
      end
    end
    return suppressed:to(model.proj_out.weight.device)
  end
  local first_time = (settings.no_timestamps_token_id or size) + 2
  if settings.return_timestamps and first_time > size then
    check.fail(
      "transcribe: timestamps, which a long recording needs, need no_timestamps_token_id in generation_config.json"
    )
  end
  return {
    suppressed = mask(),
    suppressed_first = mask(settings.begin_suppress_tokens),
    first_time = first_time,
    timestamps = settings.return_timestamps,
    max_initial = settings.max_initial_timestamp_index,
    end_of_text = settings.eos_token_id + 1,
    temperature = 0,
    compile = compile,
  }
end

return options
