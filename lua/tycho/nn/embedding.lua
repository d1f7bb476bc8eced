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
---@field padding_idx? integer An id whose vector starts at zero and gets no gradient.
local Embedding = Module:extend("Embedding")

local read = check.signature("nn.Embedding", "num_embeddings embedding_dim padding_idx? * device? dtype?")

---@param ... any num_embeddings, embedding_dim, padding_idx
function Embedding:init(...)
  local args = read(...)
  local count, padding = args.num_embeddings, args.padding_idx
  check.positive_integer("nn.Embedding: num_embeddings", count)
  check.positive_integer("nn.Embedding: embedding_dim", args.embedding_dim)
  if padding ~= nil then
    local fits = type(padding) == "number"
      and padding % 1 == 0
      and padding ~= 0
      and math.abs(padding) <= count
    check.that(fits, "nn.Embedding: padding_idx", ("an id from 1 to %d"):format(count), padding)
    self.padding_idx = padding < 0 and count + padding + 1 or padding
  end
  self.num_embeddings, self.embedding_dim = count, args.embedding_dim
  self.weight = deferred.parameter(
    { count, args.embedding_dim },
    { device = args.device, dtype = args.dtype }
  )
  self:reset_parameters()
end

local read_pretrained =
  check.signature("from_pretrained", "embeddings freeze? padding_idx?", { freeze = true })

---An embedding with a copy of the given vectors, which it does not train unless `freeze` is false.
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
  return F.embedding(ids, self.weight, self.padding_idx)
end

---@return string
function Embedding:extra_repr()
  return ("%d x %d"):format(self.num_embeddings, self.embedding_dim)
end

return Embedding
