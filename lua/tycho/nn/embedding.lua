local block_formats = require("tycho.native").block_formats
local check = require("tycho.check")
local deferred = require("tycho.nn.deferred")
local F = require("tycho.nn.functional")
local Module = require("tycho.nn.module")
local ty = require("tycho")

---Looks up a learned vector for each id, from 1 to `num_embeddings`.
---
---    local vectors = nn.Embedding(100, 16)(ty.tensor({ 3, 100 }):long())
---@class tycho.nn.Embedding: tycho.nn.Module
---@field weight tycho.Tensor Shape [num_embeddings, embedding_dim].
---@field num_embeddings integer
---@field embedding_dim integer
---@field max_norm? number
---@field norm_type? number
---@field padding_idx? integer An id whose vector starts at zero and gets no gradient.
local Embedding = Module:extend("Embedding")

local read = check.signature(
  "nn.Embedding",
  "num_embeddings embedding_dim padding_idx? max_norm? norm_type? scale_grad_by_freq? * device? dtype?",
  { norm_type = 2, scale_grad_by_freq = false }
)

---@param ... any num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq
function Embedding:init(...)
  local args = read(...)
  check.type("nn.Embedding: scale_grad_by_freq", args.scale_grad_by_freq, "boolean")
  self.scale_grad_by_freq = args.scale_grad_by_freq or nil
  Embedding._make_table(self, args)
  self._float_dtype = self.weight.dtype
end

-- A quantised weight no longer tells which dtype the next layers expect.
---@private
function Embedding:_after_move(dtype)
  self._float_dtype = dtype or self._float_dtype
end

-- What nn.EmbeddingBag shares.
function Embedding._make_table(layer, args)
  local count, padding, owner = args.num_embeddings, args.padding_idx, "nn." .. layer.class_name .. ": "
  check.positive_integer(owner .. "num_embeddings", count)
  check.positive_integer(owner .. "embedding_dim", args.embedding_dim)
  if args.max_norm ~= nil then
    check.range(owner .. "max_norm", args.max_norm, 0)
    layer.max_norm, layer.norm_type = args.max_norm, args.norm_type
  end
  if padding ~= nil then
    local fits = type(padding) == "number"
      and padding % 1 == 0
      and padding ~= 0
      and math.abs(padding) <= count
    check.that(fits, owner .. "padding_idx", ("an id from 1 to %d"):format(count), padding)
    layer.padding_idx = padding < 0 and count + padding + 1 or padding
  end
  layer.num_embeddings, layer.embedding_dim = count, args.embedding_dim
  layer.weight = deferred.parameter(
    { count, args.embedding_dim },
    { device = args.device, dtype = args.dtype }
  )
  layer:reset_parameters()
end

local read_pretrained =
  check.signature("from_pretrained", "embeddings freeze? padding_idx?", { freeze = true })

---An embedding with a copy of the given vectors, which it does not train unless `freeze` is false.
---
---    nn.Embedding.from_pretrained(ty.randn(100, 16))
---@param ... any embeddings, freeze, padding_idx
---@return tycho.nn.Embedding
function Embedding.from_pretrained(...)
  local args = read_pretrained(...)
  local vectors = args.embeddings
  check.that(
    check.is_tensor(vectors) and vectors:dim() == 2,
    "from_pretrained: embeddings",
    "a matrix",
    vectors
  )
  local layer = Embedding(#vectors, vectors:size(2), args.padding_idx)
  layer.weight = ty.parameter(vectors:detach():clone(), not args.freeze)
  return layer
end

function Embedding:reset_parameters()
  local weight = self.weight:detach():normal_()
  if self.padding_idx then
    weight:select(1, self.padding_idx):zero_()
  end
end

---@param ids tycho.Tensor Integers of any shape.
---@return tycho.Tensor vectors The same shape, and then `embedding_dim`.
function Embedding:forward(ids)
  local weight = self.weight
  local vectors =
    F.embedding(ids, weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)
  return block_formats[weight.dtype] and vectors:to(self._float_dtype or "float32") or vectors
end

---@return string
function Embedding:extra_repr()
  return ("%d x %d"):format(self.num_embeddings, self.embedding_dim)
end

return Embedding
