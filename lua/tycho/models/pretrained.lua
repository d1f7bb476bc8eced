---What the loaders of published models share.
local check = require("tycho.check")
local ty = require("tycho")

local pretrained = {}

local function find_weights(name, revision)
  return ty.hub.download(name, "model.safetensors", { revision = revision, optional = true })
    or ty.hub.download(name, "pytorch_model.bin", { revision = revision, optional = true })
    or ty.hub.download(name, "model.safetensors", { revision = revision }) -- to say what is missing
end

---Gives `model` the weights of a model on the hub or in a folder, and puts it in evaluation mode.
---@generic Model
---@param model Model
---@param name string
---@param revision? string
---@param rename? fun(key: string): string? The model's name for a weight of the file, or nil to leave it out.
---@return Model
function pretrained.load_weights(model, name, revision, rename)
  ---@cast model tycho.nn.Module
  local path, weights = find_weights(name, revision), {}
  local stored = ty.load(path)
  check.that(type(stored) == "table", path .. ": the content", "weights by name", stored)
  for key, tensor in pairs(stored) do
    local own = not rename and key or rename and rename(tostring(key))
    if own then
      weights[own] = tensor
    end
  end
  local ok, why = pcall(model.load_state_dict, model, weights)
  if not ok then
    local reason = tostring(why):gsub("^.-nothing was loaded: ", ""):gsub("; { strict = false }.*", "")
    check.fail("%s does not fit its config.json; take both from the same model: %s", path, reason)
  end
  return model:eval()
end

return pretrained
