---What the loaders of published models share.
local check = require("tycho.check")
local ty = require("tycho")

local pretrained = {}

---@class tycho.models.Weights
---@field path string
---@field tensors table<string, tycho.Tensor>

---The weights of a model on the hub or in a folder.
---@param name string
---@param revision? string
---@param rename? fun(key: string): string? The model's name for a weight of the file, or nil to leave it out.
---@return tycho.models.Weights
function pretrained.read(name, revision, rename)
  local path = ty.hub.download(name, "model.safetensors", { revision = revision, optional = true })
    or ty.hub.download(name, "pytorch_model.bin", { revision = revision, optional = true })
    or assert(ty.hub.download(name, "model.safetensors", { revision = revision })) -- to say what is missing
  local stored, tensors = ty.load(path), {}
  check.that(type(stored) == "table", path .. ": the content", "weights by name", stored)
  for key, tensor in pairs(stored) do
    local own = not rename and key or rename and rename(tostring(key))
    if own then
      tensors[own] = tensor
    end
  end
  return { path = path, tensors = tensors }
end

---@param weights tycho.models.Weights
---@param reason string
function pretrained.refuse(weights, reason)
  check.fail("%s does not fit its config.json; take both from the same model: %s", weights.path, reason)
end

---Gives `model` the weights, and puts it in evaluation mode.
---@param model tycho.nn.Module
---@param weights tycho.models.Weights
---@return any model
function pretrained.load(model, weights)
  local ok, why = pcall(model.load_state_dict, model, weights.tensors)
  if not ok then
    pretrained.refuse(
      weights,
      (tostring(why):gsub("^.-nothing was loaded: ", ""):gsub("; { strict = .*", ""))
    )
  end
  return model:eval()
end

return pretrained
