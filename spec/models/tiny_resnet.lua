-- Writes a ResNet-18 for small images, with random weights, to a folder, as timm would.
local json = require("cjson")
local shell = require("spec.support.shell")
local ty = require("tycho")

local tiny = {}

-- Returns the model that it saved.
function tiny.write(folder)
  ty.manual_seed(5)
  local model = ty.models.resnet.new(18, { num_classes = 3 })
  local input = { input_size = { 3, 32, 32 }, mean = { 0.5, 0.5, 0.5 }, std = { 0.25, 0.25, 0.25 } }
  local config =
    { architecture = "resnet18", num_classes = 3, label_names = { "ant", "bee" }, pretrained_cfg = input }
  ty.save(folder .. "/model.safetensors", model:state_dict())
  shell.write(folder .. "/config.json", json.encode(config))
  return model
end

return tiny
