---Gemma 3, for text. Most of its layers see a short window, and each branch is normalised on its way out too.
local check = require("tycho.check")
local Decoder = require("tycho.models.decoders.decoder")
local deferred = require("tycho.nn.deferred")
local head = require("tycho.models.head")
local llama = require("tycho.models.decoders.llama")
local Rotary = require("tycho.models.decoders.rotary")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

---RMS norm that scales by 1 + weight, a sum that half precision would round.
local Norm = nn.Module:extend("Gemma3RMSNorm")

function Norm:init(width, eps)
  self.eps, self.weight = eps, deferred.parameter({ width }, {}, 0)
end

function Norm:reset_parameters()
  self.weight:detach():zero_()
end

function Norm:forward(x)
  local dtype = x.dtype == "float64" and x.dtype or "float32"
  return F.rms_norm(x:to(dtype), #self.weight, 1 + self.weight:to(dtype), self.eps):to(x.dtype)
end

local Block = nn.Module:extend("Block")

function Block:init(config, attention, mlp)
  self.self_attn = attention
  self.mlp = mlp
  for _, place in ipairs({ "input", "post_attention", "pre_feedforward", "post_feedforward" }) do
    self[place .. "_layernorm"] = Norm(config.hidden_size, config.rms_norm_eps)
  end
end

function Block:forward(x, context, rotate)
  x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), context, rotate))
  return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
end

local Model = llama.Model:extend("Gemma3TextModel")

Model.Norm = Norm
Model.settings = S.extend(llama.Model.settings, {
  vocab_size = S.count(262208),
  hidden_size = S.count(2304),
  intermediate_size = S.count(9216),
  num_hidden_layers = S.layers(26),
  num_attention_heads = S.count(8),
  num_key_value_heads = S.count(4),
  head_dim = S.count(256),
  hidden_activation = S.activation("gelu_pytorch_tanh"),
  max_position_embeddings = S.count(131072),
  tie_word_embeddings = S.flag(true),
  pad_token_id = S.nullable(S.natural(0)),
  query_pre_attn_scalar = S.count(256),
  sliding_window = S.count(4096),
  sliding_window_pattern = S.count(),
  layer_types = S.list(S.one_of("full_attention", "sliding_attention")),
  rope_local_base_freq = S.positive(),
  final_logit_softcapping = S.positive(),
  attn_logit_softcapping = S.only(),
  use_bidirectional_attention = S.only(false),
  hidden_act = false,
  mlp_bias = false,
})

function Model:new_block(config, layer) -- luacheck: no self
  local types, bias = config.layer_types, config.attention_bias
  local slides = layer % (config.sliding_window_pattern or 6) ~= 0
  if types then
    check.that(#types == config.num_hidden_layers, "layer_types", "as long as num_hidden_layers", #types)
    slides = types[layer] == "sliding_attention"
  end
  local attention = llama.Attention(config, layer, {
    bias = bias,
    output_bias = bias,
    Norm = Norm,
    window = slides and config.sliding_window,
    scale = config.query_pre_attn_scalar ^ -0.5,
  })
  return Block(config, attention, llama.MLP(config, config.hidden_activation))
end

function Model:add_rotary(config)
  local by_layer =
    S.read({ full_attention = S.table(), sliding_attention = S.table() }, config.rope_parameters or {})
  check.that(not by_layer.rope_type, "rope_parameters", "given for each type of layer", by_layer)
  local full = by_layer.full_attention or {}
  for key, value in pairs(config.rope_scaling or {}) do
    full[key] = value
  end
  self.rotary_emb = Rotary(config.head_dim, config, full, config.rope_theta or 1e6)
  self.rotary_emb_local =
    Rotary(config.head_dim, config, by_layer.sliding_attention or {}, config.rope_local_base_freq or 1e4)
end

function Model:run(context)
  local x = self.embed_tokens(context.ids)
  x = x * x:new_full({}, math.sqrt(self.config.hidden_size)) -- rounded to the model's dtype, as in training
  local far, near = self.rotary_emb(context, x.dtype), self.rotary_emb_local(context, x.dtype)
  for _, block in ipairs(self.layers) do
    x = block(x, context, block.self_attn.window and near or far)
  end
  return self.norm(x)
end

local ForCausalLM = Decoder:around("Gemma3ForCausalLM", Model)

function ForCausalLM:logits(features)
  local logits, cap = self.lm_head(features), self.config.final_logit_softcapping
  return cap and (logits / cap):tanh() * cap or logits
end

function ForCausalLM:linear_head()
  local is_plain = self.logits == ForCausalLM.logits and not self.config.final_logit_softcapping
  return is_plain and head.if_linear(self.lm_head) or nil
end

---The larger models also read images. This is their text model alone, and it is saved as one.
local TextPart = ForCausalLM:extend("Gemma3ForConditionalGeneration")

function TextPart:init(config)
  local whole = S.read({ text_config = S.table(), tie_word_embeddings = S.flag(true) }, config)
  local text = whole.text_config or {}
  text.model_type, text.tie_word_embeddings = "gemma3_text", whole.tie_word_embeddings
  text.eos_token_id, text.final_logit_softcapping = whole.eos_token_id or text.eos_token_id, nil -- as in transformers
  ForCausalLM.init(self, text)
end

function TextPart.rename(key)
  if not (key:find("vision_tower%.") or key:find("multi_modal_projector%.")) then
    return (key:gsub("language_model%.", ""))
  end
end

function TextPart:saved_config()
  local config = ForCausalLM.saved_config(self)
  config.architectures = { ForCausalLM.class_name }
  return config
end

return { ForCausalLM, Model, TextPart }
