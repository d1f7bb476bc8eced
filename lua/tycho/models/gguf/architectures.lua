---How GGUF's architectures name the tensors and the settings of the decoder families.

---@class tycho.models.GgufArchitecture
---@field model_type string
---@field tensors table<string, string> From GGUF's names to the model's. "#" is a layer, and "@" an expert.
---@field settings table<string, string> From keys of the metadata, after the architecture's name, to the config's.
---@field interleaves? boolean The rows of q and k that rotate together are neighbours.
---@field norms_add_one? boolean
---@field transposes? boolean The model has its layers' matrices as [inputs, outputs].

local function merged(base, changes)
  local all = {}
  for _, part in ipairs({ base, changes }) do
    for key, value in pairs(part) do
      all[key] = value
    end
  end
  return all
end

local function in_layers(prefix, names)
  local all = {}
  for stored, own in pairs(names) do
    all["blk.#." .. stored] = prefix .. ".#." .. own
  end
  return all
end

local tensors = merged(
  { token_embd = "model.embed_tokens", output_norm = "model.norm", output = "lm_head" },
  in_layers("model.layers", {
    attn_norm = "input_layernorm",
    attn_q = "self_attn.q_proj",
    attn_k = "self_attn.k_proj",
    attn_v = "self_attn.v_proj",
    attn_output = "self_attn.o_proj",
    attn_q_norm = "self_attn.q_norm",
    attn_k_norm = "self_attn.k_norm",
    ffn_norm = "post_attention_layernorm",
    ffn_gate = "mlp.gate_proj",
    ffn_up = "mlp.up_proj",
    ffn_down = "mlp.down_proj",
  })
)

local settings = {
  block_count = "num_hidden_layers",
  context_length = "max_position_embeddings",
  embedding_length = "hidden_size",
  feed_forward_length = "intermediate_size",
  ["attention.head_count"] = "num_attention_heads",
  ["attention.head_count_kv"] = "num_key_value_heads",
  ["attention.key_length"] = "head_dim",
  ["attention.layer_norm_rms_epsilon"] = "rms_norm_eps",
}

local windowed = merged(settings, { ["attention.sliding_window"] = "sliding_window" })

---@type table<string, tycho.models.GgufArchitecture>
return {
  llama = { model_type = "llama", tensors = tensors, settings = windowed, interleaves = true },
  qwen2 = { model_type = "qwen2", tensors = tensors, settings = settings },
  qwen3 = { model_type = "qwen3", tensors = tensors, settings = settings },
  qwen3moe = {
    model_type = "qwen3_moe",
    tensors = merged(
      tensors,
      in_layers("model.layers", {
        ffn_gate_inp = "mlp.gate",
        ffn_gate_exps = "mlp.experts.@.gate_proj",
        ffn_up_exps = "mlp.experts.@.up_proj",
        ffn_down_exps = "mlp.experts.@.down_proj",
      })
    ),
    settings = merged(settings, {
      expert_count = "num_experts",
      expert_used_count = "num_experts_per_tok",
      expert_feed_forward_length = "moe_intermediate_size",
    }),
  },
  gemma3 = {
    model_type = "gemma3_text",
    tensors = merged(
      tensors,
      in_layers("model.layers", {
        post_attention_norm = "post_attention_layernorm",
        ffn_norm = "pre_feedforward_layernorm",
        post_ffw_norm = "post_feedforward_layernorm",
      })
    ),
    settings = merged(windowed, { final_logit_softcapping = "final_logit_softcapping" }),
    norms_add_one = true,
  },
  gpt2 = {
    model_type = "gpt2",
    tensors = merged(
      {
        token_embd = "transformer.wte",
        position_embd = "transformer.wpe",
        output_norm = "transformer.ln_f",
        output = "lm_head",
      },
      in_layers("transformer.h", {
        attn_norm = "ln_1",
        attn_qkv = "attn.c_attn",
        attn_output = "attn.c_proj",
        ffn_norm = "ln_2",
        ffn_up = "mlp.c_fc",
        ffn_down = "mlp.c_proj",
      })
    ),
    settings = {
      block_count = "n_layer",
      context_length = "n_positions",
      embedding_length = "n_embd",
      feed_forward_length = "n_inner",
      ["attention.head_count"] = "n_head",
      ["attention.layer_norm_epsilon"] = "layer_norm_epsilon",
    },
    transposes = true,
  },
}
