local check = require("tycho.check")
local sampler = require("tycho.models.sampler")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local function normal(rows, columns, std)
  return std > 0 and ty.randn(rows, columns):mul_(std) or ty.zeros(rows, columns)
end

local Lookup = nn.Module:extend("Lookup")

function Lookup:init(count, width, std)
  self.weight = ty.parameter(normal(count, width, std))
end

function Lookup:forward(ids)
  return F.embedding(ids, self.weight)
end

---A linear layer with its weight as [inputs, outputs], the shape that GPT-2's checkpoints have.
local Projection = nn.Module:extend("Projection")

function Projection:init(inputs, outputs, std)
  self.weight = ty.parameter(normal(outputs, inputs, std):t())
  self.bias = ty.parameter(ty.zeros(outputs))
end

function Projection:forward(x)
  return F.linear(x, self.weight:t(), self.bias)
end

local Attention = nn.Module:extend("Attention")

function Attention:init(config, output_std)
  self.heads, self.dropout = config.n_head, config.attn_pdrop
  self.c_attn = Projection(config.n_embd, 3 * config.n_embd, config.initializer_range)
  self.c_proj = Projection(config.n_embd, config.n_embd, output_std)
end

function Attention:forward(x, cached, positions, visible)
  local batch, length, width = unpack(x.shape)
  local packed = self.c_attn(x):reshape(batch, length, 3, self.heads, width / self.heads)
  local q, k, v = unpack(packed:permute(3, 1, 4, 2, 5):unbind(1))
  if cached then
    k, v = cached.keys:index_copy_(3, positions, k), cached.values:index_copy_(3, positions, v)
  end
  local y = F.scaled_dot_product_attention(q, k, v, visible, self.training and self.dropout or 0, not cached)
  return self.c_proj(y:transpose(2, 3):reshape(batch, length, width))
end

local FeedForward = nn.Module:extend("FeedForward")

function FeedForward:init(config, output_std)
  self.c_fc = Projection(config.n_embd, config.n_inner, config.initializer_range)
  self.c_proj = Projection(config.n_inner, config.n_embd, output_std)
end

function FeedForward:forward(x)
  return self.c_proj(F.gelu(self.c_fc(x), { approximate = "tanh" }))
end

local Block = nn.Module:extend("Block")

function Block:init(config)
  local output_std = config.initializer_range / math.sqrt(2 * config.n_layer) -- keeps the sum of all branches small
  self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
  self.attn = Attention(config, output_std)
  self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
  self.mlp = FeedForward(config, output_std)
  self.drop = nn.Dropout(config.resid_pdrop)
end

function Block:forward(x, ...)
  x = x + self.drop(self.attn(self.ln_1(x), ...))
  return x + self.drop(self.mlp(self.ln_2(x)))
end

---GPT-2 of any size, from ids to logits. Its settings and its weights have the names that transformers uses.
---
---    local model = ty.models.gpt2.GPT2({ vocab_size = 65, n_positions = 64, n_layer = 4, n_embd = 128, n_head = 4 })
---@class tycho.models.GPT2: tycho.nn.Module
---@overload fun(...: any): any
---@field config table<string, number>
---@field wte { weight: tycho.Tensor }|function The tokens' vectors, which also score the output.
---@field wpe { weight: tycho.Tensor }|function The positions' vectors.
local GPT2 = nn.Module:extend("GPT2")

GPT2.settings = "vocab_size? n_positions? n_embd? n_layer? n_head? n_inner? layer_norm_epsilon? "
  .. "initializer_range? embd_pdrop? attn_pdrop? resid_pdrop?"

local read_config = check.signature("GPT2", "* " .. GPT2.settings, {
  vocab_size = 50257,
  n_positions = 1024,
  n_embd = 768,
  n_layer = 12,
  n_head = 12,
  layer_norm_epsilon = 1e-5,
  initializer_range = 0.02,
  embd_pdrop = 0,
  attn_pdrop = 0,
  resid_pdrop = 0,
})

---@param ... any A table of vocab_size, n_positions, n_embd, n_layer, n_head, n_inner, layer_norm_epsilon, initializer_range, embd_pdrop, attn_pdrop, resid_pdrop. Without it, the model of 124M parameters with no dropout.
function GPT2:init(...)
  local config = read_config(...)
  for name in ("vocab_size n_positions n_embd n_layer n_head n_inner"):gmatch("%S+") do
    config[name] = config[name] or (4 * config.n_embd)
    check.positive_integer("GPT2: " .. name, config[name])
  end
  check.range("GPT2: initializer_range", config.initializer_range, 0)
  check.range("GPT2: attn_pdrop", config.attn_pdrop, 0, 1)
  check.that(
    config.n_embd % config.n_head == 0,
    "GPT2: n_embd",
    "a multiple of n_head, " .. config.n_head,
    config.n_embd
  )
  self.config = config
  self.wte = Lookup(config.vocab_size, config.n_embd, config.initializer_range)
  self.wpe = Lookup(config.n_positions, config.n_embd, config.initializer_range)
  self.drop, self.h = nn.Dropout(config.embd_pdrop), {}
  for i = 1, config.n_layer do
    self.h[i] = Block(config)
  end
  self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
