---GGUF files of random weights, with the types that llama.cpp's quantiser gives each tensor.
local quantization = require("tycho.nn.quantization")
local ty = require("tycho")

local gguf_files = {}

---SmolLM2-135M and Llama 3.2 1B.
gguf_files.shapes = {
  gguf135m = { vocab = 49152, width = 576, inner = 1536, layers = 30, heads = 9, kv_heads = 3 },
  gguf1b = { vocab = 128256, width = 2048, inner = 8192, layers = 16, heads = 32, kv_heads = 8 },
}

---`more_bits` is for some layers' values and last matrix.
gguf_files.types = {
  f16 = { dtype = "float16" },
  bf16 = { dtype = "bfloat16" },
  q8_0 = { most = "q8_0", embedding = "q8_0" },
  q4_0 = { most = "q4_0", embedding = "q6_k" },
  q4_k_m = { most = "q4_k", embedding = "q6_k", more_bits = "q6_k" },
}

---@param layer integer From 0.
---@param count integer
local function has_more_bits(layer, count)
  local eighth = math.floor(count / 8)
  return layer < eighth or layer >= math.floor(7 * count / 8) or (layer - eighth) % 3 == 2
end

---Only the first rows are quantised, and the others repeat them, which saves a minute.
local function quantize(layer, dtype)
  local weight = layer.weight
  local first = weight:detach():narrow(1, 1, math.min(509, #weight))
  weight.requires_grad = false
  weight.data = quantization.by_rows(function(blocks)
    return blocks:index_select(1, ty.range(1, #weight) % #blocks + 1)
  end, first:to(quantization.format_for(dtype, weight:size(2))))
end

---@param path string
---@param shape_name string
---@param type_name string
function gguf_files.write(path, shape_name, type_name)
  local shape, types = gguf_files.shapes[shape_name], gguf_files.types[type_name]
  local model = ty.models.from_config({
    model_type = "llama",
    vocab_size = shape.vocab,
    hidden_size = shape.width,
    intermediate_size = shape.inner,
    num_hidden_layers = 2,
    num_attention_heads = shape.heads,
    num_key_value_heads = shape.kv_heads,
    tie_word_embeddings = true,
  }, { dtype = types.dtype })
  local usual, finer = unpack(model.model.layers)
  if types.most then
    quantize(model.lm_head, types.embedding)
    quantize(finer.self_attn.v_proj, types.more_bits or types.most)
    quantize(finer.mlp.down_proj, types.more_bits or types.most)
    for _, layer in ipairs(model.model:modules()) do
      if layer:is_a(ty.nn.Linear) and layer.weight:is_floating_point() then
        quantize(layer, types.most)
      end
    end
    collectgarbage()
  end
  for i = 1, shape.layers do -- copies take as long to multiply as new weights, and less to make
    model.model.layers[i] = (has_more_bits(i - 1, shape.layers) and finer or usual):clone()
  end
  model.config.num_hidden_layers = shape.layers
  model:save_pretrained(path)
end

return gguf_files
