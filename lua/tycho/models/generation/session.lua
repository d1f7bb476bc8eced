---What `generate` keeps between calls: a KV cache, and the compiled steps that use it.
local check = require("tycho.check")
local ty = require("tycho")

local function last_logits(model, ids, cache, positions)
  return model:logits(model:features(ids, cache, positions):select(2, -1))
end

---One more token for each row.
local Step = ty.nn.Module:extend("Step")

function Step:init(model, cache, device)
  self.model, self.cache = model, cache
  self.slot = ty.zeros({ 1 }, { dtype = "int64", device = device })
end

function Step:forward(tokens)
  return last_logits(self.model, tokens, self.cache, self.slot:add_(1))
end

---@class tycho.models.Session
---@field model tycho.models.Decoder
---@field layers tycho.models.Cache
---@field ids? integer[][] What each row holds, if the cache is a caller's.
---@field user? table The call that took it last.
---@field picker any
---@field private step any
---@field private compiled? any
local Session = {}
Session.__index = Session

---@param model tycho.models.Decoder
---@param cache tycho.models.Cache
---@return tycho.models.Session
function Session.new(model, cache)
  local layers, keys = { unpack(cache) }, cache[1].keys
  layers.padding = #keys > 1 and keys:new_zeros({ #keys, 1 }, { dtype = "int64" }) or nil
  return setmetatable({ model = model, layers = layers, step = Step(model, layers, keys.device) }, Session)
end

---Whether a cache is one that the model, where it is now, can use for that many rows.
---@param cache any
---@param model tycho.models.Decoder
---@param batch integer
---@return boolean
function Session.fits(cache, model, batch)
  local keys = type(cache) == "table" and type(cache[1]) == "table" and cache[1].keys ---@type any
  local like, shape = model:placement(), model:body().cache_shape
  local is_placed = ty.is_tensor(keys) and keys.dtype == like.dtype and keys.device == like.device
  return is_placed
    and #cache == shape.layers
    and #keys == batch
    and keys:size(2) == shape.heads
    and keys:size(4) == shape.width
end

---The session that goes with a caller's cache.
---@param cache table
---@param model tycho.models.Decoder
---@param batch integer
---@return tycho.models.Session
function Session.of(cache, model, batch)
  local wanted = ("a result of this model's new_cache(%d), made after it was moved"):format(batch)
  check.that(Session.fits(cache, model, batch), "generate: cache", wanted, cache)
  if not (cache.session and cache.session.model == model and cache.session.layers[1] == cache[1]) then
    cache.session = Session.new(model, cache)
  end
  return cache.session
end

---Notes that something other than `generate` writes to a cache.
---@param cache? table
function Session.forget(cache)
  if cache and cache.session then
    cache.session.ids = nil
  end
end

local LEAST_SLOTS, MOST_GROWTH = 256, 8192

---Makes room for that many slots. The cache grows in large steps, since each new size is compiled again.
---@param slots integer
function Session:reserve(slots)
  local capacity = self.layers[1].keys:size(3)
  if slots > capacity then
    local wanted = LEAST_SLOTS
    while wanted < slots do
      wanted = wanted + math.min(wanted, MOST_GROWTH)
    end
    self.compiled = nil
    for _, layer in ipairs(self.layers) do
      local more = { 0, 0, 0, wanted - capacity }
      layer.keys, layer.values = layer.keys:pad(more), layer.values:pad(more)
    end
  end
end

---Runs the model on ids [batch, length] that go into the cache from slot `first`, and gives the last logits.
---@param ids tycho.Tensor
---@param first integer
---@return tycho.Tensor
function Session:prefill(ids, first)
  local last = first + ids:size(2) - 1
  self:reserve(last)
  self.step.slot:fill_(last)
  return last_logits(self.model, ids, self.layers, ty.range(first, last, { device = ids.device }))
end

---The logits after one more token for each row, for which there must be room.
---@param tokens tycho.Tensor
---@param compile boolean
---@return tycho.Tensor
function Session:decode(tokens, compile)
  if not compile then
    return self.step(tokens)
  end
  self.compiled = self.compiled or ty.compile(self.step)
  return self.compiled(tokens)
end

return Session
