---What all layers of a decoder share in one call: where the tokens stand, which keys each sees, and the KV cache.
local check = require("tycho.check")
local recording = require("tycho.recording")
local ty = require("tycho")

local F = ty.nn.functional

---Each layer's keys and values, [batch, key heads, slots, head width].
---@class tycho.models.Cache
---@field [integer] { keys: tycho.Tensor, values: tycho.Tensor }
---@field padding? tycho.Tensor How many slots of each row lie before its text, [batch, 1].

---@class tycho.models.Context
---@field ids tycho.Tensor
---@field position_ids? tycho.Tensor [batch or 1, length]; absent when they are 1 to length.
---@field cache? tycho.models.Cache
---@field slots? tycho.Tensor Where the tokens go in the cache.
---@field first_key? tycho.Tensor [batch or 1, length or 1].
---@field last_key? tycho.Tensor The same; absent when attention is plainly causal.
---@field key_mask? tycho.Tensor
---@field order? tycho.Tensor Where each token stood before the padding was moved to the end.
---@field counts? tycho.Tensor How many real tokens there were up to each place.
---@field routing? tycho.Tensor[] Collects the probabilities of a mixture's routers, if it is there.
---@field private windows table<integer, tycho.Tensor>
local Context = {}
Context.__index = Context

local function is_integer_tensor(x)
  return ty.is_tensor(x) and x.dtype:find("int") ~= nil
end

---@return tycho.Tensor # 1 to length, as [1, length].
function Context:places()
  return ty.range(1, self.ids:size(2), { device = self.ids.device }):unsqueeze(1)
end

---@private
function Context:use_cache(cache, slots, mask)
  local keys = type(cache) == "table" and type(cache[1]) == "table" and cache[1].keys ---@type any
  check.that(ty.is_tensor(keys), "cache", "a result of new_cache", cache)
  local batch, length, capacity = self.ids:size(1), self.ids:size(2), keys:size(3)
  check.that(#keys == batch, "ids", ("a batch of %d, as the cache is"):format(#keys), self.ids)
  local fits = is_integer_tensor(slots) and slots:dim() == 1 and #slots == length
  check.that(fits, "positions", ("a tensor of %d integers when there is a cache"):format(length), slots)
  self.cache, self.slots, self.last_key = cache, slots, slots:unsqueeze(1)
  self.first_key = cache.padding and cache.padding + 1
  self.position_ids = self.position_ids
    or cache.padding and (self.last_key - cache.padding):clamp(1)
    or self.last_key
  if mask then
    check.that(mask:size(2) <= capacity, "attention_mask", "no longer than the cache", mask)
    self.key_mask = mask:pad({ 0, capacity - mask:size(2) }):reshape(batch, 1, 1, capacity)
  end
end

---With the padding moved to the end of each row, the keys that a token sees are a range, whatever holes the mask has.
---@private
function Context:move_padding(mask)
  check.that(mask:size(2) == self.ids:size(2), "attention_mask", "as long as ids", mask)
  self.order, self.counts = mask:logical_not():long():argsort(2), mask:cumsum(2)
  self.ids, self.last_key = self.ids:gather(2, self.order), self.counts:gather(2, self.order)
  self.position_ids = self.position_ids and self.position_ids:expand_as(mask):gather(2, self.order)
    or self.order
end

---Keeps each of the sequences that are packed into a row from seeing those before it.
---@private
function Context:separate_sequences()
  local steps = self.position_ids:diff(1, 2):pad({ 1, 0 })
  local sequence = (self.order and steps:le(0) or steps:ne(1)):cumsum(2) -- holes leave gaps in the positions
  self.first_key = ty.searchsorted(sequence, sequence)
  if self.order then
    self.first_key = self.first_key:gather(2, self.last_key:clamp(1))
  else
    self.last_key = self:places()
  end
end

---@param args { ids: any, cache?: any, positions?: any, attention_mask?: any, position_ids?: any }
---@return tycho.models.Context
function Context.new(args)
  local ids, mask, position_ids = args.ids, args.attention_mask, args.position_ids
  local fits = is_integer_tensor(ids) and ids:dim() == 2 and ids:numel() > 0
  check.that(fits, "ids", "a tensor of integers [batch, length]", ids)
  if mask then
    fits = ty.is_tensor(mask) and mask:dim() == 2 and #mask == #ids
    check.that(fits, "attention_mask", ("a tensor [%d, length]"):format(#ids), mask)
    mask = mask:bool()
  end
  position_ids = position_ids or not args.cache and args.positions or nil
  if position_ids then
    fits = is_integer_tensor(position_ids)
    position_ids = fits and position_ids:dim() == 1 and position_ids:unsqueeze(1) or position_ids
    fits = fits and position_ids:dim() == 2 and (#position_ids == 1 or #position_ids == #ids)
    check.that(
      fits and position_ids:size(2) == ids:size(2),
      "position_ids",
      "integers in the shape of ids",
      position_ids
    )
  end

  local self = setmetatable({ ids = ids, position_ids = position_ids, windows = {} }, Context)
  if args.cache then
    self:use_cache(args.cache, args.positions, mask)
    return self
  end
  if mask then
    self:move_padding(mask)
  end
  if args.position_ids and (ids:size(2) > 1 or recording.is_export()) then
    self:separate_sequences()
  end
  return self
end

---@private
---@param window integer
---@return tycho.Tensor
function Context:window_start(window)
  if not self.windows[window] then
    local first = (self.order or self.last_key or self:places()) - (window - 1)
    if self.order then
      first = self.counts:pad({ 1, 0 }):gather(2, first:clamp(1)) + 1
    end
    self.windows[window] = self.first_key and first:maximum(self.first_key) or first
  end
  return self.windows[window]
end

---Causal attention for one layer, which first adds its keys and values to the cache if there is one.
---@param layer integer
---@param q tycho.Tensor [batch, heads, length, width].
---@param k tycho.Tensor The same, or with fewer heads; as is `v`.
---@param v tycho.Tensor
---@param options { scale?: number, dropout_p?: number, window?: integer|false }
---@return tycho.Tensor # [batch, length, heads * width].
function Context:attend(layer, q, k, v, options)
  if self.cache then
    local keys, values = self.cache[layer].keys, self.cache[layer].values
    k, v =
      keys:index_copy_(3, self.slots, k:to(keys.dtype)), values:index_copy_(3, self.slots, v:to(values.dtype))
  end
  local first = options.window
      and (options.window < k:size(3) or recording.is_export())
      and self:window_start(options.window)
    or self.first_key
  local y = F.scaled_dot_product_attention(q, k, v, {
    attn_mask = self.key_mask,
    dropout_p = options.dropout_p,
    is_causal = not self.last_key,
    first_key = first and first:unsqueeze(2),
    last_key = self.last_key and self.last_key:unsqueeze(2),
    scale = options.scale,
    enable_gqa = true,
  })
  return y:transpose(2, 3):flatten(3)
end

---Puts vectors [batch, length, width] back in the order that the ids came in.
---@param x tycho.Tensor
---@return tycho.Tensor
function Context:restore_order(x)
  return self.order and x:gather(2, self.order:argsort(2):unsqueeze(3):expand_as(x)) or x
end

return Context
