---From the metadata of a GGUF file to a table like config.json.
local architectures = require("tycho.models.gguf.architectures")
local check = require("tycho.check")
local gguf = require("tycho.files.gguf")
local structure = require("tycho.files.structure")

---The end of a turn ends an answer too, though a file may state only the end of a text.
local ENDINGS = {
  ["<|eot_id|>"] = true,
  ["<|eom_id|>"] = true,
  ["<|end_of_text|>"] = true,
  ["<|im_end|>"] = true,
  ["<|endoftext|>"] = true,
  ["<end_of_turn>"] = true,
  ["<eos>"] = true,
}

local function ending_ids(metadata)
  local ids, tokens = {}, metadata["tokenizer.ggml.tokens"]
  for _, name in ipairs({ "eos", "eot", "eom" }) do
    local id = metadata["tokenizer.ggml." .. name .. "_token_id"]
    if type(id) == "number" and id == id then
      ids[id] = true
    end
  end
  for place, token in ipairs(type(tokens) == "table" and tokens or {}) do
    ids[place - 1] = ids[place - 1] or ENDINGS[token]
  end
  return next(ids) and structure.sorted_keys(ids) or nil
end

local function rotation(file, get)
  local kind, factor = get("rope.scaling.type"), get("rope.scaling.factor") or get("rope.scale_linear")
  local divisors, rope = file.by_name["rope_freqs.weight"], { rope_theta = get("rope.freq_base") or 10000 }
  check.one_of("rope.scaling.type", kind or "none", { "none", "linear", "yarn" })
  if kind ~= "none" and factor and factor ~= 0 then
    check.that(not divisors, "rope.scaling.factor", "absent beside rope_freqs.weight", factor)
    rope.rope_type, rope.factor = kind or "linear", factor
    rope.original_max_position_embeddings = get("rope.scaling.original_context_length")
    rope.beta_fast, rope.beta_slow = get("rope.scaling.yarn_beta_fast"), get("rope.scaling.yarn_beta_slow")
  elseif divisors then -- Llama 3's scaling, worked out for each frequency
    check.that(divisors.bytes <= 2 ^ 16, "the bytes of rope_freqs.weight", "at most 65536", divisors.bytes)
    local list = gguf.tensor(divisors):float():totable()
    rope.rope_type, rope.short_factor, rope.long_factor, rope.attention_factor = "longrope", list, list, 1
  end
  return rope
end

---What llama.cpp takes for granted about an architecture.
local assumptions = {}

function assumptions.llama(config, file, get)
  check.that(
    (get("expert_count") or 0) == 0,
    "llama.expert_count",
    "0, as Mixtral is not supported",
    get("expert_count")
  )
  config.model_type = config.sliding_window and "mistral" or "llama"
  config.mlp_bias = file.by_name["blk.0.ffn_up.bias"] and true
end

function assumptions.qwen3moe(config)
  config.norm_topk_prob = true
end

function assumptions.gemma3(config, _, get)
  local is_27b = config.num_hidden_layers == 62
  config.query_pre_attn_scalar = is_27b and config.hidden_size / config.num_attention_heads or config.head_dim
  config.sliding_window_pattern = get("attention.sliding_window_pattern")
  config.rope_parameters = {
    full_attention = config.rope_parameters,
    sliding_attention = { rope_theta = get("rope.freq_base_swa") or 10000 },
  }
end

local function complete_rotary_family(config, file, get)
  config.num_key_value_heads = config.num_key_value_heads or config.num_attention_heads
  config.head_dim = config.head_dim or config.hidden_size / config.num_attention_heads
  for _, key in ipairs({ "rope.dimension_count", "attention.value_length" }) do
    check.that((get(key) or config.head_dim) == config.head_dim, key, "the width of a head", get(key))
  end
  config.attention_bias = file.by_name["blk.0.attn_output.bias"] and true
  config.rope_parameters = rotation(file, get)
end

---@param file tycho.files.Gguf
---@return table config
return function(file)
  local metadata = file.metadata
  local name = metadata["general.architecture"]
  check.one_of("general.architecture", name, structure.sorted_keys(architectures))
  local architecture, embedding = architectures[name], file.by_name["token_embd.weight"]
  local function get(key)
    return metadata[name .. "." .. key]
  end
  for _, key in ipairs({ "block_count", "embedding_length", "attention.head_count" }) do
    check.positive_integer(name .. "." .. key, get(key))
  end
  if not embedding or get("block_count") > #file.entries then
    check.fail("it has %d tensors, which are not those of a whole model", #file.entries)
  end
  local config = {
    model_type = architecture.model_type,
    vocab_size = embedding.shape[1],
    tie_word_embeddings = not file.by_name["output.weight"],
    bos_token_id = metadata["tokenizer.ggml.bos_token_id"],
    eos_token_id = ending_ids(metadata),
  }
  for key, setting in pairs(architecture.settings) do
    config[setting] = get(key)
  end
  if config.hidden_size then
    complete_rotary_family(config, file, get)
  end
  if assumptions[name] then
    assumptions[name](config, file, get)
  end
  return config
end
