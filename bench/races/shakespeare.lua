---Trains a GPT on the characters of the text file `arg[1]`, and prints its loss on the last tenth.
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional
local STEPS, BATCH, CONTEXT = 700, 64, 256
local LAYERS, WIDTH, HEAD_WIDTH, SYMBOLS, DROPOUT = 4, 256, 64, 128, 0.1
local device = ty.best_device()

local rates = 1000 ^ (ty.arange(0, HEAD_WIDTH, 2):float() / -HEAD_WIDTH)
local angles = ty.arange(0, CONTEXT):float():outer(rates)
local cos, sin = angles:cos():to("bfloat16"):to(device), angles:sin():to("bfloat16"):to(device)

---@return tycho.Tensor
local function norm(x)
  return F.rms_norm(x, { x:size(-1) })
end

---@return tycho.Tensor
local function rotate(x)
  local a, b = unpack(norm(x):to(x.dtype):chunk(2, -1))
  return ty.cat({ a * cos - b * sin, b * cos + a * sin }, -1)
end

---@return any
local function dense(inputs, outputs)
  return nn.Linear(inputs, outputs, { bias = false })
end

local Block = nn.Module:extend("Block")

function Block:init()
  self.qkv, self.out = dense(WIDTH, 3 * WIDTH), dense(WIDTH, WIDTH)
  self.up, self.down, self.drop = dense(WIDTH, 4 * WIDTH), dense(4 * WIDTH, WIDTH), nn.Dropout(DROPOUT)
  nn.init.zeros_(self.out.weight)
  nn.init.zeros_(self.down.weight)
end

---@param x tycho.Tensor Shape [batch, length, width].
---@return tycho.Tensor
function Block:forward(x)
  local qkv = self.qkv(norm(x)):unflatten(3, { 3, -1, HEAD_WIDTH }):permute(3, 1, 4, 2, 5)
  local options = { is_causal = true, dropout_p = self.training and DROPOUT or 0 }
  local y = F.scaled_dot_product_attention(rotate(qkv[1]), rotate(qkv[2]), qkv[3], options)
  x = x + self.drop(self.out(y:transpose(2, 3):flatten(3)))
  return x + self.drop(self.down(F.relu(self.up(norm(x))):square()))
end

ty.manual_seed(tonumber(arg[2]) or 1)
local tokens, blocks, head = nn.Embedding(SYMBOLS, WIDTH), nn.Sequential(), dense(WIDTH, SYMBOLS)
for _ = 1, LAYERS do
  blocks:append(Block())
end
local model = nn.Sequential(tokens, blocks, nn.RMSNorm(WIDTH, { elementwise_affine = false }), head)
  :to(device)
local muon = ty.optim.Muon(blocks:parameters(), { momentum = 0.9, weight_decay = 0.1 })
local adam = ty.optim.AdamW({ tokens.weight, head.weight }, { betas = { 0.9, 0.95 }, weight_decay = 0.1 })

---@param passages tycho.Tensor Shape [batch, context + 1].
---@return tycho.Tensor
local function loss_on(passages)
  local logits = ty.autocast("bfloat16", model, passages[{ {}, { 1, -2 } }]):float()
  return F.cross_entropy(logits:flatten(1, 2), passages[{ {}, { 2, -1 } }]:flatten())
end

local ids = select(2, ty.models.Characters.read(arg[1])):to(device)
local held = math.floor(#ids / 10)
local training = ids[{ { 1, -held - 1 } }]:unfold(1, CONTEXT + 1, 1)

local step = ty.compile(function()
  model:zero_grad()
  loss_on(training[ty.randint(1, #training, { BATCH }, { device = device })]):backward()
  muon:step()
  adam:step()
end)

for count = 0, STEPS - 1 do
  local rate = math.min((count + 1) / 20, 1, (1 - count / STEPS) / 0.5)
  muon.lr, adam.lr = 0.06 * rate, 0.01 * rate
  step()
end

model:eval()
print(ty.no_grad(ty.compile(loss_on), ids[{ { -held, -1 } }]:unfold(1, CONTEXT + 1, CONTEXT)):item())
io.stdout:flush()
