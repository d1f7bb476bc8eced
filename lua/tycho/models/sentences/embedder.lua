local check = require("tycho.check")
local Folder = require("tycho.models.sentences.folder")
local pooling = require("tycho.models.sentences.pooling")
local S = require("tycho.models.pretrained.settings")
local TextModel = require("tycho.models.sentences.text_model")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

---Turns texts into vectors that are close where their meanings are, as sentence-transformers does.
---
---    local embedder = ty.models.embedder("sentence-transformers/all-MiniLM-L6-v2")
---    local vectors = embedder:encode({ "A cat sleeps.", "A kitten naps." })
---    print(embedder:similarity(vectors, vectors))
---@class tycho.models.Embedder: tycho.models.TextModel
---@overload fun(...: any): any
---@field pooling_modes string[]
---@field include_prompt boolean
---@field layers any[] What follows the pooling.
---@field truncate_dim? integer
---@field similarity_fn_name string
local Embedder = TextModel:extend("Embedder")

local wiring =
  { module_input_name = S.only("sentence_embedding"), module_output_name = S.only("sentence_embedding") }

local Normalize = nn.Module:extend("Normalize")

function Normalize:init(folder, path) -- luacheck: no self
  if path ~= "" then
    folder:read(path .. "/config.json", wiring)
  end
end

function Normalize:forward(x) -- luacheck: no self
  return F.normalize(x, 2, -1)
end

local Dense = nn.Module:extend("Dense")

function Dense:init(folder, path)
  local declared =
    { in_features = S.count(1), out_features = S.count(1), bias = S.flag(true), use_residual = S.only(false) }
  local config = folder:read(path .. "/config.json", S.extend(wiring, declared), true)
  local file = ty.hub.download(
    folder.source,
    path .. "/model.safetensors",
    { revision = folder.revision, optional = true }
  ) or assert(ty.hub.download(folder.source, path .. "/pytorch_model.bin", { revision = folder.revision }))
  local tensors = ty.load(file)
  local weight = type(tensors) == "table" and tensors["linear.weight"]
  local fits = check.is_tensor(weight) and weight:numel() == config.in_features * config.out_features
  check.that(fits, file .. ": linear.weight", "of the size that its config.json gives", weight)
  self.activation =
    Folder.activation(path .. ": activation_function", config.activation_function or "torch.nn.Tanh")
  self.linear = nn.Linear(config.in_features, config.out_features, config.bias)
  self:load_state_dict(tensors)
end

function Dense:forward(x)
  return self.activation(self.linear(x:to(self.linear.weight.dtype))):to(x.dtype)
end

-- Older files have a flag for each mode, and join those that are set in this order.
local FLAGS =
  { "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken" }
local MODES = { "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken" }

