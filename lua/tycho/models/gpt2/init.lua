local check = require("tycho.check")
local GPT2 = require("tycho.models.gpt2.model")
local pretrained = require("tycho.models.pretrained")
local ty = require("tycho")

---GPT-2, new or pretrained.
---
---    local model, tokenizer = ty.models.gpt2.from_pretrained("openai-community/gpt2")
---    print(tokenizer:decode(model:generate(tokenizer:encode("The stars"), { top_k = 50 })))
---@class tycho.models.gpt2
local gpt2 = { GPT2 = GPT2 }

-- What transformers lets a configuration change and this model does not.
local fixed = {
  model_type = { "gpt2" },
  activation_function = { "gelu_new", "gelu_pytorch_tanh", "gelu_fast" },
  scale_attn_weights = { true },
  scale_attn_by_inverse_layer_idx = { false },
  add_cross_attention = { false },
  tie_word_embeddings = { true },
}

local function read_config(name, options)
  local given, config = assert(ty.hub.read_json(name, "config.json", options)), {}
  for key, allowed in pairs(fixed) do
    local fits = given[key] == nil
    for _, value in ipairs(allowed) do
      fits = fits or given[key] == value
    end
    check.that(
      fits,
      ("%s: %s in config.json"):format(name, key),
      check.describe(allowed[1]) .. " for GPT-2",
      given[key]
    )
  end
  for key in GPT2.settings:gmatch("[%w_]+") do
    config[key] = given[key]
  end
  config.initializer_range = 0 -- drawing weights would take longer than loading them
  return config
end

---Some files also hold the causal masks and a copy of the embedding.
local function own_name(key)
  if not (key:find("%.attn%.bias$") or key:find("%.attn%.masked_bias$") or key == "lm_head.weight") then
    return (key:gsub("^transformer%.", ""))
  end
end

local read_tokenizer = check.signature("gpt2.tokenizer", "name * revision?")

---Loads only the tokenizer of a model on the hub or in a folder.
---@param ... any name, { revision }
---@return tycho.models.Tokenizer
function gpt2.tokenizer(...)
  local args = read_tokenizer(...)
  return require("tycho.models.gpt2.tokenizer").from_pretrained(args.name, { revision = args.revision })
end

local read = check.signature("gpt2.from_pretrained", "name * revision?")

---Loads a model from the hub or from a folder, on the CPU and in evaluation mode.
---@param ... any name, { revision }
---@return tycho.models.GPT2
---@return tycho.models.Tokenizer
function gpt2.from_pretrained(...)
  local args = read(...)
  local options = { revision = args.revision }
  local config = read_config(args.name, options)
  local tokenizer = gpt2.tokenizer(args.name, options)
  local weights, layers = pretrained.read(args.name, args.revision, own_name), tonumber(config.n_layer) or 1
  if layers > 1 and not weights.tensors[("h.%.0f.ln_1.weight"):format(layers - 1)] then -- before making that many
    pretrained.refuse(weights, ("it has no layer %.0f"):format(layers))
  end
  return pretrained.load(GPT2(config), weights), tokenizer
end

return gpt2
