---Today's transformers, written by hand as a user would. Each matches its namesake in peer_transformers.py.
local ty = require("tycho")

local nn = ty.nn
local F = nn.functional

local transformers = {}

---@class tycho.bench.LlamaShape
---@field layers integer
---@field heads integer
---@field kv_heads integer
---@field head_width integer
---@field hidden integer
---@field vocab integer
---@field context integer
---@field rank? integer Of LoRA, on every linear layer of the blocks.
---@field device? string Where the large weights are made.
---@field dtype? string Theirs.

local function dense(inputs, outputs, shape)
  return nn.Linear(inputs, outputs, { bias = false, device = shape.device, dtype = shape.dtype })
end

local Lora = nn.Module:extend("Lora")

---@param inputs integer
---@param outputs integer
---@param shape tycho.bench.LlamaShape
function Lora:init(inputs, outputs, shape)
  self.base = dense(inputs, outputs, shape)
  self.down, self.up = dense(inputs, shape.rank, {}), dense(shape.rank, outputs, {})
  nn.init.zeros_(self.up.weight)
end

---@param x tycho.Tensor
---@return tycho.Tensor
function Lora:forward(x)
  return self.base(x) + self.up(self.down(x)) * 2
end

---@return tycho.Tensor
local function rotate(x, cos, sin)
  local halves = x:chunk(2, -1) ---@type any
  return x * cos + ty.cat({ halves[2]:neg(), halves[1] }, -1) * sin
end

local LlamaBlock = nn.Module:extend("LlamaBlock")

---@param shape tycho.bench.LlamaShape
function LlamaBlock:init(shape)
  local function linear(inputs, outputs)
    return (shape.rank and Lora or dense)(inputs, outputs, shape)
  end
  local width, kv_width = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
  self.head_width, self.norm1, self.norm2 = shape.head_width, nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
  self.q, self.k, self.v = linear(width, width), linear(width, kv_width), linear(width, kv_width)
  self.out, self.down = linear(width, width), linear(shape.hidden, width)
  self.gate, self.up = linear(width, shape.hidden), linear(width, shape.hidden)
end

---@param x tycho.Tensor Shape [batch, length, width].
---@param cos tycho.Tensor
---@param sin tycho.Tensor
---@param cache? table Its keys and values, and the position and mask of the one new token.
---@return tycho.Tensor
function LlamaBlock:forward(x, cos, sin, cache)
  local h = self.norm1(x)
  local function heads(layer)
    return layer(h):view(x:size(1), x:size(2), -1, self.head_width):transpose(2, 3)
  end
  local q, k, v = heads(self.q), heads(self.k), heads(self.v)
  cos, sin = cos:to(q.dtype), sin:to(q.dtype)
  q, k = rotate(q, cos, sin), rotate(k, cos, sin)
  if cache then
    k, v = cache.keys:index_copy_(3, cache.position, k), cache.values:index_copy_(3, cache.position, v)
  end
  local options = { attn_mask = cache and cache.mask, is_causal = not cache, enable_gqa = true }
  x = x + self.out(F.scaled_dot_product_attention(q, k, v, options):transpose(2, 3):flatten(3))
  return x + self:feed_forward(self.norm2(x))
end

---@param h tycho.Tensor
---@return tycho.Tensor
function LlamaBlock:feed_forward(h)
  return self.down(F.silu(self.gate(h)) * self.up(h))
end

local EXPERTS, CHOSEN = 16, 2

local MixtureBlock = LlamaBlock:extend("MixtureBlock")
transformers.MixtureBlock = MixtureBlock

---@param shape tycho.bench.LlamaShape
function MixtureBlock:init(shape)
  LlamaBlock.init(self, shape)
  local width, options = shape.heads * shape.head_width, { device = shape.device }
  self.gate, self.up, self.down = nil, nil, nil
  self.router = dense(width, EXPERTS, shape)
  self.gates_ups = ty.parameter(ty.randn({ EXPERTS, 2 * shape.hidden, width }, options) * 0.02)
  self.downs = ty.parameter(ty.randn({ EXPERTS, width, shape.hidden }, options) * 0.02)
