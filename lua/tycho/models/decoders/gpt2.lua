---GPT-2: learned positions, layer norm, and weights that are stored as [inputs, outputs].
local activations = require("tycho.models.activations")
local Body = require("tycho.models.decoders.body")
local check = require("tycho.check")
local Decoder = require("tycho.models.decoders.decoder")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local Lookup = nn.Embedding:extend("Lookup")

function Lookup:init(count, width, std)
  self.std = std
  nn.Embedding.init(self, count, width)
end

function Lookup:reset_parameters()
  self.weight:detach():normal_(0, self.std)
end

---A linear layer with its weight as [inputs, outputs], the shape that GPT-2's checkpoints have.
local Projection = nn.Module:extend("Projection")

Projection.fan_in_fan_out = true -- for nn.lora

function Projection:init(inputs, outputs, std)
  self.std = std
  self.weight = ty.parameter(ty.empty(outputs, inputs):t())
  self.bias = ty.parameter(ty.empty(outputs))
  self:reset_parameters()
end

function Projection:reset_parameters()
  self.weight:detach():t():normal_(0, self.std)
  self.bias:detach():zero_()
end

function Projection:forward(x)
  return F.linear(x, self.weight:t(), self.bias)
end

local Attention = nn.Module:extend("Attention")

function Attention:init(config, layer, output_std)
  self.layer, self.heads, self.dropout = layer, config.n_head, config.attn_pdrop
  self.scale = (config.scale_attn_weights and (config.n_embd / config.n_head) ^ -0.5 or 1)
    / (config.scale_attn_by_inverse_layer_idx and layer or 1)
  self.c_attn = Projection(config.n_embd, 3 * config.n_embd, config.initializer_range)
  self.c_proj = Projection(config.n_embd, config.n_embd, output_std)
end

function Attention:forward(x, context)
  local packed = self.c_attn(x):unflatten(3, { 3, self.heads, -1 })
  local q, k, v = unpack(packed:permute(3, 1, 4, 2, 5):unbind(1))
  local options = { scale = self.scale, dropout_p = self.training and self.dropout or 0 }
  return self.c_proj(context:attend(self.layer, q, k, v, options))
end

local FeedForward = nn.Module:extend("FeedForward")

function FeedForward:init(config, output_std)
  local inner = config.n_inner or 4 * config.n_embd
  self.activation = config.activation_function
  self.c_fc = Projection(config.n_embd, inner, config.initializer_range)
  self.c_proj = Projection(inner, config.n_embd, output_std)
end

function FeedForward:forward(x)
  return self.c_proj(activations[self.activation](self.c_fc(x)))
end

local Block = nn.Module:extend("Block")

function Block:init(config, layer)
  local output_std = config.initializer_range / math.sqrt(2 * config.n_layer) -- keeps the sum of all branches small
  self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
  self.attn = Attention(config, layer, output_std)
  self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
  self.mlp = FeedForward(config, output_std)
  self.drop = nn.Dropout(config.resid_pdrop)
end

function Block:forward(x, context)
  x = x + self.drop(self.attn(self.ln_1(x), context))
  return x + self.drop(self.mlp(self.ln_2(x)))
end

local Model = Body:extend("GPT2Model")

Model.base_prefix, Model.embedding, Model.last_norm = "transformer", "wte", "ln_f"
Model.ignored_weights = { "%.attn%.bias$", "%.attn%.masked_bias$" } -- causal masks
Model.settings = {
  vocab_size = S.count(50257),
  n_positions = S.alias("max_position_embeddings", S.count(1024)),
  n_embd = S.alias("hidden_size", S.count(768)),
  n_layer = S.alias("num_hidden_layers", S.layers(12)),
  n_head = S.alias("num_attention_heads", S.count(12)),
  n_inner = S.count(),
  activation_function = S.activation("gelu_new"),
  layer_norm_epsilon = S.number(1e-5),
  initializer_range = S.number(0.02),
  embd_pdrop = S.probability(0.1),
  attn_pdrop = S.probability(0.1),
  resid_pdrop = S.probability(0.1),
  scale_attn_weights = S.flag(true),
  scale_attn_by_inverse_layer_idx = S.flag(false),
  tie_word_embeddings = S.flag(true),
  add_cross_attention = S.only(false),
  is_causal = S.only(true),
}

function Model:init(config)
  config = self:configure(config)
  local width, heads = config.n_embd, config.n_head
  check.that(width % heads == 0, "GPT2: n_embd", "a multiple of n_head, " .. heads, width)
  self.cache_shape, self.max_positions =
    { layers = config.n_layer, heads = heads, width = width / heads }, config.n_positions
  self.wte = Lookup(config.vocab_size, width, config.initializer_range)
  self.wpe = Lookup(config.n_positions, width, config.initializer_range)
  self.drop, self.h = nn.Dropout(config.embd_pdrop), {}
  for i = 1, config.n_layer do
    self.h[i] = Block(config, i)
  end
  self.ln_f = nn.LayerNorm(width, config.layer_norm_epsilon)
end

function Model:run(context)
  local ids, positions = context.ids, context.position_ids
  local wanted = ("a tensor [batch, length] of at most %d positions"):format(self.max_positions)
  check.that(positions or ids:size(2) <= self.max_positions, "ids", wanted, ids)
  local x = self.drop(
    self.wte(ids) + (positions and self.wpe(positions) or self.wpe.weight:narrow(1, 1, ids:size(2)))
  )
  for _, block in ipairs(self.h) do
    x = block(x, context)
  end
  return self.ln_f(x)
end

return { Decoder:around("GPT2LMHeadModel", Model), Model, Model = Model }
