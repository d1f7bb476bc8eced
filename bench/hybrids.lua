---Models that move tokens about in their own ways, written by hand. Each matches its namesake in peer_hybrids.py.
local ty = require("tycho")

local nn = ty.nn
local F = nn.functional

local hybrids = {}

local function mlp(width, hidden)
  return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
end

local MixerBlock = nn.Module:extend("MixerBlock")

---@param width integer
function MixerBlock:init(width)
  self.norm1, self.tokens = nn.LayerNorm(width), mlp(196, width / 2)
  self.norm2, self.channels = nn.LayerNorm(width), mlp(width, 4 * width)
end

---@param x tycho.Tensor
---@return tycho.Tensor
function MixerBlock:forward(x)
  x = x + self.tokens(self.norm1(x):transpose(2, 3)):transpose(2, 3)
  return x + self.channels(self.norm2(x))
end

local Mixer = nn.Module:extend("Mixer")
hybrids.Mixer = Mixer

---@param width integer
function Mixer:init(width)
  self.patches = nn.Conv2d(3, width, 16, { stride = 16 })
  self.blocks = nn.Sequential(MixerBlock(width), MixerBlock(width), MixerBlock(width), nn.LayerNorm(width))
  self.head = nn.Linear(width, 1000)
end

---@param images tycho.Tensor
---@return tycho.Tensor
function Mixer:forward(images)
  return self.head(self.blocks(self.patches(images):flatten(3):transpose(2, 3)):mean(2))
end

---@param x tycho.Tensor Shape [batch, height, width, channels].
---@return tycho.Tensor windows Shape [windows, 49, channels].
local function to_windows(x)
  local across, channels = x:size(2) / 7, x:size(4)
  return x:view(-1, across, 7, across, 7, channels):transpose(3, 4):reshape(-1, 49, channels)
end

local function differences(x)
  return x:unsqueeze(-1) - x:unsqueeze(-2)
end

local SwinBlock = nn.Module:extend("SwinBlock")

---@param width integer
---@param side integer Of the image.
---@param shift integer
function SwinBlock:init(width, side, shift)
  self.heads, self.shift = width / 32, shift
  self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
  self.norm2, self.mlp = nn.LayerNorm(width), mlp(width, 4 * width)
  self.biases = ty.parameter(ty.randn(169, self.heads) * 0.02)
  local token, wrapped = ty.arange(0, 49):long(), ty.arange(0, side):ge(side - shift):float()
  self:register_buffer("offsets", differences(token:floor_divide(7) * 13 + token % 7):flatten() + 85)
  local region = to_windows((2 * wrapped:view(1, side, 1, 1) + wrapped:view(1, 1, side, 1))):squeeze(3)
  self:register_buffer("mask", differences(region):ne(0):float():unsqueeze(2) * -100)
end