end

---@param h tycho.Tensor
---@return tycho.Tensor
function MixtureBlock:feed_forward(h)
  local tokens, options = h:flatten(1, 2), { device = h.device }
  local shares, chosen = self.router(tokens):softmax(-1):topk(CHOSEN)
  local experts, order = chosen:flatten():sort()
  local ends = { offs = experts:le(ty.range(1, EXPERTS, options):unsqueeze(2)):sum(2) }
  local grouped = tokens:index_select(1, (order - 1):floor_divide(CHOSEN) + 1)
  local gate, up = unpack(F.grouped_mm(grouped, self.gates_ups:transpose(2, 3), ends):chunk(2, -1))
  local y = F.grouped_mm(F.silu(gate) * up, self.downs:transpose(2, 3), ends)
  local places = ty.zeros_like(order):scatter_(1, order, ty.range(1, #order, options))
  return (y:index_select(1, places):unflatten(1, chosen.shape) * shares:unsqueeze(3)):sum(2):view_as(h)
end

local Llama = nn.Module:extend("Llama")
transformers.Llama = Llama

---@param shape tycho.bench.LlamaShape
---@param block? fun(shape: tycho.bench.LlamaShape): tycho.nn.Module
function Llama:init(shape, block)
  local width = shape.heads * shape.head_width
  self.tokens = nn.Embedding(shape.vocab, width, { device = shape.device, dtype = shape.dtype })
  self.blocks = nn.ModuleList()
  for _ = 1, shape.layers do
    self.blocks:append((block or LlamaBlock)(shape))
  end
  self.norm, self.head = nn.RMSNorm(width, 1e-5), dense(width, shape.vocab, shape)
  local rates = 10000 ^ (ty.arange(0, shape.head_width, 2):float() / -shape.head_width)
  local angles = ty.arange(0, shape.context):float():outer(ty.cat({ rates, rates }))
  self.cos, self.sin = ty.buffer(angles:cos()), ty.buffer(angles:sin())
end

---@param ids tycho.Tensor Shape [batch, length].
---@param caches? table[] The keys and values of each block.
---@param position? tycho.Tensor That of the one new token.
---@return tycho.Tensor
function Llama:forward(ids, caches, position)
  local x, cos, sin, mask = self.tokens(ids), self.cos, self.sin, nil
  if position then
    cos, sin = cos:index_select(1, position), sin:index_select(1, position)
    mask = ty.range(1, #self.cos, { device = ids.device }):le(position):view(1, 1, 1, -1)
  end
  for i, block in ipairs(self.blocks) do
    local cache = caches and { keys = caches[i][1], values = caches[i][2], position = position, mask = mask }
    x = block(x, cos, sin, cache)
  end
  return self.head(self.norm(x))
end

local shapes = {
  llama = { layers = 12, heads = 16, kv_heads = 4, head_width = 64, hidden = 2816, vocab = 32000 },
  moe = { layers = 8, heads = 16, kv_heads = 4, head_width = 64, hidden = 1024, vocab = 32000 },
  ["llama-cpu"] = { layers = 4, heads = 4, kv_heads = 2, head_width = 64, hidden = 704, vocab = 4096 },
  ["lora-cpu"] = { layers = 4, heads = 8, kv_heads = 2, head_width = 64, hidden = 1408, vocab = 4096 },
  ["moe-cpu"] = { layers = 4, heads = 4, kv_heads = 2, head_width = 64, hidden = 256, vocab = 4096 },
  ["1b"] = { layers = 16, heads = 32, kv_heads = 8, head_width = 64, hidden = 8192, vocab = 128256 },
  ["8b"] = { layers = 32, heads = 32, kv_heads = 8, head_width = 128, hidden = 14336, vocab = 128256 },
}

---@param name string
---@param width tycho.bench.Scale
---@param more table The other fields.
---@return tycho.bench.LlamaShape
function transformers.shape(name, width, more)
  local full = shapes[name]
  more.kv_heads, more.hidden = width(full.kv_heads), 64 * width(full.hidden / 64)
  more.heads, more.vocab = more.kv_heads * full.heads / full.kv_heads, 64 * width(full.vocab / 64)
  return setmetatable(more, { __index = full })
end

local EncoderBlock = nn.Module:extend("EncoderBlock")

---@param heads integer
---@param head_width integer
---@param dropout number
function EncoderBlock:init(heads, head_width, dropout)
  local width = heads * head_width
  self.heads, self.dropout, self.norm1, self.norm2 =
    heads, nn.Dropout(dropout), nn.LayerNorm(width), nn.LayerNorm(width)
  self.q, self.k, self.v = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, width)
  self.out, self.up, self.down =
    nn.Linear(width, width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
end

---@param x tycho.Tensor
---@param mask? tycho.Tensor
---@return tycho.Tensor
function EncoderBlock:attend(x, mask)
  local function heads(layer)
    return layer(x):view(x:size(1), x:size(2), self.heads, -1):transpose(2, 3)
  end
  local y = F.scaled_dot_product_attention(heads(self.q), heads(self.k), heads(self.v), mask, self.dropout.p)
  return self.dropout(self.out(y:transpose(2, 3):flatten(3)))
end

---@param x tycho.Tensor
---@return tycho.Tensor
function EncoderBlock:feed_forward(x)
  return self.dropout(self.down(F.gelu(self.up(x))))
end

local function encoder_blocks(layers, ...)
  local blocks = nn.ModuleList()
  for _ = 1, layers do
    blocks:append(EncoderBlock(...))
  end
  return blocks
end

local Bert = nn.Module:extend("Bert")
transformers.Bert = Bert

---@param layers integer
---@param heads integer
---@param head_width integer
function Bert:init(layers, heads, head_width)
  local width = heads * head_width
  self.tokens, self.positions = nn.Embedding(30522, width), nn.Embedding(512, width)
  self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
  self.blocks, self.head = encoder_blocks(layers, heads, head_width, 0.1), nn.Linear(width, 2)
end

---@param ids tycho.Tensor Shape [batch, length]; the first id is padding.
---@return tycho.Tensor
function Bert:forward(ids)
  local mask = ids:ne(1):view(#ids, 1, 1, -1)
  local x = self.dropout(self.norm(self.tokens(ids) + self.positions.weight:narrow(1, 1, ids:size(2))))
  for _, block in ipairs(self.blocks) do
    x = block.norm1(x + block:attend(x, mask))
    x = block.norm2(x + block:feed_forward(x))
  end
  return self.head(x:select(2, 1))
end

---Random ids, in rows that are from half full to full, and a label for each.
---@param batch integer
---@param length integer
---@return tycho.Tensor
---@return tycho.Tensor
function transformers.padded_batch(batch, length)
  local is_padding = ty.range(1, length):gt(ty.randint(math.ceil(length / 2), length, { batch, 1 }))
  return ty.randint(2, 30522, { batch, length }):masked_fill(is_padding, 1), ty.randint(1, 2, { batch })
end

local ViT = nn.Module:extend("ViT")
transformers.ViT = ViT

---@param layers integer
---@param heads integer
---@param side integer Of an image.
---@param patch integer
function ViT:init(layers, heads, side, patch)
  local width, tokens = 64 * heads, (side / patch) ^ 2 + 1
  self.patches = nn.Conv2d(3, width, patch, { stride = patch })
  self.class_token, self.positions =
    ty.parameter(ty.zeros(1, 1, width)), ty.parameter(ty.randn(1, tokens, width) * 0.02)
  self.blocks, self.norm, self.head =
    encoder_blocks(layers, heads, 64, 0), nn.LayerNorm(width), nn.Linear(width, 1000)
end

---@param images tycho.Tensor
---@return tycho.Tensor
function ViT:forward(images)
  local x = self.patches(images):flatten(3):transpose(2, 3)
  x = ty.cat({ self.class_token:expand({ #x, -1, -1 }), x }, 2) + self.positions
  for _, block in ipairs(self.blocks) do
    x = x + block:attend(block.norm1(x))
    x = x + block:feed_forward(block.norm2(x))
  end
  return self.head(self.norm(x):select(2, 1))
end

return transformers
