---Qwen3: Qwen2 that normalises each head of its queries and keys, in place of their biases.
local Decoder = require("tycho.models.decoders.decoder")
local llama = require("tycho.models.decoders.llama")
local qwen2 = require("tycho.models.decoders.qwen2")
local S = require("tycho.models.pretrained.settings")

local Model = qwen2.Model:extend("Qwen3Model")

Model.settings = S.extend(qwen2.Model.settings, { head_dim = S.count(128), attention_bias = S.flag(false) })

function Model:new_block(config, layer)
  local bias = config.attention_bias
  local design = { bias = bias, output_bias = bias, Norm = self.Norm, window = self.window_of(config, layer) }
  return llama.Block(config, llama.Attention(config, layer, design), self:new_mlp(config, layer))
end

function Model:new_mlp(config, _) -- luacheck: no self
  return llama.MLP(config, config.hidden_act)
end

return { Decoder:around("Qwen3ForCausalLM", Model), Model, Model = Model }
