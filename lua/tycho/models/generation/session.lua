---What `generate` keeps between calls: a KV cache, and the compiled steps that use it. A model has one, and so has each
---cache that a caller passes, which also remembers the ids that it holds.
local check = require("tycho.check")
local ty = require("tycho")

---One more token for each row. As a module, it shows `ty.compile` all that the step depends on.
local Step = ty.nn.Module:extend("Step")

function Step:init(model, cache, device)
  self.model, self.cache = model, cache
  self.slot = ty.zeros({ 1 }, { dtype = "int64", device = device })
end

function Step:forward(tokens)
  return self.model(tokens, self.cache, self.slot:add_(1)):select(2, 1)
end

---@class tycho.models.Session
---@field tokenizer? any The model's own.
---@field model? tycho.models.Decoder
---@field layers? tycho.models.Cache
---@field ids? integer[][] What each row of a caller's cache holds.
---@field picker? table
---@field private step? any
---@field private compiled? any
local Session = {}
Session.__index = Session

---@return tycho.models.Session
function Session.new()
  return setmetatable({}, Session)
end

---Notes that something other than `generate` writes to a cache.
---@param cache? table
function Session.forget(cache)
  if cache and cache.session then
    cache.session.ids = nil
  end
end

function Session:release()
  self.model, self.layers, self.ids, self.step, self.compiled, self.picker = nil, nil, nil, nil, nil, nil
end

local function fits(layers, model, batch)
  local first, like, shape =
    type(layers) == "table" and layers[1], model:placement(), model:body().cache_shape
  local keys = type(first) == "table" and first.keys
  return ty.is_tensor(keys)
    and keys.dtype == like.dtype
    and keys.device == like.device
    and (
      #layers == shape.layers
      and #keys == batch
      and keys:size(2) == shape.heads
      and keys:size(4) == shape.width
    )
end

---The session for a call: that of the given cache, or else the model's own.
---@param model tycho.models.Decoder
---@param batch integer
---@param cache? table
---@return tycho.models.Session
function Session.of(model, batch, cache)
  if cache then
    local wanted = ("a result of this model's new_cache(%d), made after it was moved"):format(batch)
    check.that(fits(cache, model, batch), "generate: cache", wanted, cache)
    cache.session = cache.session or Session.new()
  elseif model.session.model and model.session.model ~= model then -- a clone starts with its original's
    model.session = setmetatable({ tokenizer = model.session.tokenizer }, Session)
  end
  local self = (cache or model).session
  if self.model ~= model or not fits(self.layers, model, batch) or cache and cache[1] ~= self.layers[1] then
    self:release()
    self.model, self.layers = model, { unpack(cache or model:new_cache(batch, 1)) }
    self.layers.padding = batch > 1
        and ty.zeros({ batch, 1 }, { dtype = "int64", device = model:placement().device })
      or nil
  end
  return self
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
  local model, last = self.model, first + ids:size(2) - 1
  self:reserve(last)
  self.step = self.step or Step(model, self.layers, ids.device)
  self.step.slot:fill_(last)
  return model:logits(
    model:features(ids, self.layers, ty.range(first, last, { device = ids.device })):select(2, -1)
  )
end

---The logits after one more token for each row, for which there must be room.
---@param tokens tycho.Tensor
---@param compile boolean
---@return tycho.Tensor
function Session:decode(tokens, compile)
  if not compile or self.model.compiles == false then
    return self.step(tokens)
  end
  self.compiled = self.compiled or ty.compile(self.step)
  return self.compiled(tokens)
end

return Session
