---Writes a decoder and its tokenizer as a GGUF file that llama.cpp runs.
local architectures = require("tycho.models.gguf.architectures")
local check = require("tycho.check")
local Rotary = require("tycho.models.decoders.rotary")
local tensors = require("tycho.models.gguf.tensors")
local tokenizers = require("tycho.tokenizers.gguf")
local ty = require("tycho")
local write = require("tycho.files.gguf.write")

local REAL = { rms_norm_eps = true, layer_norm_epsilon = true, final_logit_softcapping = true }

---The format cannot state these settings, so they must be what llama.cpp takes for granted.
local function check_assumptions(name, config, body)
  local assumed = {
    gpt2 = {
      activation_function = "gelu_new",
      scale_attn_weights = true,
      scale_attn_by_inverse_layer_idx = false,
    },
    gemma3 = {
      hidden_activation = "gelu_pytorch_tanh",
      query_pre_attn_scalar = config.num_hidden_layers == 62
          and config.hidden_size / config.num_attention_heads
        or config.head_dim,
    },
    qwen3moe = { hidden_act = "silu", norm_topk_prob = true, decoder_sparse_step = 1 },
  }
  for key, value in pairs(assumed[name] or { hidden_act = "silu" }) do
    check.that(config[key] == value, "for GGUF, " .. key, tostring(value), config[key])
  end
  for i, block in ipairs(body.layers or {}) do
    local slides = name == "gemma3" and i % (config.sliding_window_pattern or 6) ~= 0
    if name ~= "llama" and slides == not block.self_attn.window then
      check.fail("GGUF cannot state which layers of this model have a sliding window")
    end
  end
end

local function add_rotation(put, stored, config, rotary)
  local rope, kind = rotary.rope, rotary.kind or "default"
  put("rope.freq_base", "float32", rope.rope_theta)
  put("rope.dimension_count", "uint32", config.head_dim)
  put("attention.value_length", "uint32", config.head_dim)
  local is_fixed = kind == "longrope"
    and table.concat(rope.short_factor, " ") == table.concat(rope.long_factor, " ")
  local is_plain_yarn = kind == "yarn" and rope.truncate and not rope.attention_factor and rope.mscale == 0
  if kind == "linear" or is_plain_yarn and rope.beta_fast == 32 and rope.beta_slow == 1 then
    put("rope.scaling.type", "string", kind)
    put("rope.scaling.factor", "float32", rope.factor)
    put("rope.scaling.original_context_length", "uint32", rope.original_max_position_embeddings)
  elseif config.model_type == "llama" and (kind == "llama3" or is_fixed and rotary.magnitude == 1) then
    local plain = Rotary(config.head_dim, config, { rope_theta = rope.rope_theta }).frequencies
    stored["rope_freqs.weight"] = (plain:double() / rotary.frequencies:cpu():view(-1, #plain)[1]:double()):float()
  elseif kind ~= "default" then
    check.fail("GGUF cannot state this model's rotary scaling, %s", kind)
  end
end

---@return string name
---@return tycho.models.GgufArchitecture
local function architecture_of(model)
  local model_type = model.config.model_type == "mistral" and "llama" or model.config.model_type
  local found = ""
  for name, architecture in pairs(architectures) do
    found = architecture.model_type == model_type and name or found
  end
  if found == "" or not model:is_a(ty.models.Decoder) then
    check.fail("save_pretrained: GGUF is for Tycho's own decoder families, not for a %s", model.class_name)
  end
  return found, assert(architectures[found])
end

---@param model any
---@param weights table<string, tycho.Tensor>
---@param path string
return function(model, weights, path)
  local name, architecture = architecture_of(model)
  local config, body = model.config, model:body()
  check_assumptions(name, config, body)
  local stored = tensors.for_file(weights, architecture, config)
  local metadata = tokenizers.describe(model.sessions.tokenizer, config.vocab_size)
  local function put(key, kind, value)
    metadata[name .. "." .. key] = { kind, type(value) ~= "userdata" and value or nil }
  end
  metadata["general.architecture"], metadata["general.quantization_version"] =
    { "string", name }, { "uint32", 2 }
  for key, setting in pairs(architecture.settings) do
    put(key, REAL[setting] and "float32" or "uint32", config[setting])
  end
  put("vocab_size", "uint32", config.vocab_size)
  if body.rotary_emb then
    add_rotation(put, stored, config, body.rotary_emb)
  else
    put("feed_forward_length", "uint32", config.n_inner or 4 * config.n_embd)
  end
  if body.rotary_emb_local then
    local rotary = body.rotary_emb_local
    check.one_of("for GGUF, the rope_type of sliding layers", rotary.kind or "default", { "default" })
    put("rope.freq_base_swa", "float32", rotary.rope.rope_theta)
    put("attention.sliding_window_pattern", "uint32", config.sliding_window_pattern)
  end
  write(path, stored, metadata)
end
