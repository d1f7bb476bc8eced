---ResNet-50 with the stride on the 3x3 convolutions, as torchvision has it.
local nn = require("tycho").nn

local F = nn.functional

---@param inputs integer
---@param outputs integer
---@param size integer
---@param stride integer
---@return tycho.nn.Module
local function conv_norm(inputs, outputs, size, stride)
  local conv = nn.Conv2d(inputs, outputs, size, { stride = stride, padding = (size - 1) / 2, bias = false })
  nn.init.kaiming_normal_(conv.weight, { mode = "fan_out", nonlinearity = "relu" })
  return nn.Sequential(conv, nn.BatchNorm2d(outputs))
end

---@class tycho.bench.Bottleneck: tycho.nn.Module
local Bottleneck = nn.Module:extend("Bottleneck")

---@param inputs integer
---@param width integer
---@param outputs integer
---@param stride integer
function Bottleneck:init(inputs, width, outputs, stride)
  self.narrow = conv_norm(inputs, width, 1, 1)
  self.mix = conv_norm(width, width, 3, stride)
  self.widen = conv_norm(width, outputs, 1, 1)
  self.shortcut = inputs ~= outputs and conv_norm(inputs, outputs, 1, stride) or nn.Identity()
end

---@param x tycho.Tensor
---@return tycho.Tensor
function Bottleneck:forward(x)
  local y = self.widen(F.relu(self.mix(F.relu(self.narrow(x)))))
  return F.relu(y + self.shortcut(x))
end

---@param width integer Channels inside the first stage's blocks; 64 in the usual network.
---@return tycho.nn.Module
return function(width)
  local blocks, channels = {}, 64
  for stage, depth in ipairs({ 3, 4, 6, 3 }) do
    local growth = 2 ^ (stage - 1)
    for i = 1, depth do
      blocks[#blocks + 1] =
        Bottleneck(channels, width * growth, 256 * growth, stage > 1 and i == 1 and 2 or 1)
      channels = 256 * growth
    end
  end
  return nn.Sequential(
    conv_norm(3, 64, 7, 2),
    nn.ReLU(),
    nn.MaxPool2d(3, 2, 1),
    nn.Sequential(unpack(blocks)),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(channels, 1000)
  )
end
