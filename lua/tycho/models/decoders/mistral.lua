---Mistral: Llama whose tokens may see only a window of those before them.
local Decoder = require("tycho.models.decoders.decoder")
local llama = require("tycho.models.decoders.llama")
local S = require("tycho.models.pretrained.settings")

local Model = llama.Model:extend("MistralModel")

Model.settings = S.extend(llama.Model.settings, {
  intermediate_size = S.count(14336),
  num_key_value_heads = S.nullable(S.count(8)),
  max_position_embeddings = S.count(131072),
  sliding_window = S.nullable(S.count(4096)),
  layer_types = S.only(),
  attention_bias = false,
  mlp_bias = false,
})

function Model:new_block(config, layer) -- luacheck: no self
  local attention = llama.Attention(config, layer, { window = config.sliding_window })
  return llama.Block(config, attention, llama.MLP(config, config.hidden_act))
end

return { Decoder:around("MistralForCausalLM", Model), Model }
