local check = require("tycho.check")
local Embedding = require("tycho.nn.embedding")
local F = require("tycho.nn.functional")
local Module = require("tycho.nn.module")
local ty = require("tycho")

---The mean, sum or maximum of the learned vectors of each bag of ids, as `F.embedding_bag` takes them.
---
---    nn.EmbeddingBag(100, 16)(ty.tensor({ 3, 100, 7 }):long(), ty.tensor({ 1, 3 }):long())
---@class tycho.nn.EmbeddingBag: tycho.nn.Module
---@field weight tycho.Tensor Shape [num_embeddings, embedding_dim].
---@field mode "mean"|"sum"|"max"
---@field num_embeddings integer
---@field embedding_dim integer
---@field max_norm? number
---@field norm_type? number
---@field padding_idx? integer An id that is left out of its bag.
local EmbeddingBag = Module:extend("EmbeddingBag")

local read = check.signature(
  "nn.EmbeddingBag",
  "num_embeddings embedding_dim max_norm? norm_type? * mode? include_last_offset? padding_idx? device? dtype?",
  { norm_type = 2, mode = "mean", include_last_offset = false }
)

---@param ... any num_embeddings, embedding_dim, max_norm, norm_type
function EmbeddingBag:init(...)
  local args = read(...)
  check.one_of("nn.EmbeddingBag: mode", args.mode, { "mean", "sum", "max" })
  check.type("nn.EmbeddingBag: include_last_offset", args.include_last_offset, "boolean")
  self.mode, self.include_last_offset = args.mode, args.include_last_offset
  Embedding._make_table(self, args)
end

local read_pretrained = check.signature(
  "from_pretrained",
  "embeddings freeze? * max_norm? norm_type? mode? include_last_offset? padding_idx?",
  { freeze = true }
)

---A layer with a copy of the given vectors, which it does not train unless `freeze` is false.
---
---    nn.EmbeddingBag.from_pretrained(ty.randn(100, 16), { mode = "sum" })
---@param ... any embeddings, freeze
---@return tycho.nn.EmbeddingBag
function EmbeddingBag.from_pretrained(...)
  local args = read_pretrained(...)
  local vectors, is_trained = args.embeddings, not args.freeze
  check.that(
    check.is_tensor(vectors) and vectors:dim() == 2,
    "from_pretrained: embeddings",
    "a matrix",
    vectors
  )
  args.embeddings, args.freeze = nil, nil
  local layer = EmbeddingBag(#vectors, vectors:size(2), args)
  layer.weight = ty.parameter(vectors:detach():clone(), is_trained)
  return layer
end

EmbeddingBag.reset_parameters = Embedding.reset_parameters

local read_call = check.signature("forward", "input offsets? per_sample_weights?")

---@param ... any input, offsets, per_sample_weights
---@return tycho.Tensor vectors Shape [bags, embedding_dim].
function EmbeddingBag:forward(...)
  local args = read_call(...)
  return F.embedding_bag(args.input, self.weight, args.offsets, self.max_norm, self.norm_type, {
    mode = self.mode,
    per_sample_weights = args.per_sample_weights,
    include_last_offset = self.include_last_offset,
    padding_idx = self.padding_idx,
  })
end

---@return string
function EmbeddingBag:extra_repr()
  return ("%d x %d, %s"):format(self.num_embeddings, self.embedding_dim, self.mode)
end

return EmbeddingBag
