---Llama 1 to 3 and SmolLM. The other families with rotary embedding change parts of it.
local activations = require("tycho.models.activations")
local Body = require("tycho.models.decoders.body")
local check = require("tycho.check")
local Decoder = require("tycho.models.decoders.decoder")
local Rotary = require("tycho.models.decoders.rotary")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local nn = ty.nn

local Attention = nn.Module:extend("Attention")

---@param config table
---@param layer integer
---@param design { bias?: boolean, output_bias?: boolean, Norm?: any, window?: integer|false, scale?: number }
function Attention:init(config, layer, design)
  local width, head_dim = config.hidden_size, config.head_dim
  self.layer, self.head_dim, self.dropout = layer, head_dim, config.attention_dropout
  self.window, self.scale = design.window, design.scale
  self.q_proj = nn.Linear(width, config.num_attention_heads * head_dim, design.bias or false)
  self.k_proj = nn.Linear(width, config.num_key_value_heads * head_dim, design.bias or false)
  self.v_proj = nn.Linear(width, config.num_key_value_heads * head_dim, design.bias or false)
  self.o_proj = nn.Linear(config.num_attention_heads * head_dim, width, design.output_bias or false)
  self.q_norm = design.Norm and design.Norm(head_dim, config.rms_norm_eps)
  self.k_norm = design.Norm and design.Norm(head_dim, config.rms_norm_eps)
end

function Attention:forward(x, context, rotate)
  local heads = { -1, self.head_dim }
  local q, k, v =
    self.q_proj(x):unflatten(3, heads), self.k_proj(x):unflatten(3, heads), self.v_proj(x):unflatten(3, heads)
  if self.q_norm then
    q, k = self.q_norm(q), self.k_norm(k)
  end
  local options =
    { window = self.window, scale = self.scale, dropout_p = self.training and self.dropout or 0 }
  q, k, v = rotate(q):transpose(2, 3), rotate(k):transpose(2, 3), v:transpose(2, 3)
  return self.o_proj(context:attend(self.layer, q, k, v, options))
end

local MLP = nn.Module:extend("MLP")

---@param config table
---@param activation string
---@param bias? boolean
function MLP:init(config, activation, bias)
  self.activation = activation
  self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias or false)
  self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias or false)
  self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias or false)
end

function MLP:forward(x, _)
  return self.down_proj(activations[self.activation](self.gate_proj(x)) * self.up_proj(x))
end

local Block = nn.Module:extend("Block")

function Block:init(config, attention, mlp)
  self.self_attn = attention
  self.mlp = mlp
  self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
  self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
end

function Block:forward(x, context, rotate)
  x = x + self.self_attn(self.input_layernorm(x), context, rotate)
  return x + self.mlp(self.post_attention_layernorm(x), context)
end

local Model = Body:extend("LlamaModel")

Model.base_prefix, Model.embedding, Model.Norm = "model", "embed_tokens", nn.RMSNorm
Model.last_norm = "norm"
Model.ignored_weights = { "rotary_emb%.inv_freq$" }
Model.settings = S.extend(Rotary.settings, {
  vocab_size = S.count(32000),
  hidden_size = S.count(4096),
  intermediate_size = S.count(11008),
  num_hidden_layers = S.layers(32),
  num_attention_heads = S.count(32),
  num_key_value_heads = S.count(),
  head_dim = S.count(),
  hidden_act = S.activation("silu"),
  max_position_embeddings = S.count(2048),
  rms_norm_eps = S.number(1e-6),
  attention_bias = S.flag(false),
  mlp_bias = S.flag(false),
  attention_dropout = S.probability(0),
  initializer_range = S.number(0.02),
  tie_word_embeddings = S.flag(false),
  is_causal = S.only(true),
})

function Model:init(config)
  config = self:configure(config)
  local heads, padding = config.num_attention_heads, config.pad_token_id
  config.num_key_value_heads = config.num_key_value_heads or heads
  config.head_dim = config.head_dim or math.floor(config.hidden_size / heads)
  local groups = config.num_key_value_heads
  check.that(
    heads % groups == 0,
    "num_key_value_heads",
    "a divisor of num_attention_heads, " .. heads,
    groups
  )
  self.cache_shape = { layers = config.num_hidden_layers, heads = groups, width = config.head_dim }
  local padding_idx = type(padding) == "number" and (padding < 0 and padding or padding + 1) or nil
  self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx)
  self.layers = {}
  for i = 1, config.num_hidden_layers do
    self.layers[i] = self:new_block(config, i)
  end
  self.norm = self.Norm(config.hidden_size, config.rms_norm_eps)
  self:add_rotary(config)
end

function Model:new_block(config, layer) -- luacheck: no self
  local attention =
    Attention(config, layer, { bias = config.attention_bias, output_bias = config.attention_bias })
  return Block(config, attention, MLP(config, config.hidden_act, config.mlp_bias))
end

function Model:add_rotary(config)
  self.rotary_emb = Rotary(config.head_dim, config)
end

function Model:run(context)
  local x = self.embed_tokens(context.ids)
  local rotate = self.rotary_emb(context, x.dtype)
  for _, block in ipairs(self.layers) do
    x = block(x, context, rotate)
  end
  return self.norm(x)
end

return {
  Decoder:around("LlamaForCausalLM", Model),
  Model,
  Model = Model,
  Attention = Attention,
  MLP = MLP,
  Block = Block,
}
