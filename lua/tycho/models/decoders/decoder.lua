local check = require("tycho.check")
local Context = require("tycho.models.decoders.context")
local generate_options = require("tycho.models.generation.options")
local head = require("tycho.models.head")
local Pool = require("tycho.models.generation.pool")
local Pretrained = require("tycho.models.pretrained")
local Session = require("tycho.models.generation.session")
local ty = require("tycho")

local nn = ty.nn

local IGNORED = -100

---A model that predicts the next token: a family's layers, and an output layer that scores the vocabulary.
---
---    local model = ty.models.from_config({ model_type = "gpt2", n_layer = 1, n_embd = 24, vocab_size = 99 })
---    model:loss(ty.randint(1, 99, { 2, 8 })):backward()
---@class tycho.models.Decoder: tycho.models.Pretrained
---@field Body any The class of its layers.
---@field lm_head tycho.nn.Linear|function
---@field sessions tycho.models.SessionPool What `generate` keeps between calls.
local Decoder = Pretrained:extend("Decoder")

Decoder.generation_settings = generate_options.settings

---Makes the class of a family's whole model from that of its body.
---@param name string
---@param Body any
---@return any
---@nodoc
function Decoder:around(name, Body)
  local class = self:extend(name)
  class.Body, class.settings = Body, Body.settings
  class.base_prefix, class.ignored_weights, class.rename = Body.base_prefix, Body.ignored_weights, Body.rename
  return class
end

