local nn = require("tycho").nn

local F = nn.functional

---@class tycho.bench.Block: tycho.nn.Module
local Block = nn.Module:extend("Block")

---@param width integer
---@param heads integer
function Block:init(width, heads)
  self.heads = heads
  self.norm1 = nn.LayerNorm(width)
  self.norm2 = nn.LayerNorm(width)
  self.qkv = nn.Linear(width, 3 * width)
  self.out = nn.Linear(width, width)
  self.up = nn.Linear(width, 4 * width)
  self.down = nn.Linear(4 * width, width)
end

---With a cache, writes this token's keys and values at `position` and attends to the slots in `mask`.
---@param x tycho.Tensor Shape [batch, length, width].
---@param cache? { keys: tycho.Tensor, values: tycho.Tensor }
---@param position? tycho.Tensor
---@param mask? tycho.Tensor
---@return tycho.Tensor
function Block:forward(x, cache, position, mask)
  local batch, length, width = unpack(x.shape)
  local packed = self.qkv(self.norm1(x)):view(batch, length, 3, self.heads, -1)
  local q, k, v = unpack(packed:permute(3, 1, 4, 2, 5):unbind(1))
  local y
  if cache and position then
    cache.keys:index_copy_(3, position, k)
    cache.values:index_copy_(3, position, v)
    y = F.scaled_dot_product_attention(q, cache.keys, cache.values, { attn_mask = mask })
  else
    y = F.scaled_dot_product_attention(q, k, v, { is_causal = true })
  end
  x = x + self.out(y:transpose(2, 3):reshape(batch, length, width))
  return x + self.down(F.gelu(self.up(self.norm2(x)), { approximate = "tanh" }))
end

---@class tycho.bench.GPT: tycho.nn.Module
local GPT = nn.Module:extend("GPT")

---@param vocabulary integer
---@param context integer
---@param layers integer
---@param width integer
---@param heads integer
function GPT:init(vocabulary, context, layers, width, heads)
  self.tokens = nn.Embedding(vocabulary, width)
  self.positions = nn.Embedding(context, width)
  nn.init.normal_(self.tokens.weight, { std = 0.02 })
  nn.init.normal_(self.positions.weight, { std = 0.02 })
  self.blocks = {}
  for i = 1, layers do
    self.blocks[i] = Block(width, heads)
  end
  self.norm = nn.LayerNorm(width)
end

---@param ids tycho.Tensor Shape [batch, length].
---@return tycho.Tensor
function GPT:forward(ids)
  local x = self.tokens(ids) + self.positions.weight[{ { 1, ids:size(2) } }]
  for _, block in ipairs(self.blocks) do
    x = block(x)
  end
  return F.linear(self.norm(x), self.tokens.weight)
end

return GPT
