---The modules that may follow an embedder's transformer. Each reads its `config` from its path in the model's folder.
local check = require("tycho.check")
local Folder = require("tycho.models.sentences.folder")
local pooling = require("tycho.models.sentences.pooling")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

-- Older files have a flag for each mode, and join those that are set in this order.
local FLAGS =
  { "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken" }
local MODES = { "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken" }

local Pooling = nn.Module:extend("Pooling")

---Without a path, it has the settings `given`.
function Pooling:init(folder, path, given)
  local config = given or folder:read(path .. "/config.json", { include_prompt = S.flag(true) }, true)
  local modes = type(config.pooling_mode) == "table" and config.pooling_mode or { config.pooling_mode }
  for i, flag in ipairs(config.pooling_mode and {} or FLAGS) do
    modes[#modes + 1] = config["pooling_mode_" .. flag] and MODES[i] or nil
  end
  for _, mode in ipairs(modes) do
    check.one_of(("%s: pooling_mode in %s"):format(folder.source, path), mode, MODES)
  end
  self.config, self.modes = config, modes[1] and modes or { "mean" }
end

function Pooling:forward(x, mask)
  local parts = {}
  for i, mode in ipairs(self.modes) do
    parts[i] = pooling[mode](x.dtype == "float64" and x or x:float(), mask:unsqueeze(3))
  end
  return ty.cat(parts, 2)
end

local wiring =
  { module_input_name = S.only("sentence_embedding"), module_output_name = S.only("sentence_embedding") }

local Normalize = nn.Module:extend("Normalize")

function Normalize:init(folder, path)
  self.config = folder:read(path .. "/config.json", wiring)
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
  local weight = type(tensors) == "table" and tensors["linear.weight"] --[[@as any]]
  local fits = check.is_tensor(weight) and weight:numel() == config.in_features * config.out_features
  check.that(fits, file .. ": linear.weight", "of the size that its config.json gives", weight)
  self.activation =
    Folder.activation(path .. ": activation_function", config.activation_function or "torch.nn.Tanh")
  self.config, self.linear = config, nn.Linear(config.in_features, config.out_features, config.bias)
  self:load_state_dict(tensors)
end

function Dense:forward(x)
  return self.activation(self.linear(x:to(self.linear.weight.dtype))):to(x.dtype)
end

return { Pooling = Pooling, Dense = Dense, Normalize = Normalize }
