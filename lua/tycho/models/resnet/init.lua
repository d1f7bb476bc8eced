---Residual networks of 18 to 152 layers (He et al., 2015), with the parameter names of timm and torchvision.
---
---    local model, about = ty.models.resnet.from_pretrained("timm/resnet18.a1_in1k")
---    local scores = model(about.preprocess(ty.image.load("cat.jpg", { channels = 3 })):unsqueeze(1))
---    print(about.classes[scores:argmax():item()])
local check = require("tycho.check")
local ResNet = require("tycho.models.resnet.model")

---@class tycho.models.resnet
local resnet = {}

---An untrained network: `resnet.new(50, { num_classes = 10, in_chans = 3 })`.
---
---    ty.models.resnet.new(18, { num_classes = 10 })
---@param ... any depth, { num_classes, in_chans, width_per_group }
---@return tycho.models.ResNet
function resnet.new(...)
  return ResNet(...)
end

local read_name = check.signature("resnet.from_pretrained", "name * revision?")

---Loads one of timm's models from the hub or from a folder, on the CPU, in float32 and in evaluation mode.
---
---    local model = ty.models.resnet.from_pretrained("timm/resnet18.a1_in1k")
---@param ... any name, { revision }
---@return tycho.models.ResNet
---@return tycho.models.AboutResNet
function resnet.from_pretrained(...)
  local args = read_name(...)
  local request = { source = args.name, revision = args.revision, dtype = "float32" }
  return require("tycho.models.pretrained.open").load(request, require("tycho.models.resnet.timm")[1])
end

return resnet
