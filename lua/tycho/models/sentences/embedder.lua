local check = require("tycho.check")
local Folder = require("tycho.models.sentences.folder")
local json = require("tycho.models.pretrained.json")
local output = require("tycho.files.output")
local modules = require("tycho.models.sentences.modules")
local TextModel = require("tycho.models.sentences.text_model")
local ty = require("tycho")

local F = ty.nn.functional

---Turns texts into vectors that are close where their meanings are, as sentence-transformers does.
---
---    local embedder = ty.models.embedder("sentence-transformers/all-MiniLM-L6-v2")
---    local vectors = embedder:encode({ "A cat sleeps.", "A kitten naps." })
---    print(embedder:similarity(vectors, vectors))
---@class tycho.models.Embedder: tycho.models.TextModel
---@overload fun(...: any): any
---@field settings table From config_sentence_transformers.json.
---@field layers any[] The pooling, and what follows it.
local Embedder = TextModel:extend("Embedder")

---@param args { source: string, dtype?: string, device?: string, revision?: string, config?: table }
function Embedder:init(args)
  local folder = Folder.open(args, "feature-extraction", modules)
  args.config = { architectures = {} } -- so that the file may have any head, and need have no pooler
  TextModel.init(self, folder, args, function(config)
    return require("tycho.models.pretrained.open").base_class_of(config)(config)
  end)
  self.settings, self.layers = folder.settings, {}
  for i, module in ipairs(folder.modules and #folder.modules == 0 and { {} } or folder.modules or {}) do
    if (module.kind == "Pooling") ~= (i == 1) then
      check.fail("%s: modules.json must have one Pooling, right after the Transformer", args.source)
    end
    self.layers[i] = modules[module.kind](folder, module.path):to(self.model:parameters()[1])
  end
  if not folder.modules then
    local words = self.model.embeddings and self.model.embeddings.word_embeddings
    check.that(
      words,
      args.source,
      "an encoder, or have a modules.json that says how to pool",
      self.model.class_name
    )
    self.layers[1] =
      modules.Pooling(folder, nil, { include_prompt = true, embedding_dimension = words.embedding_dim })
  end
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
  x = self.layers[1](x, mask)
  for i = 2, #self.layers do
    x = self.layers[i](x)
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
  local skipped = not self.layers[1].config.include_prompt and prompt ~= "" and prompt_length(self, prompt)
    or nil
  local vectors = self:map(items[1] and items or { "." }, args.batch_size, function(ids, options)
    options.prompt_length = skipped
    return self(ids, options)
  end)
  local width = args.truncate_dim or self.settings.truncate_dim or vectors:size(2)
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
  local measure = self.settings.similarity_fn_name
  if measure == "euclidean" or measure == "manhattan" then
    return -ty.cdist(a, b, measure == "euclidean" and 2 or 1)
  end
  return measure == "dot" and F.linear(a, b) or F.linear(F.normalize(a), F.normalize(b))
end

---Writes a folder that Tycho and sentence-transformers open.
---
---    embedder:save_pretrained("my-embedder")
---@param path string
function Embedder:save_pretrained(path, ...)
  check.no_more("save_pretrained", ...)
  self.model:save_pretrained(path)
  self.tokenizer:save_pretrained(path)
  local function write(name, fields)
    output.write(("%s/%s.json"):format(path, name), { json.encode(fields) })
  end
  local list = { { idx = 0, name = "0", path = "", type = "sentence_transformers.models.Transformer" } }
  for i, layer in ipairs(self.layers) do
    local inner = ("%d_%s"):format(i, layer.class_name)
    list[i + 1] = {
      idx = i,
      name = tostring(i),
      path = inner,
      type = "sentence_transformers.models." .. layer.class_name,
    }
    output.make_folder(path .. "/" .. inner)
    write(inner .. "/config", layer.config)
    if layer:parameters()[1] then
      ty.save(("%s/%s/model.safetensors"):format(path, inner), layer:state_dict())
    end
  end
  local settings = require("tycho.models.pretrained.settings").read({}, self.settings)
  settings.prompts, settings.default_prompt_name = self.prompts, self.default_prompt_name
  write("config_sentence_transformers", settings)
  write("sentence_bert_config", { max_seq_length = self.max_seq_length, do_lower_case = self.do_lower_case })
  output.write(path .. "/modules.json", { require("cjson").encode(list) })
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
