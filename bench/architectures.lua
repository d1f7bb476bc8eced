---Models that are no transformers, written by hand. Each matches its namesake in peer_architectures.py.
local ty = require("tycho")

local nn = ty.nn
local F = nn.functional

local architectures = {}

local NextBlock = nn.Module:extend("NextBlock")

---@param width integer
function NextBlock:init(width)
  self.conv, self.norm = nn.Conv2d(width, width, 7, { padding = 3, groups = width }), nn.LayerNorm(width)
  self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
  self.scale = ty.parameter(ty.full({ width }, 1e-6))
end

---@param x tycho.Tensor
---@return tycho.Tensor
function NextBlock:forward(x)
  local h = self.norm(self.conv(x):permute(1, 3, 4, 2))
  return x + (self.down(F.gelu(self.up(h))) * self.scale):permute(1, 4, 2, 3)
end

local ChannelNorm = nn.LayerNorm:extend("ChannelNorm")

---@param x tycho.Tensor
---@return tycho.Tensor
function ChannelNorm:forward(x)
  return nn.LayerNorm.forward(self, x:permute(1, 3, 4, 2)):permute(1, 4, 2, 3)
end

---@param width integer Of the first stage.
---@return tycho.nn.Module
function architectures.convnext(width)
  local layers = { nn.Conv2d(3, width, 4, { stride = 4 }), ChannelNorm(width) }
  for stage, depth in ipairs({ 3, 3, 9, 3 }) do
    if stage > 1 then
      layers[#layers + 1] = nn.Sequential(ChannelNorm(width), nn.Conv2d(width, 2 * width, 2, { stride = 2 }))
      width = 2 * width
    end
    for _ = 1, depth do
      layers[#layers + 1] = NextBlock(width)
    end
  end
  layers[#layers + 1] =
    nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(width), nn.Linear(width, 1000))
  return nn.Sequential(unpack(layers))
end

local function normed_conv(inputs, outputs, size, stride, groups)
  local options = { stride = stride, padding = (size - 1) / 2, groups = groups, bias = false }
  return nn.Sequential(nn.Conv2d(inputs, outputs, size, options), nn.BatchNorm2d(outputs))
end

local InvertedResidual = nn.Module:extend("InvertedResidual")

---@param inputs integer
---@param outputs integer
---@param expansion integer
---@param stride integer
function InvertedResidual:init(inputs, outputs, expansion, stride)
  local hidden = inputs * expansion
  self.expand = expansion > 1 and normed_conv(inputs, hidden, 1) or nil
  self.filter, self.project = normed_conv(hidden, hidden, 3, stride, hidden), normed_conv(hidden, outputs, 1)
  self.is_residual = stride == 1 and inputs == outputs
end

---@param x tycho.Tensor
---@return tycho.Tensor
function InvertedResidual:forward(x)
  local y = self.project(F.relu6(self.filter(self.expand and F.relu6(self.expand(x)) or x)))
  return self.is_residual and x + y or y
end

-- Expansion, channels in eights, blocks, stride.
local MOBILE_STAGES = {
  { 1, 2, 1, 1 },
  { 6, 3, 2, 2 },
  { 6, 4, 3, 2 },
  { 6, 8, 4, 2 },
  { 6, 12, 3, 1 },
  { 6, 20, 3, 2 },
  { 6, 40, 1, 1 },
}

---@param width tycho.bench.Scale
---@return tycho.nn.Module
function architectures.mobilenet(width)
  local channels, last = 8 * width(4), 8 * width(160)
  local layers = { normed_conv(3, channels, 3, 2), nn.ReLU6() }
  for _, stage in ipairs(MOBILE_STAGES) do
    for i = 1, stage[3] do
      layers[#layers + 1] =
        InvertedResidual(channels, 8 * width(stage[2]), stage[1], i == 1 and stage[4] or 1)
      channels = 8 * width(stage[2])
    end
  end
  local head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(last, 1000))
  layers[#layers + 1] = nn.Sequential(normed_conv(channels, last, 1), nn.ReLU6(), head)
  return nn.Sequential(unpack(layers))
end

local UBlock = nn.Module:extend("UBlock")

---@param inputs integer
---@param outputs integer
function UBlock:init(inputs, outputs)
  self.norm1, self.conv1 = nn.GroupNorm(8, inputs), nn.Conv2d(inputs, outputs, 3, { padding = 1 })
  self.norm2, self.conv2 = nn.GroupNorm(8, outputs), nn.Conv2d(outputs, outputs, 3, { padding = 1 })
  self.condition = nn.Linear(64, outputs)
  self.skip = inputs == outputs and nn.Identity() or nn.Conv2d(inputs, outputs, 1)
end

---@param x tycho.Tensor
---@param condition tycho.Tensor
---@return tycho.Tensor
function UBlock:forward(x, condition)
  local h = self.conv1(F.silu(self.norm1(x))) + self.condition(condition):view(#x, -1, 1, 1)
  return self.skip(x) + self.conv2(F.silu(self.norm2(h)))
end

local UNet = nn.Module:extend("UNet")
architectures.UNet = UNet

---@param width integer Of the first level.
function UNet:init(width)
  self.stem, self.condition = nn.Conv2d(3, width, 3, { padding = 1 }), nn.Linear(3, 64)
  self.downs, self.ups, self.middle = nn.ModuleList(), nn.ModuleList(), UBlock(4 * width, 4 * width)
  for _, level in ipairs({ { 1, 1 }, { 1, 2 }, { 2, 4 } }) do
    self.downs:append(UBlock(level[1] * width, level[2] * width))
  end
  for _, level in ipairs({ { 8, 2 }, { 4, 1 }, { 2, 1 } }) do
    self.ups:append(UBlock(level[1] * width, level[2] * width))
  end
  self.norm, self.head = nn.GroupNorm(8, width), nn.Conv2d(width, 16, 3, { padding = 1 })
end

---@param images tycho.Tensor
---@return tycho.Tensor logits For each pixel.
function UNet:forward(images)
  local x, condition, skips = self.stem(images), F.silu(self.condition(images:mean({ 3, 4 }))), {}
  for i, block in ipairs(self.downs) do
    skips[i] = block(x, condition)
    x = F.avg_pool2d(skips[i], 2)
  end
  x = self.middle(x, condition)
  for _, block in ipairs(self.ups) do
    x = block(ty.cat({ F.interpolate(x, { scale_factor = 2 }), table.remove(skips) }, 2), condition)
  end
  return self.head(F.silu(self.norm(x))):permute(1, 3, 4, 2)
end

local Recommender = nn.Module:extend("Recommender")
architectures.Recommender = Recommender

---@param fields integer
---@param ids integer In each field.
function Recommender:init(fields, ids)
  self.tables = nn.ModuleList()
  for _ = 1, fields do
    self.tables:append(nn.Embedding(ids, 64))
  end
  self.top = nn.Sequential(
    nn.Linear(fields * (64 + fields), 512),
    nn.ReLU(),
    nn.Linear(512, 256),
    nn.ReLU(),
    nn.Linear(256, 2)
  )
end

---@param ids tycho.Tensor Shape [batch, fields].
---@return tycho.Tensor
function Recommender:forward(ids)
  local rows = {}
  for i, embedding in ipairs(self.tables) do
    rows[i] = embedding(ids:select(2, i))
  end
  local x = ty.stack(rows, 2)
  return self.top(ty.cat({ x:flatten(2), x:bmm(x:transpose(2, 3)):flatten(2) }, 2))
end

return architectures
