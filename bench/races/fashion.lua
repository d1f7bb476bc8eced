---Trains a convolutional network on Fashion-MNIST, from the folder `arg[1]`, and prints its test accuracy.
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional
local EPOCHS, BATCH, WIDTHS = 5, 500, { 32, 64, 128, 256 }
local device = ty.best_device()
local on_device = { device = device }

local Conv = nn.Module:extend("Conv")

---@param inputs integer
---@param outputs integer
function Conv:init(inputs, outputs)
  self.weight = ty.parameter(ty.randn({ outputs, 9 * inputs }) * (0.5 / math.sqrt(9 * inputs))) -- a matrix, for Muon
  self.norm, self.widens = nn.BatchNorm2d(outputs, { momentum = 0.4 }), outputs > inputs
end

---@param x tycho.Tensor
---@return tycho.Tensor
function Conv:forward(x)
  local y = F.conv2d(x, self.weight:view(#self.weight, 3, 3, -1):permute(1, 4, 2, 3), { padding = 1 })
  return self.widens and F.gelu(self.norm(F.max_pool2d(y, 2))) or x + F.gelu(self.norm(y))
end

ty.manual_seed(tonumber(arg[2]) or 1)
local model, matrices, others = nn.Sequential(nn.Conv2d(1, WIDTHS[1], 3, { padding = 1 }), nn.GELU()), {}, {}
for i = 2, #WIDTHS do
  model:append(Conv(WIDTHS[i - 1], WIDTHS[i])):append(Conv(WIDTHS[i], WIDTHS[i]))
end
model
  :append(nn.AdaptiveAvgPool2d(1))
  :append(nn.Flatten())
  :append(nn.Linear(WIDTHS[#WIDTHS], 10, { bias = false }))
for _, p in ipairs(model:to(device):parameters()) do
  table.insert(p:dim() == 2 and #p > 10 and matrices or others, p)
end
local muon = ty.optim.Muon(matrices, { momentum = 0.6, weight_decay = 0.05, ns_steps = 3 })
local adam = ty.optim.AdamW(others)

---@param images tycho.Tensor
---@return tycho.Tensor
local function logits_of(images)
  return ty.autocast("bfloat16", model, (images - 0.286) / 0.353):float()
end

local train, test = ty.data.fashion_mnist(arg[1])
local labels = train.tensors[2]:to(device)
local crops = F.pad(train.tensors[1]:to(device):squeeze(2), { 1, 1, 1, 1 }):unfold(2, 28, 1):unfold(3, 28, 1)

local step = ty.compile(function(rows)
  local shifts = ty.randint(1, 3, { 2, BATCH }, on_device)
  local x = crops[{ rows, shifts[1], shifts[2] }]:unsqueeze(2)
  x = ty.where(ty.rand({ BATCH, 1, 1, 1 }, on_device):lt(0.5), x:flip({ 4 }), x)
  model:zero_grad()
  F.cross_entropy(logits_of(x), labels[rows], { label_smoothing = 0.1 }):backward()
  muon:step()
  adam:step()
end)

local count, steps = 0, EPOCHS * #labels / BATCH
for _ = 1, EPOCHS do
  for _, rows in ipairs(ty.randperm(#labels):to(device):split(BATCH)) do
    local rate = math.min((count + 1) / steps / 0.05, (1 - count / steps) / 0.95)
    muon.lr, adam.lr, count = 0.03 * rate, 0.03 * rate, count + 1
    step(rows)
  end
end

local predict = ty.compile(function(x)
  return (logits_of(x) + logits_of(x:flip({ 4 }))):argmax(2)
end)
local guesses = {}
model:eval()
for i, x in ipairs(test.tensors[1]:to(device):split(BATCH)) do
  guesses[i] = ty.no_grad(predict, x):to("cpu")
end
print(ty.cat(guesses):eq(test.tensors[2]):float():mean():item())
io.stdout:flush()