end

---Each layer's keys and values, [batch, heads, length, head width], and the numbers of their positions.
---@class tycho.models.Cache
---@field [integer] { keys: tycho.Tensor, values: tycho.Tensor }
---@field slots tycho.Tensor

---@param batch integer
---@param length integer
---@return tycho.models.Cache
function GPT2:new_cache(batch, length)
  local config, like = self.config, { device = self.wte.weight.device, dtype = self.wte.weight.dtype }
  local shape = { batch, config.n_head, length, config.n_embd / config.n_head }
  local cache = { slots = ty.range(1, length, { device = like.device }) }
  for i = 1, config.n_layer do
    cache[i] = { keys = ty.zeros(shape, like), values = ty.zeros(shape, like) }
  end
  return cache
end

---The last layer's output, [batch, length, n_embd]. Arguments as for `forward`.
---@param ids tycho.Tensor
---@param cache? tycho.models.Cache
---@param positions? tycho.Tensor
---@return tycho.Tensor
function GPT2:features(ids, cache, positions)
  local fits = ty.is_tensor(ids) and ids:dim() == 2 and ids:size(2) <= self.config.n_positions
  check.that(
    fits,
    "ids",
    ("a tensor [batch, length] of at most %d positions"):format(self.config.n_positions),
    ids
  )
  check.that(not cache or type(cache) == "table" and cache.slots, "cache", "a result of new_cache", cache)
  check.that(not cache or ty.is_tensor(positions), "positions", "a tensor when there is a cache", positions)
  local visible = cache and positions and cache.slots:le(positions:unsqueeze(2))
  local x = self.drop(
    self.wte(ids) + (positions and self.wpe(positions) or self.wpe.weight:narrow(1, 1, ids:size(2)))
  )
  for i, block in ipairs(self.h) do
    x = block(x, cache and cache[i], positions, visible)
  end
  return self.ln_f(x)
end

---With a cache, the ids stand at `positions`: they are written to the cache there and attend to all before.
---@param ids tycho.Tensor Shape [batch, length].
---@param cache? tycho.models.Cache
---@param positions? tycho.Tensor Shape [length].
---@return tycho.Tensor logits Shape [batch, length, vocab_size].
function GPT2:forward(ids, cache, positions)
  return F.linear(self:features(ids, cache, positions), self.wte.weight)
end

local function continue_text(model, tokens, args)
  local pick = sampler({ temperature = args.temperature, top_k = args.top_k, top_p = args.top_p })
  local room = math.min(model.config.n_positions, #tokens + args.max_new_tokens)
  local cache, long = model:new_cache(1, room), { dtype = "int64", device = model.wte.weight.device }
  local function predict(ids, positions)
    return pick(F.linear(model:features(ids, cache, positions):select(2, -1), model.wte.weight))
  end
  local step = args.compile and ty.compile(predict) or predict

  local fresh, filled, token = {}, nil, nil
  for count = 1, args.max_new_tokens do
    if filled and filled < room then
      filled = filled + 1
      token = step(token, cache.slots:narrow(1, filled, 1):clone())
    else -- read the prompt, or start again from the later half of a full cache
      filled = math.min(#tokens, filled and math.ceil(room / 2) or room)
      token =
        predict(ty.tensor({ tokens }, long):narrow(2, -filled, filled), cache.slots:narrow(1, 1, filled))
    end
    local id = token:item()
    if id == args.stop then
      break
    end
    fresh[count], tokens[#tokens + 1] = id, id
    if args.on_token and args.on_token(id) == false then
      break
    end
  end
  return fresh
end

local read_generate = check.signature(
  "generate",
  "prompt * max_new_tokens? temperature? top_k? top_p? stop? on_token? compile?",
  { max_new_tokens = 50 }
)

---Continues a list of ids, without dropout, and returns the new ones. It ends before the id `stop`, or when
---`on_token(id)` returns false. Text longer than `n_positions` is continued from its end.
---@param ... any prompt, { max_new_tokens, temperature, top_k, top_p, stop, on_token, compile }
---@return integer[]
function GPT2:generate(...)
  local args, tokens, training = read_generate(...), {}, self.training
  check.that(
    type(args.prompt) == "table" and #args.prompt > 0,
    "generate: prompt",
    "a list of one id or more",
    args.prompt
  )
  check.natural("generate: max_new_tokens", args.max_new_tokens)
  for i, id in ipairs(args.prompt) do
    tokens[i] = id
  end
  local ok, result = pcall(ty.no_grad, continue_text, self:eval(), tokens, args)
  self:train(training)
  return ok and result or error(result, 0)
end

return GPT2