---@param windows tycho.Tensor
---@return tycho.Tensor
function SwinBlock:attend(windows)
  local q, k, v = unpack(self.qkv(windows):view(-1, 49, 3, self.heads, 32):permute(3, 1, 4, 2, 5):unbind(1))
  local bias = self.biases:index_select(1, self.offsets):view(49, 49, -1):permute(3, 1, 2):contiguous()
  local scores = (q * 32 ^ -0.5):matmul(k:transpose(-2, -1)) + bias
  if self.shift > 0 then
    scores = (scores:view(-1, #self.mask, self.heads, 49, 49) + self.mask):flatten(1, 2)
  end
  return self.out(scores:softmax(-1):matmul(v):transpose(2, 3):flatten(3))
end

---@param x tycho.Tensor
---@return tycho.Tensor
function SwinBlock:forward(x)
  local h, across, shift = self.norm1(x), x:size(2) / 7, self.shift
  h = self:attend(to_windows(shift > 0 and h:roll({ -shift, -shift }, { 2, 3 }) or h))
  h = h:view(#x, across, across, 7, 7, -1):transpose(3, 4):reshape(x.shape)
  x = x + (shift > 0 and h:roll({ shift, shift }, { 2, 3 }) or h)
  return x + self.mlp(self.norm2(x))
end

local Merge = nn.Module:extend("Merge")

---@param width integer
function Merge:init(width)
  self.norm, self.reduce = nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, { bias = false })
end

---@param x tycho.Tensor
---@return tycho.Tensor
function Merge:forward(x)
  local cells, corners = x:view(#x, x:size(2) / 2, 2, x:size(3) / 2, 2, -1), {}
  for i = 0, 3 do
    corners[i + 1] = cells:select(5, 1 + math.floor(i / 2)):select(3, 1 + i % 2)
  end
  return self.reduce(self.norm(ty.cat(corners, -1)))
end

local Swin = nn.Module:extend("Swin")
hybrids.Swin = Swin

---@param width integer Of the first stage.
function Swin:init(width)
  self.patches, self.head = nn.Conv2d(3, width, 4, { stride = 4 }), nn.Linear(4 * width, 1000)
  self.stages = nn.Sequential(
    nn.LayerNorm(width),
    SwinBlock(width, 56, 3),
    Merge(width),
    SwinBlock(2 * width, 28, 0),
    Merge(2 * width),
    SwinBlock(4 * width, 14, 3),
    nn.LayerNorm(4 * width)
  )
end

---@param images tycho.Tensor
---@return tycho.Tensor
function Swin:forward(images)
  return self.head(self.stages(self.patches(images):permute(1, 3, 4, 2)):mean({ 2, 3 }))
end

local Norm = nn.Module:extend("Norm")

---@param width integer
function Norm:init(width)
  self.gain, self.shift = ty.parameter(ty.ones(width)), ty.parameter(ty.zeros(width))
end

---@param x tycho.Tensor
---@return tycho.Tensor
function Norm:forward(x)
  local centered = x - x:mean(-1, true)
  return self.gain * centered / (centered:pow(2):mean(-1, true) + 1e-5):sqrt() + self.shift
end

local Attention = nn.Module:extend("Attention")

---@param width integer
function Attention:init(width)
  self.norm, self.q, self.k = Norm(width), nn.Linear(width, width), nn.Linear(width, width)
  self.v, self.out = nn.Linear(width, width), nn.Linear(width, width)
end

---@param x tycho.Tensor
---@param memory? tycho.Tensor
---@param hidden? tycho.Tensor
---@return tycho.Tensor
function Attention:forward(x, memory, hidden)
  local function heads(y)
    return y:view(#y, y:size(2), -1, 64):transpose(2, 3)
  end
  local h = self.norm(x)
  local scores = heads(self.q(h)):matmul(heads(self.k(memory or h)):transpose(-2, -1)) / 8
  local weights = (hidden and scores:masked_fill(hidden, -math.huge) or scores):softmax(-1)
  return x + self.out(weights:matmul(heads(self.v(memory or h))):transpose(2, 3):flatten(3))
end

local Whisper = nn.Module:extend("Whisper")
hybrids.Whisper = Whisper

---@param width integer
---@param ids tycho.Tensor What the decoder reads, of shape [batch, 100].
function Whisper:init(width, ids)
  self.conv1 = nn.Conv1d(80, width, 3, { padding = 1 })
  self.conv2 = nn.Conv1d(width, width, 3, { padding = 1, stride = 2 })
  self.positions, self.tokens = ty.parameter(ty.randn(750, width) * 0.02), nn.Embedding(5001, width)
  self.listen, self.recall, self.consult = Attention(width), Attention(width), Attention(width)
  self.encode = nn.Sequential(Norm(width), mlp(width, 4 * width))
  self.decode = nn.Sequential(Norm(width), mlp(width, 4 * width))
  self.norm, self.head = Norm(width), nn.Sequential(Norm(width), nn.Linear(width, 5001))
  self:register_buffer("ids", ids)
  self:register_buffer("future", ty.ones(100, 100):triu(1):bool())
end

---@param spectrogram tycho.Tensor Shape [batch, 80, 1500].
---@return tycho.Tensor
function Whisper:forward(spectrogram)
  local sound = F.gelu(self.conv2(F.gelu(self.conv1(spectrogram)))):transpose(2, 3)
  sound = self.listen(sound + self.positions)
  local x = self.recall(self.tokens(self.ids), nil, self.future)
  x = self.consult(x, self.norm(sound + self.encode(sound)))
  return self.head(x + self.decode(x))
end

return hybrids
