---Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and windows in the later layers if asked for.
local check = require("tycho.check")
local Decoder = require("tycho.models.decoders.decoder")
local llama = require("tycho.models.decoders.llama")
local S = require("tycho.models.pretrained.settings")

local Model = llama.Model:extend("Qwen2Model")

Model.settings = S.extend(llama.Model.settings, {
  vocab_size = S.count(151936),
  intermediate_size = S.count(22016),
  num_key_value_heads = S.nullable(S.count(32)),
  max_position_embeddings = S.count(32768),
  use_sliding_window = S.flag(false),
  sliding_window = S.nullable(S.count(4096)),
  max_window_layers = S.natural(28),
  layer_types = S.list(S.one_of("full_attention", "sliding_attention")),
  dual_chunk_attention_config = S.only(),
  attention_bias = false,
  mlp_bias = false,
})

---@param config table
---@param layer integer
---@return integer|false
function Model.window_of(config, layer)
  local window, types = config.use_sliding_window and config.sliding_window, config.layer_types
  if not types then
    return layer > config.max_window_layers and window
  end
  check.that(#types == config.num_hidden_layers, "layer_types", "as long as num_hidden_layers", #types)
  check.that(
    window or types[layer] == "full_attention",
    "sliding_window",
    "in use for sliding_attention",
    window
  )
  return types[layer] == "sliding_attention" and window
end

function Model:new_block(config, layer)
  local attention = llama.Attention(config, layer, { bias = true, window = self.window_of(config, layer) })
  return llama.Block(config, attention, llama.MLP(config, config.hidden_act))
end

return { Decoder:around("Qwen2ForCausalLM", Model), Model, Model = Model }
