---A model's idle sessions. A call takes one out while it runs, so that calls in several coroutines do not share a cache.
local Session = require("tycho.models.generation.session")

---@class tycho.models.SessionPool
---@field tokenizer? any The model's own, for stop strings.
---@field model? tycho.models.Decoder
---@field idle tycho.models.Session[]
local Pool = {}
Pool.__index = Pool

---@param tokenizer? any
---@return tycho.models.SessionPool
function Pool.new(tokenizer)
  return setmetatable({ idle = {}, tokenizer = tokenizer }, Pool)
end

---What a worker's copy of the model gets.
---@private
function Pool:__stand_in()
  return Pool.new(self.tokenizer)
end

---An idle session for a batch of that size, or a new one. Those that no longer fit are dropped.
---@param model tycho.models.Decoder
---@param batch integer
---@return tycho.models.Session
function Pool.take(model, batch)
  if model.sessions.model and model.sessions.model ~= model then -- it was cloned as part of a larger module
    model.sessions = Pool.new(model.sessions.tokenizer)
  end
  local self = model.sessions
  self.model = model
  while self.idle[1] do
    local session = table.remove(self.idle)
    if Session.fits(session.layers, model, batch) then
      return session
    end
  end
  return Session.new(model, model:new_cache(batch, 1))
end

return Pool
