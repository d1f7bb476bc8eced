local check = require("tycho.check")
local deferred = require("tycho.nn.deferred")
local json = require("tycho.models.pretrained.json")
local native = require("tycho.native")
local output = require("tycho.files.output")
local S = require("tycho.models.pretrained.settings")
local shards = require("tycho.support.shards")
local ty = require("tycho")
local weight_files = require("tycho.models.pretrained.weight_files")
local weights = require("tycho.models.pretrained.weights")

local nn = ty.nn

---The base of the models that `from_pretrained` opens. A subclass has the name of transformers' class, declares its
---`settings`, and starts its `init(config)` with `config = self:configure(config)`.
---
---    local Mine = ty.models.Pretrained:extend("Mine")
---@class tycho.models.Pretrained: tycho.nn.Module
---@field config table What config.json holds, with the defaults filled in. Ids in it count from 0, as there.
---@field generation_config? table Likewise for generation_config.json.
---@field settings table<string, tycho.models.Setting>
---@field base_prefix? string The field under which a model with a head holds its base model.
---@field ignored_weights string[] Patterns for what a file may hold beyond the model's weights, such as old buffers.
---@field head_weights string[] Patterns for the weights of the base model that only some heads have.
---@field generation_settings? table<string, tycho.models.Setting> If it has these, it reads generation_config.json.
---@field config_text? string The files as they were read, for their spellings.
---@field generation_text? string
local Pretrained = nn.Module:extend("Pretrained")

Pretrained.settings, Pretrained.ignored_weights, Pretrained.head_weights = {}, {}, {}

local common_settings = {
  quantization_config = S.only(),
  per_layer_config = S.only(),
  pruned_heads = S.only(),
}

---Checks a table like config.json against `settings`, and keeps a completed copy as `self.config`.
---@param config table
---@return table
---@nodoc
function Pretrained:configure(config)
  self.config = S.read(S.extend(common_settings, self.settings), config)
  return self.config
end

---The model's name for a tensor of a file, or nil to leave it out.
---@param key string
---@return string?
---@nodoc
function Pretrained.rename(key)
  return (key:gsub("LayerNorm%.gamma$", "LayerNorm.weight"):gsub("LayerNorm%.beta$", "LayerNorm.bias"))
end

---The views of a weight that a file holds, by name.
---@param name string
---@param weight tycho.Tensor
---@return table<string, tycho.Tensor>
---@nodoc
function Pretrained:stored_parts(name, weight) -- luacheck: no self
  return { [name] = weight }
end

---Gives one layer of a new model its starting values, as transformers does.
---@param layer any
---@param spread? number In place of the configuration's `initializer_range`.
---@nodoc
function Pretrained:initialize(layer, spread)
  if not (layer:is_a(nn.Linear) or layer:is_a(nn.Embedding) or layer.kernel_size) then
    return layer:reset_parameters()
  end
  local weight = layer.weight:detach():normal_(0, spread or self.config.initializer_range or 0.02)
  if layer.padding_idx then
    weight:select(1, layer.padding_idx):zero_()
  elseif layer.bias then
    layer.bias:detach():zero_()
  end
end

---The second result of `from_pretrained`.
---@param source string
---@param options { revision?: string }
---@return any
---@nodoc
function Pretrained:load_processor(source, options) -- luacheck: no self
  return ty.tokenizers
    and ty.tokenizers.from_pretrained(source, { revision = options.revision, optional = true })
end

---What `save_pretrained` writes as config.json.
---@return table
---@nodoc
function Pretrained:saved_config()
  local config = {}
  for key, value in pairs(self.config) do
    config[key] = value
  end
  config.architectures = { self.class_name }
  config.dtype = self:parameters()[1].dtype
  config.torch_dtype = config.torch_dtype and config.dtype
  return config
end

local function save(model, path, max_shard_size)
  local config, tensors = model:saved_config(), weights.collect(model)
  local faults =
    weights.misfits(deferred.build(require("tycho.models.pretrained.open").class_of(config), config), tensors)
  if faults then
    local remedy = "merge any LoRA adapters, and bring model.config up to date with changed layers"
    check.fail("save_pretrained: the weights would not fit config.json (%s); %s", faults, remedy)
  end
  if path:lower():find("%.gguf$") then
    return require("tycho.models.gguf.save")(model, tensors, path)
  end
  for name, x in pairs(tensors) do
    if native.block_formats[x.dtype] then
      check.fail(
        'save_pretrained: %s is quantised, which a folder cannot hold; give a path that ends in ".gguf"',
        name
      )
    end
  end
  local texts = { ["config.json"] = json.encode(config, model.config_text, model.settings) }
  if model.generation_config then
    texts["generation_config.json"] =
      json.encode(model.generation_config, model.generation_text, model.generation_settings)
  end
  output.make_folder(path)
  weight_files.write(path, tensors, max_shard_size)
  for name, text in pairs(texts) do
    output.write(path .. "/" .. name, { text })
  end
  if model.generation_settings and not model.generation_config then
    os.remove(path .. "/generation_config.json") -- an earlier model's would overrule config.json
  end
end

local read_save = check.signature("save_pretrained", "path * max_shard_size?", { max_shard_size = 50e9 })

---Writes the configuration and the weights to a folder that `from_pretrained` and transformers open. Weights of more
---than `max_shard_size` bytes go into several files. A decoder's path that ends in ".gguf" gives one file that llama.cpp
---runs, with the tokenizer that came with the model.
---
---    local model = ty.models.from_config({ model_type = "gpt2", n_layer = 1, n_embd = 24, vocab_size = 99 })
---    model:save_pretrained("tiny-gpt2")
---@param ... any path, { max_shard_size }
function Pretrained:save_pretrained(...)
  local args = read_save(...)
  check.that(
    type(args.path) == "string" and args.path ~= "",
    "save_pretrained: path",
    "a folder's name",
    args.path
  )
  check.range("save_pretrained: max_shard_size", args.max_shard_size, 1)
  if shards.any_in(self) then
    return require("tycho.dist.world").run_on_first(save, self, args.path, args.max_shard_size)
  end
  save(self, args.path, args.max_shard_size)
end

return Pretrained
