---The tokens that tell Whisper the language and the task. Ids in the settings count from 0.
local check = require("tycho.check")
local language_token = require("tycho.tokenizers.whisper").language_token

local prompt = {}

local function id_in(settings, field, key)
  local id = (settings[field] or {})[key]
  check.that(id == nil or type(id) == "number" and id % 1 == 0 and id >= 0, "each of " .. field, "an id", id)
  return id and id + 1
end

local function language_id(settings)
  local name = settings.language:lower()
  local id = id_in(settings, "lang_to_id", name) or id_in(settings, "lang_to_id", language_token(name))
  local wanted =
    'one in the model\'s generation_config.json, by a code such as "fr" or a name such as "french"'
  check.that(id, "transcribe: language", wanted, settings.language)
  return id
end

---The language whose token has the highest of the logits.
local function detect(settings, logits)
  local ids = {}
  for token in pairs(settings.lang_to_id) do
    ids[#ids + 1] = id_in(settings, "lang_to_id", token)
  end
  table.sort(ids)
  return ids[logits:index_select(1, logits:new_tensor(ids, { dtype = "int64" })):argmax():item()]
end

---Older files list the tokens as [place, id], with null for a language that is to be detected.
local function forced_tokens(settings)
  local tokens = {}
  for i, pair in ipairs(settings.forced_decoder_ids or {}) do
    check.that(
      type(pair) == "table" and pair[1] == i,
      "each of forced_decoder_ids",
      ("[%d, id], in turn"):format(i),
      pair
    )
    tokens[i] = type(pair[2]) == "number" and pair[2] + 1
  end
  return tokens
end

---Makes the tokens that start each window. The options are checked first; the function that is returned takes a way
---to get the logits after the start token, which it calls if the language must be detected.
---@param settings table
---@return fun(first_logits: fun(start: integer): tycho.Tensor): integer[], string?
function prompt.maker(settings)
  if settings.is_multilingual == false then -- asking for what it does anyway is no fault
    local language = (settings.language or "en"):lower()
    check.that(language_token(language) == "<|en|>", "transcribe: language", '"en" for this model', language)
    check.that(settings.task ~= "translate", "transcribe: task", '"transcribe" for this model', settings.task)
    settings.language, settings.task = nil, nil
  end
  local chosen = settings.language or settings.task
  local middle = chosen and { settings.language and language_id(settings) or false }
    or forced_tokens(settings)
  if chosen then
    middle[2] = id_in(settings, "task_to_id", settings.task or "transcribe")
    check.that(
      middle[2] or not settings.task,
      "transcribe: task",
      "one in the model's generation_config.json",
      settings.task
    )
  end

  return function(first_logits)
    local tokens, language =
      { settings.decoder_start_token_id + 1 }, settings.is_multilingual == false and "en" or nil
    local no_timestamps = settings.no_timestamps_token_id and settings.no_timestamps_token_id + 1
    middle[1] = middle[1]
      or next(settings.lang_to_id or {}) ~= nil and detect(settings, first_logits(tokens[1]))
    for _, id in ipairs(middle) do
      tokens[#tokens + 1] = id ~= no_timestamps and id or nil
    end
    tokens[#tokens + 1] = not settings.return_timestamps and no_timestamps or nil
    for token in pairs(settings.lang_to_id or {}) do
      language = id_in(settings, "lang_to_id", token) == middle[1] and token:match("%w+") or language
    end
    return tokens, language
  end
end

return prompt
