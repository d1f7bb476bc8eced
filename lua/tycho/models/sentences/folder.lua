---The files that sentence-transformers adds to a model's folder.
local check = require("tycho.check")
local cjson = require("cjson.safe")
local json = require("tycho.models.pretrained.json")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

---@class tycho.models.SentenceFolder
---@field source string
---@field revision? string
---@field modules? { kind: string, path: string }[] What modules.json lists after the transformer.
---@field settings table From config_sentence_transformers.json.
---@field transformer table From sentence_bert_config.json.
local Folder = {}
Folder.__index = Folder

local ACTIVATIONS =
  { Identity = "linear", Tanh = "tanh", Sigmoid = "sigmoid", ReLU = "relu", GELU = "gelu", SiLU = "silu" }

---The function for the name of a class of PyTorch's.
---@param name string
---@param class any
---@return fun(x: tycho.Tensor): tycho.Tensor
function Folder.activation(name, class)
  local known = ACTIVATIONS[tostring(class):match("^torch%.nn%.[%w.]-(%w+)$")]
  check.that(known, name, "torch.nn's Identity, Tanh, Sigmoid, ReLU, GELU or SiLU", class)
  return require("tycho.models.activations")[known]
end

---One of the JSON files, checked and completed.
---@param file string
---@param declared table<string, tycho.models.Setting>
---@param required? boolean
---@return table
function Folder:read(file, declared, required)
  local given, _, path = json.read(self.source, file, { revision = self.revision, optional = not required })
  return json.naming(path or file, S.read, declared, given or {})
end

local function read_modules(self, kinds)
  local text, path =
    ty.hub.read_text(self.source, "modules.json", { revision = self.revision, optional = true })
  if not text then
    return nil
  end
  local list, modules = cjson.decode(text), {}
  check.that(
    type(list) == "table" and list[1] and #list <= 100,
    path .. ": the content",
    "a JSON list of modules",
    list
  )
  for i, entry in ipairs(list) do
    local fits = type(entry) == "table" and type(entry.type) == "string" and type(entry.path) == "string"
    check.that(fits, ("%s: module %d"):format(path, i), "an object with a type and a path", entry)
    local kind = entry.type:match("^sentence_transformers%.[%w_.]-(%w+)$")
    if i == 1 and (kind ~= "Transformer" or entry.path ~= "") or i > 1 and not kinds[kind] then
      check.fail(
        "%s: module %d, %s in %s, is not supported",
        path,
        i,
        check.describe(entry.type),
        check.describe(entry.path)
      )
    end
    modules[i - 1] = i > 1 and { kind = kind, path = entry.path } or nil
  end
  return modules
end

---@param args { source: string, revision?: string }
---@param task string What the transformer must be saved for.
---@param kinds table<string, any> The modules that may follow it.
---@return tycho.models.SentenceFolder
function Folder.open(args, task, kinds)
  local self = setmetatable({ source = args.source, revision = args.revision }, Folder)
  ty.hub.download(args.source, "config.json", { revision = args.revision }) -- first, to say so if there is no such model
  self.modules = read_modules(self, kinds)
  self.settings = self:read("config_sentence_transformers.json", {
    prompts = S.table(),
    truncate_dim = S.count(),
    similarity_fn_name = S.one_of("cosine", "dot", "euclidean", "manhattan"),
  })
  self.transformer = self:read("sentence_bert_config.json", {
    max_seq_length = S.count(),
    do_lower_case = S.flag(false),
    transformer_task = S.only(task),
    modality_config = S.table(),
    processing_kwargs = S.only(),
    query_length = S.only(),
    document_length = S.only(),
    query_expansion = S.only(),
  })
  for modality, how in pairs(self.transformer.modality_config or {}) do
    local result = check.has(how, "method_output_name") and how.method_output_name
    if modality ~= "text" or result ~= "last_hidden_state" and result ~= "logits" then
      check.fail(
        "%s: the modality %s with the result %s is not supported",
        args.source,
        tostring(modality),
        tostring(result)
      )
    end
  end
  return self
end

return Folder