local function read_pooling(folder, path)
  local config = folder:read(path .. "/config.json", { include_prompt = S.flag(true) }, true)
  local modes = type(config.pooling_mode) == "table" and config.pooling_mode or { config.pooling_mode }
  for i, flag in ipairs(config.pooling_mode and {} or FLAGS) do
    modes[#modes + 1] = config["pooling_mode_" .. flag] and MODES[i] or nil
  end
  for _, mode in ipairs(modes) do
    check.one_of(("%s: pooling_mode in %s"):format(folder.source, path), mode, MODES)
  end
  return modes[1] and modes or { "mean" }, config.include_prompt
end

local kinds = { Pooling = true, Dense = Dense, Normalize = Normalize }

---@param args { source: string, dtype?: string, device?: string, revision?: string, config?: table }
function Embedder:init(args)
  local stated =
    assert(ty.hub.read_json(args.source, "config.json", { revision = args.revision })).architectures
  local folder = Folder.open(args, "feature-extraction", kinds)
  args.config = { architectures = {} } -- so that the file may have any head, and need have no pooler
  TextModel.init(self, folder, args, function(config)
    return require("tycho.models.pretrained.open").base_class_of(config)(config)
  end)
  local is_causal = type(stated) == "table" and tostring(stated[1]):find("ForCausalLM$")
  self.pooling_modes, self.include_prompt, self.layers = { is_causal and "lasttoken" or "mean" }, true, {}
  for i, module in ipairs(folder.modules and #folder.modules == 0 and { {} } or folder.modules or {}) do
    if (module.kind == "Pooling") ~= (i == 1) then
      check.fail("%s: modules.json must have one Pooling, right after the Transformer", args.source)
    elseif i == 1 then
      self.pooling_modes, self.include_prompt = read_pooling(folder, module.path)
    else
      self.layers[i - 1] = kinds[module.kind](folder, module.path):to(self.model:parameters()[1])
    end
  end
  self.truncate_dim, self.similarity_fn_name =
    folder.settings.truncate_dim, folder.settings.similarity_fn_name
end

local read_call =
  check.signature("the embedder", "input_ids attention_mask? token_type_ids? * prompt_length?")

---The vectors of a batch that is padded on the right, with gradients: for training, and for export.
---@param ... any input_ids, { attention_mask, token_type_ids }
---@return tycho.Tensor vectors Shape [batch, width].
function Embedder:forward(...)
  local args = read_call(...)
  local x =
    self.model(args.input_ids, { attention_mask = args.attention_mask, token_type_ids = args.token_type_ids })
  local mask = (args.attention_mask or ty.ones_like(args.input_ids)):bool()
  if args.prompt_length then
    mask = mask:logical_and(ty.range(1, x:size(2), { device = x.device }):gt(args.prompt_length))
  end
  local parts = {}
  for i, mode in ipairs(self.pooling_modes) do
    parts[i] = pooling[mode](x.dtype == "float64" and x or x:float(), mask:unsqueeze(3))
  end
  x = ty.cat(parts, 2)
  for _, layer in ipairs(self.layers) do
    x = layer(x)
  end
  return x
end

---The tokens at the start of a text that belong to the prompt.
local function prompt_length(self, prompt)
  local ids = self.tokenizer:encode(self:cased(prompt), { max_length = self.max_seq_length })
  local ends_in_special = self.tokenizer:decode({ ids[#ids] }, { skip_special_tokens = true }) == ""
  return #ids - (ends_in_special and 1 or 0)
end

local read_encode = check.signature(
  "encode",
  "texts * prompt? prompt_name? batch_size? normalize_embeddings? truncate_dim?",
  { batch_size = 32, normalize_embeddings = false }
)

---Float32 vectors [n, width] for a list of texts, or [width] for one, on the model's device. `prompt` goes before each
---text, and `prompt_name` picks one of the model's own, such as "query".
---
---    embedder:encode({ "Where do cats sleep?" }, { prompt_name = "query" })
---@param ... any texts, { prompt, prompt_name, batch_size, normalize_embeddings, truncate_dim }
---@return tycho.Tensor
function Embedder:encode(...)
  check.colon(nn.Module.is_module(self), "embedder:encode(texts)")
  local args = read_encode(...)
  local texts, prompt, items =
    type(args.texts) == "string" and { args.texts } or args.texts, self:prompt_of("encode", args), {}
  check.that(type(texts) == "table", "encode: texts", "a text or a list of them", texts)
  check.list("encode: texts", texts)
  check.positive_integer("encode: batch_size", args.batch_size)
  for i = 1, #texts do
    check.type("encode: text " .. i, texts[i], "string")
    items[i] = self:cased(prompt .. texts[i])
  end
  local skipped = not self.include_prompt and prompt ~= "" and prompt_length(self, prompt) or nil
  local vectors = self:map(items[1] and items or { "." }, args.batch_size, function(ids, options)
    options.prompt_length = skipped
    return self(ids, options)
  end)
  local width = args.truncate_dim or self.truncate_dim or vectors:size(2)
  check.positive_integer("encode: truncate_dim", width)
  vectors = vectors:narrow(1, 1, #items):narrow(2, 1, math.min(width, vectors:size(2))):contiguous()
  vectors = args.normalize_embeddings and F.normalize(vectors) or vectors
  return type(args.texts) == "string" and vectors[1] or vectors
end

---How alike each of the vectors `a` is to each of `b`, [#a, #b], by the measure that the model was trained for.
---
---    local best = embedder:similarity(embedder:encode("cats"), vectors)[1]:argmax()
---@param a tycho.Tensor
---@param b tycho.Tensor
---@return tycho.Tensor
function Embedder:similarity(a, b, ...)
  check.no_more("similarity", ...)
  check.tensor("similarity: a", a)
  check.tensor("similarity: b", b)
  a, b = a:dim() == 1 and a:unsqueeze(1) or a, b:dim() == 1 and b:unsqueeze(1) or b
  local measure = self.similarity_fn_name
  if measure == "euclidean" or measure == "manhattan" then
    return -ty.cdist(a, b, measure == "euclidean" and 2 or 1)
  end
  return measure == "dot" and F.linear(a, b) or F.linear(F.normalize(a), F.normalize(b))
end

local read = check.signature("ty.models.embedder", "source * dtype? device? revision?")

---Opens a model of sentence-transformers, on the hub or in a folder. Any other encoder gives the mean of its tokens.
---
---    local vectors = ty.models.embedder("sentence-transformers/all-MiniLM-L6-v2"):encode({ "A cat sleeps." })
---@param ... any source, { dtype, device, revision }
---@return tycho.models.Embedder
local function embedder(...)
  local args = read(...)
  return ty.hub.snapshot(function()
    return Embedder(args):eval()
  end)
end

return embedder
