local check = require("tycho.check")
local Decoder = require("tycho.models.decoders.decoder")
local Model = require("tycho.models.decoders.gpt2").Model
local Pool = require("tycho.models.generation.pool")
local ty = require("tycho")

---GPT-2 of any size, from ids to logits, as one module with the weights' names of transformers' `GPT2Model`.
---
---    local model = ty.models.gpt2.GPT2({ vocab_size = 65, n_positions = 64, n_layer = 4, n_embd = 128, n_head = 4 })
---@class tycho.models.GPT2: tycho.models.Decoder
---@overload fun(...: any): any
---@field wte { weight: tycho.Tensor }|function The tokens' vectors, which also score the output.
---@field wpe { weight: tycho.Tensor }|function The positions' vectors.
local GPT2 = Decoder:around("GPT2", Model)

-- It is its own body.
GPT2.embedding, GPT2.last_norm, GPT2.embed, GPT2.run =
  Model.embedding, Model.last_norm, Model.embed, Model.run
GPT2.float_dtype, GPT2.initialize, GPT2.stored_parts = Model.float_dtype, Model.initialize, Model.stored_parts
GPT2.features, GPT2.forward, GPT2.generate = Decoder.features, Decoder.forward, Decoder.generate

local function build(model, config)
  Model.init(model, config)
  model.sessions = Pool.new()
end

local read_config = check.signature(
  "GPT2",
  "* vocab_size? n_positions? n_embd? n_layer? n_head? n_inner? layer_norm_epsilon? "
    .. "initializer_range? embd_pdrop? attn_pdrop? resid_pdrop?",
  {
    vocab_size = 50257,
    n_positions = 1024,
    n_embd = 768,
    n_layer = 12,
    n_head = 12,
    layer_norm_epsilon = 1e-5,
    initializer_range = 0.02,
    embd_pdrop = 0,
    attn_pdrop = 0,
    resid_pdrop = 0,
  }
)

---@param ... any A table of vocab_size, n_positions, n_embd, n_layer, n_head, n_inner, layer_norm_epsilon, initializer_range, embd_pdrop, attn_pdrop, resid_pdrop. Without it, the model of 124M parameters with no dropout.
function GPT2:init(...)
  local config = read_config(...)
  config.n_inner = config.n_inner or type(config.n_embd) == "number" and 4 * config.n_embd or nil
  build(self, config)
end

---@nodoc
function GPT2:body()
  return self
end

---@nodoc
function GPT2:features_of(context)
  return context:restore_order(self:run(context))
end

---@nodoc
function GPT2:logits(features)
  return ty.nn.functional.linear(features, self.wte.weight)
end

---@nodoc
function GPT2:linear_head()
  return self.logits == GPT2.logits and { weight = self.wte.weight } or nil
end

---@nodoc
function GPT2:generation_defaults() -- luacheck: no self
  return { do_sample = true, top_k = 0 }
end

---@nodoc
function GPT2:saved_config()
  local config = Decoder.saved_config(self)
  config.model_type, config.architectures = "gpt2", { "GPT2LMHeadModel" }
  return config
end

---GPT-2, new or pretrained. Its `generate` draws at random and does not stop at the end of a text, unless told to.
---
---    local model, tokenizer = ty.models.gpt2.from_pretrained("openai-community/gpt2")
---    print(tokenizer:decode(model:generate(tokenizer:encode("The stars"), { top_k = 50 })))
---@class tycho.models.gpt2
local gpt2 = { GPT2 = GPT2 }

local read_tokenizer = check.signature("gpt2.tokenizer", "name * revision?")

---Loads only the tokenizer of a model on the hub or in a folder.
---
---    ty.models.gpt2.tokenizer("openai-community/gpt2"):encode("Hello")
---@param ... any name, { revision }
---@return tycho.Tokenizer
function gpt2.tokenizer(...)
  local args = read_tokenizer(...)
  local options = { revision = args.revision, usual_class = "GPT2Tokenizer" }
  local tokenizer = require("tycho.tokenizers.reading").open(args.name, options) --[[@as tycho.Tokenizer]]
  tokenizer.end_of_text, tokenizer.errors = tokenizer:convert_tokens_to_ids("<|endoftext|>"), "keep"
  return tokenizer
end

local Loaded = GPT2:extend("GPT2")

function Loaded:init(config)
  check.one_of("model_type", config.model_type or "gpt2", { "gpt2" })
  for key in ("embd_pdrop attn_pdrop resid_pdrop"):gmatch("%S+") do
    config[key] = config[key] or 0
  end
  build(self, config)
  if not self.config.tie_word_embeddings then
    check.fail("tie_word_embeddings is false; open this model with ty.models.from_pretrained")
  end
  self.lm_head = { weight = self.wte.weight } -- while it loads, so that a file's output layer is compared
end

function Loaded:load_processor(source, options)
  self.sessions.tokenizer = gpt2.tokenizer(source, options)
  return self.sessions.tokenizer
end

local read = check.signature("gpt2.from_pretrained", "name * revision?")

---Loads a model from the hub or from a folder, on the CPU, in float32 and in evaluation mode.
---
---    local model = ty.models.gpt2.from_pretrained("openai-community/gpt2")
---@param ... any name, { revision }
---@return tycho.models.GPT2
---@return tycho.Tokenizer
function gpt2.from_pretrained(...)
  local args = read(...)
  local open = require("tycho.models.pretrained.open")
  local model, tokenizer =
    open.load({ source = args.name, revision = args.revision, dtype = "float32" }, Loaded)
  model.lm_head = nil
  return setmetatable(model, GPT2), tokenizer
end

return gpt2
