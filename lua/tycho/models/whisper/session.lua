---Decodes one window of sound at a time. It holds the KV caches and the compiled step, which outlast a call.
local ty = require("tycho")

---@class tycho.models.WhisperSession
---@field decoder any
---@field head any
---@field heard { keys: tycho.Tensor, values: tycho.Tensor }[] Each layer's, for the sound.
---@field cache { keys: tycho.Tensor, values: tycho.Tensor }[] Each layer's, for the tokens so far.
---@field ids tycho.Tensor The whole vocabulary.
---@field step function
---@field compiled function
local Session = {}
Session.__index = Session

---@class tycho.models.WhisperRules
---@field suppressed tycho.Tensor Bool [vocabulary]: never allowed.
---@field suppressed_first tycho.Tensor Not allowed as the first token.
---@field first_time integer The id of the timestamp 0.00. All higher ids are timestamps.
---@field timestamps boolean Whether the text alternates with them.
---@field max_initial? integer The latest that the first may be.
---@field end_of_text integer
---@field temperature number
---@field compile boolean

local draw = ty.models.sampler({ top_k = 50 })

---Chooses the next token, and gives its id and log-probability in one tensor, to be read at once. `allowed` holds the
---lowest id of text, and the lowest and the highest timestamp.
local function choose(ids, logits, allowed, suppressed, first_time, timestamps, temperature)
  local scores = logits:float():masked_fill(suppressed, -math.huge)
  if timestamps then
    local is_text = ids:lt(first_time)
    local is_allowed =
      ty.where(is_text, ids:ge(allowed[1]), ids:ge(allowed[2]):logical_and(ids:le(allowed[3])))
    scores = scores:masked_fill(is_allowed:logical_not(), -math.huge)
    local of_text, of_times = unpack(scores:split({ first_time - 1, #ids - first_time + 1 }))
    scores = scores:masked_fill(is_text:logical_and(of_times:logsumexp(1):gt(of_text:amax())), -math.huge)
  end
  local token = temperature and draw((scores / temperature):unsqueeze(1))[1] or scores:argmax(1, true)
  return ty.cat({ token:float(), scores:gather(1, token) - scores:logsumexp(1) })
end

---The session of a model, having heard a window.
---@param model tycho.models.Whisper
---@param mels tycho.Tensor Shape [mel bins, frames].
---@return tycho.models.WhisperSession
function Session.hear(model, mels)
  local decoder, head, self = model.model.decoder, model.proj_out, model.session
  local heard = decoder:listen(model.model.encoder(mels:unsqueeze(1)))
  local like = heard[1].keys
  if
    self
    and self.decoder == decoder
    and self.head == head
    and self.cache[1].keys.device == like.device
    and self.cache[1].keys.dtype == like.dtype
  then
    for i, layer in ipairs(heard) do
      self.heard[i].keys:copy_(layer.keys)
      self.heard[i].values:copy_(layer.values)
    end
    return self
  end

  local cache, shape = {}, { 1, like:size(2), model.config.max_target_positions, like:size(4) }
  for i, layer in ipairs(heard) do
    heard[i] = { keys = ty.keep(layer.keys:contiguous()), values = ty.keep(layer.values:contiguous()) }
    cache[i] = { keys = ty.keep(like:new_zeros(shape)), values = ty.keep(like:new_zeros(shape)) }
  end
  local ids = ty.keep(ty.range(1, model.config.vocab_size, { device = like.device }))
  local function step(state, ...) -- the last token, its position, and the three of `allowed`
    local features = decoder(state:narrow(1, 1, 1):unsqueeze(1), heard, cache, state:narrow(1, 2, 1))
    return choose(ids, head(features)[1][1], state:narrow(1, 3, 3), ...)
  end
  model.session = setmetatable({
    decoder = decoder,
    head = head,
    heard = heard,
    cache = cache,
    ids = ids,
    step = step,
    compiled = ty.compile(step),
  }, Session)
  return model.session
end

---A worker's copy of the model starts without a session.
---@private
function Session.__stand_in()
  return false
end

---@param list integer[]|integer[][]
---@return tycho.Tensor
function Session:integers(list)
  return ty.tensor(list, { dtype = "int64", device = self.ids.device })
end

---Starts the cache anew with some tokens, and gives the logits after those at two places.
---@param prompt integer[]
---@param place integer
---@return tycho.Tensor last
---@return tycho.Tensor at_place
function Session:read(prompt, place)
  local positions = ty.range(1, #prompt, { device = self.ids.device })
  local features = self.decoder(self:integers({ prompt }), self.heard, self.cache, positions)[1]
  local logits = self.head(ty.stack({ features[-1], features[place] }))
  return logits[1], logits[2]
end

---What may follow `tokens`: a timestamp opens the text, and after that they come in pairs and never go back.
---@param rules tycho.models.WhisperRules
local function allowed_after(tokens, rules, size)
  local first, count, latest = rules.first_time, #tokens, nil
  for i = count, 1, -1 do
    latest = latest or tokens[i] >= first and tokens[i] or nil
  end
  if count == 0 then
    return first, first, first + (rules.max_initial or size)
  elseif tokens[count] < first then
    return 1, latest and latest + 1 or first, size
  elseif count == 1 or tokens[count - 1] >= first then
    return 1, size + 1, size
  end
  return rules.end_of_text, latest, size
end

---Continues a prompt up to the end of the text, which is included, or for `limit` tokens.
---@param prompt integer[]
---@param logits tycho.Tensor What `read` gave for it.
---@param limit integer
---@param rules tycho.models.WhisperRules
---@return integer[] tokens
---@return number mean_logprob
function Session:write(prompt, logits, limit, rules)
  local tokens, total, size = {}, 0, #self.ids
  local step = rules.compile and self.compiled or self.step
  local temperature = rules.temperature > 0 and ty.tensor(rules.temperature, { device = self.ids.device })
  repeat
    local choice
    if #tokens == 0 then
      local allowed = self:integers({ allowed_after(tokens, rules, size) })
      choice = choose(
        self.ids,
        logits,
        allowed,
        rules.suppressed_first,
        rules.first_time,
        rules.timestamps,
        temperature
      )
    else
      local state = self:integers({ tokens[#tokens], #prompt + #tokens, allowed_after(tokens, rules, size) })
      choice = step(state, rules.suppressed, rules.first_time, rules.timestamps, temperature)
    end
    local token, logprob = unpack(choice:totable())
    tokens[#tokens + 1], total = token, total + logprob
  until token == rules.end_of_text or #tokens >= limit
  return tokens, total / #tokens
end

return Session