---@param config table
function Decoder:init(config)
  if not self.Body then
    check.fail("%s is a base class; make a model with ty.models.from_config", self.class_name)
  end
  local body = self.Body(config)
  local embedding = body[body.embedding].weight
  self.config, self[self.base_prefix] = body.config, body
  self.lm_head = nn.Linear(embedding:size(2), #embedding, false)
  if self.config.tie_word_embeddings then
    self.lm_head.weight = embedding
  end
  self.sessions = Pool.new()
end

---@return tycho.models.Body|function
---@nodoc
function Decoder:body()
  return self[self.base_prefix]
end

---@nodoc
function Decoder:initialize(layer)
  return self:body():initialize(layer)
end

---@nodoc
function Decoder:stored_parts(name, weight)
  return self:body():stored_parts(name, weight)
end

---Scores the vocabulary for vectors that `features` gave.
---
---    decoder:logits(decoder:features(ty.tensor({ { 5, 7, 2 } }):long()))
---@param features tycho.Tensor
---@return tycho.Tensor
function Decoder:logits(features)
  return self.lm_head(features)
end

---The weight and bias with which `logits` is F.linear, or nil if it does more.
---@nodoc
function Decoder:linear_head()
  return self.logits == Decoder.logits and head.if_linear(self.lm_head) or nil
end

---@param context tycho.models.Context
---@return tycho.Tensor
---@nodoc
function Decoder:features_of(context)
  return self:body()(context)
end

local read_call = check.signature("the model", "ids cache? positions? * attention_mask? position_ids?")

---The last layer's output, [batch, length, width]. Arguments as for `forward`.
---
---    local hidden = decoder:features(ty.tensor({ { 5, 7, 2 } }):long())
---@param ... any ids, cache, positions, { attention_mask, position_ids }
---@return tycho.Tensor
function Decoder:features(...)
  local args = read_call(...)
  local context = Context.new(args)
  Session.forget(args.cache)
  return self:features_of(context)
end

---The logits [batch, length, vocabulary] for ids [batch, length]. With a cache, the ids stand at `positions`: they are
---written to the cache there and attend to all before. `attention_mask` is false or 0 at padding. `position_ids` count
---from 1, and start again at each of the sequences that are packed into a row.
---
---    local logits = decoder(ty.tensor({ { 5, 7, 2 } }):long())
---@param ids tycho.Tensor
---@param cache? tycho.models.Cache|table Or the options.
---@param positions? tycho.Tensor Shape [length].
---@param options? { attention_mask?: tycho.Tensor, position_ids?: tycho.Tensor }
---@return tycho.Tensor
function Decoder:forward(ids, cache, positions, options)
  return self:logits(self:features(ids, cache, positions, options))
end

---The ids as their own labels, without those that have no token of their sequence right before them.
local function own_labels(args)
  local labels = args.ids:long()
  if args.attention_mask then
    local padding = args.attention_mask:logical_not()
    labels = labels:masked_fill(padding:logical_or(padding:roll(1, 2)), IGNORED)
  end
  if args.position_ids then
    labels = labels:masked_fill(args.position_ids:le(args.position_ids:roll(1, -1)), IGNORED)
  end
  return labels
end

local read_loss = check.signature("loss", "ids labels? * attention_mask? position_ids?")

---The mean cross-entropy of predicting each label from the ids before its place. Labels have the shape of the ids, and
---those of -100 are ignored. Without labels, the ids are their own.
---
---    decoder:loss(ty.tensor({ { 5, 7, 2 } }):long()):backward()
---@param ... any ids, labels, { attention_mask, position_ids }
---@return tycho.Tensor
function Decoder:loss(...)
  local args = read_loss(...)
  local context = Context.new(args)
  local labels = args.labels or own_labels(args)
  local fits = ty.is_tensor(labels) and table.concat(labels.shape, " ") == table.concat(args.ids.shape, " ")
  check.that(fits, "loss: labels", "a tensor in the shape of ids", labels)
  check.that(labels.dtype ~= "bool", "loss: labels", "ids; a mask goes in { attention_mask = mask }", labels)
  return self:loss_of(context, labels:long():pad({ -1, 1 }, "constant", IGNORED))
end

---@param context tycho.models.Context
---@param targets tycho.Tensor The label for each place.
---@return tycho.Tensor
---@nodoc
function Decoder:loss_of(context, targets)
  return head.loss(self:features_of(context), targets, self:linear_head(), function(features)
    return self:logits(features)
  end)
end

local read_cache = check.signature("new_cache", "batch? length?", { batch = 1, length = 256 })

---An empty KV cache, for `forward` or `generate`: a list with each layer's `keys` and `values`, which are
---[batch, key heads, length, head width].
---
---    local cache = decoder:new_cache(1, 16)
---@param ... any batch, length
---@return tycho.models.Cache
function Decoder:new_cache(...)
  local args, body, cache = read_cache(...), self:body(), {}
  check.positive_integer("new_cache: batch", args.batch)
  check.positive_integer("new_cache: length", args.length)
  local shape, like =
    { args.batch, body.cache_shape.heads, args.length, body.cache_shape.width }, self:placement()
  for i = 1, body.cache_shape.layers do
    cache[i] = { keys = ty.zeros(shape, like), values = ty.zeros(shape, like) }
  end
  return cache
end

---@return { dtype: string, device: string }
---@nodoc
function Decoder:placement()
  local body = self:body()
  local weight = body[body.embedding]:parameters()[1]
  return { dtype = body:float_dtype(), device = weight.device }
end

---@nodoc
function Decoder:load_processor(source, given)
  local tokenizer = Pretrained.load_processor(self, source, given)
  self.sessions.tokenizer = tokenizer
  return tokenizer
end

---As for any module. It also frees the cache that `generate` keeps.
---@param ... any device, dtype
---@return self
---@nodoc
function Decoder:to(...)
  nn.Module.to(self, ...)
  self.sessions = Pool.new(self.sessions.tokenizer)
  return self
end

---@return self
---@nodoc
function Decoder:clone(...)
  local copy = nn.Module.clone(self, ...) --[[@as tycho.models.Decoder]]
  copy.sessions = Pool.new(self.sessions.tokenizer) -- the original's would keep the original alive
  return copy
end

---@return table
---@nodoc
function Decoder:generation_defaults()
  return self.generation_config or self.config -- where older checkpoints keep those settings
end

local read_generate = check.signature("generate", generate_options.signature, { max_new_tokens = 50 })

---Continues a list of ids, or each of a list of lists, and returns the new ids. An option that is absent comes from the
---model's generation_config.json.
---
---    local model = ty.models.from_config({ model_type = "gpt2", n_layer = 1, n_embd = 24, vocab_size = 99 })
---    model:generate({ 1, 2, 3 }, { max_new_tokens = 5, temperature = 0.8 })
---@param ... any prompt, options
---@return integer[]|integer[][]
function Decoder:generate(...)
  local args, given = read_generate(...), select(select("#", ...), ...)
  local has_limit = type(given) == "table" and given.max_new_tokens ~= nil
  return require("tycho.models.generation")(self, generate_options.resolve(self, args, has_limit))
end

return Decoder
