local check = require("tycho.check")
local Context = require("tycho.models.decoders.context")
local Pretrained = require("tycho.models.pretrained")

---A decoder without its output layer. A family defines `run(context)`, which gives the last layer's vectors, and sets
---`cache_shape`.
---@class tycho.models.Body: tycho.models.Pretrained
---@field cache_shape { layers: integer, heads: integer, width: integer }
---@field max_positions? integer For a model that cannot go beyond some position.
---@field embedding string The field that holds the tokens' vectors.
---@field last_norm string
---@field run fun(self: any, context: tycho.models.Context): tycho.Tensor
local Body = Pretrained:extend("Body")

local read = check.signature("the model", "ids cache? positions? * attention_mask? position_ids?")

---@param ... any The arguments of a decoder, or the context that they make.
---@return tycho.Tensor
function Body:forward(...)
  local context = getmetatable((...)) == Context and (...) or Context.new(read(...))
  return context:restore_order(self:run(context))
end

---The dtype of the activations: the embedding's or, if that is quantised, the last norm's.
---@return string
---@nodoc
function Body:float_dtype()
  local embedding = self[self.embedding]
  local weight = (embedding.base_layer or embedding).weight
  return (weight:is_floating_point() and weight or self[self.last_norm].weight).dtype
end

Body.features = Body.forward

return Body
