---`from_pretrained` and `from_config`: from a configuration to the class of its family, and on to a model.
local check = require("tycho.check")
local deferred = require("tycho.nn.deferred")
local families = require("tycho.models.families")
local json = require("tycho.models.pretrained.json")
local native = require("tycho.native")
local quantization = require("tycho.nn.quantization")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")
local weight_files = require("tycho.models.pretrained.weight_files")
local weights = require("tycho.models.pretrained.weights")

local open = {}

local FLOATS = { "float32", "bfloat16", "float16", "float64" }

local function family_of(config)
  local model_type = config.model_type or config.architecture and "timm" -- whose files name no type
  local family = families[model_type]
  if not family then
    local known = {}
    for name in pairs(families) do
      known[#known + 1] = name
    end
    table.sort(known)
    check.fail(
      "the model_type %s is not supported; these are: %s",
      check.describe(model_type),
      table.concat(known, ", ")
    )
  end
  return type(family) == "string" and require("tycho.models." .. family) or family, model_type
end

---The class that a configuration names.
---@param config table
---@return any
---@nodoc
function open.class_of(config)
  local family, model_type = family_of(config)
  local wanted, names = type(config.architectures) == "table" and config.architectures[1], {}
  for i, class in ipairs(family) do
    if not wanted or class.class_name == wanted then
      return class
    end
    names[i] = class.class_name
  end
  local format = "the architecture %s is not supported; for %s these are: %s"
  return check.fail(format, check.describe(wanted), model_type, table.concat(names, ", "))
end

local function read_target(owner, args)
  local dtype = args.dtype ~= "auto" and args.dtype or nil
  check.one_of(owner .. ": dtype", dtype or "float32", FLOATS)
  return { dtype = dtype, device = ty.empty({ 0 }, { device = args.device }).device }
end

local function build(class, config)
  return deferred.build(class or open.class_of(config), config)
end

---New labels ask for a classifier: the one that the file has, or else the family's first.
local function classifier_of(config)
  local stated, found = type(config.architectures) == "table" and config.architectures[1], nil
  for _, class in ipairs((family_of(config))) do
    found = class.classifies and (not found or class.class_name == stated) and { class.class_name } or found
  end
  return found
end

---The class of a configuration's family that has no head.
---@param config table
---@return any
---@nodoc
function open.base_class_of(config)
  for _, class in ipairs((family_of(config))) do
    if class.class_name:find("Model$") and not class.class_name:find("HeadModel$") then
      return class
    end
  end
  return open.class_of(config)
end

local function with_changes(config, changes)
  check.type("from_pretrained: config", changes, "table")
  for key, value in pairs(changes) do
    config[key] = value
  end
  if changes.num_labels and not changes.id2label then
    config.id2label, config.label2id = nil, nil
  end
  if (changes.num_labels or changes.id2label) and not changes.architectures then
    config.architectures = classifier_of(config) or config.architectures
  end
  return (changes.architectures or changes.num_labels or changes.id2label) ~= nil
end

local function load_folder(args, class, target)
  local config, text, path = json.read(args.source, "config.json", { revision = args.revision })
  ---@cast config table
  ---@cast path string
  local new_head = args.config and with_changes(config, args.config)
  local model = json.naming(path, build, class, config)
  if (args.num_labels or args.id2label) and not model.labels then
    check.fail(
      "from_pretrained: %s takes no labels; they are for the classifiers of encoders",
      model.class_name
    )
  end
  model.config_text, model.name_or_path = text, args.source

  local revision = args.revision
  if model.generation_settings then
    local given, given_text =
      json.read(args.source, "generation_config.json", { revision = revision, optional = true })
    model.generation_config, model.generation_text =
      given and S.read({}, given) or model.generation_config, given_text
  end
  local processor = model:load_processor(args.source, { revision = revision })
  local files = weight_files.open(args.source, revision)
  target.dtype = target.dtype or weights.dtype_of(files)
  weights.load(model, files, target, new_head)
  weight_files.close(files)
  return model, processor
end

local function load_gguf(path, args, class, target)
  return require("tycho.files.gguf").with_file(path, function(file)
    local config = json.naming(path, require("tycho.models.gguf.config"), file)
    local new_head = args.config and with_changes(config, args.config)
    local model = json.naming(path, build, class, config)
    local tokenizer = json.naming(path, require("tycho.tokenizers.gguf").read, file.metadata)
    local files = require("tycho.models.gguf.tensors").list(file, config)
    target.dtype = target.dtype or weights.dtype_of(files)
    weights.load(model, files, target, new_head)
    model.name_or_path = args.source
    if model.sessions then
      model.sessions.tokenizer = tokenizer
    end
    return model, tokenizer
  end)
end

---The GGUF file that the arguments name, if any, with all its parts on disk.
local function gguf_path(args)
  if args.file == nil then
    local kind = type(args.source) == "string" and native.describe_path(args.source)
    return (kind == "file" or not kind and tostring(args.source):lower():find("%.gguf$")) and args.source
      or nil
  end
  check.type("from_pretrained: file", args.file, "string")
  local paths = {}
  for i, name in ipairs(require("tycho.files.gguf").part_names(args.file)) do
    paths[i] = ty.hub.download(args.source, name, { revision = args.revision })
  end
  return paths[1]
end

local function load(args, class)
  local target = read_target("from_pretrained", args)
  if args.quantize ~= nil then
    quantization.check_dtype("from_pretrained: quantize", args.quantize)
  end
  local path = gguf_path(args)
  local model, processor
  if path then
    model, processor = load_gguf(path, args, class, target)
  else
    model, processor = load_folder(args, class, target)
  end
  if args.quantize then
    ty.quantize(model, args.quantize)
  end
  return model:eval(), processor
end

---Loads a model as `from_pretrained` does, but of a given class if there is one.
---@param args { source: string, revision?: string, dtype?: string, device?: string, config?: table }
---@param class? fun(config: table): tycho.models.Pretrained
---@return any model
---@return any processor
---@nodoc
function open.load(args, class)
  return ty.hub.snapshot(function()
    return load(args, class)
  end)
end

local read_pretrained = check.signature(
  "from_pretrained",
  "source * dtype? device? revision? file? quantize? config? num_labels? id2label?"
)

---Opens a model on the hub, in a folder or in a GGUF file, in evaluation mode, with its tokenizer or image settings if
---it has any. `file` picks a GGUF file of the source, and `quantize` is a dtype for `ty.quantize`.
---`dtype` is the file's if absent. `config` holds settings that replace those of config.json; if it has
---`architectures`, `num_labels` or `id2label`, a head that the file lacks starts from random values. The last two, which
---may also stand outside `config`, put a classifier on an encoder.
---
---    local model, tokenizer = ty.models.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
---@param ... any source, { dtype, device, revision, file, quantize, config }
---@return any model
---@return any processor
function open.from_pretrained(...)
  local args = read_pretrained(...)
  if args.num_labels or args.id2label then
    check.type("from_pretrained: config", args.config or {}, "table")
    local changes = { num_labels = args.num_labels, id2label = args.id2label }
    for key, value in pairs(args.config or {}) do
      changes[key] = changes[key] or value
    end
    args.config = changes
  end
  return open.load(args)
end

local read_config = check.signature("from_config", "config * dtype? device?")

---Makes a new model, in training mode, from a table like config.json.
---
---    ty.models.from_config({ model_type = "gpt2", n_layer = 1, n_embd = 24, vocab_size = 99 })
---@param ... any config, { dtype, device }
---@return any model
function open.from_config(...)
  local args = read_config(...)
  check.type("from_config: config", args.config, "table")
  local stated = S.read({}, args.config)
  args.dtype = args.dtype ~= "auto" and args.dtype or stated.dtype or stated.torch_dtype or "float32"
  local target = read_target("from_config", args)
  local model = build(nil, args.config)
  weights.initialize(model, target)
  return model
end

---Lets `from_pretrained` and `from_config` open a family of your own. Its classes extend `ty.models.Pretrained` or
---`ty.models.Decoder`; the first serves a configuration that has no `architectures`.
---
---    ty.models.register("mine", { ty.models.Pretrained:extend("MyModel") })
---@param model_type string
---@param classes table[]
function open.register(model_type, classes, ...)
  check.no_more("register", ...)
  check.type("register: model_type", model_type, "string")
  check.that(type(classes) == "table" and classes[1], "register: classes", "a list of classes", classes)
  for _, class in ipairs(classes) do
    local fits = ty.nn.Module.is_class(class) and class.configure
    check.that(fits, "register: each class", "a subclass of ty.models.Pretrained", class)
  end
  families[model_type] = classes
end

return open
