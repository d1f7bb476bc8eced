local check = require("tycho.check")

---@class tycho.models.Sampling
---@field temperature? number 1 if absent; 0 always takes the likeliest token.
---@field top_k? integer Draw only from this many of the likeliest tokens.
---@field top_p? number Draw only from the fewest likeliest tokens whose probabilities reach this sum.
---@field min_p? number Draw only from the tokens that are at least this share as likely as the likeliest.

local read =
  check.signature("sampler", "* temperature? top_k? top_p? min_p?", { temperature = 1, top_p = 1, min_p = 0 })

---Makes a function that draws ids [batch, 1] from logits [batch, vocabulary]. It is fit for `ty.compile`.
---
---    ty.models.sampler({ temperature = 0.8, top_k = 5 })(ty.randn(1, 20))
---@param options? tycho.models.Sampling
---@return fun(logits: tycho.Tensor): tycho.Tensor
local function sampler(options)
  local args = read(options)
  local temperature, top_k, top_p, min_p = args.temperature, args.top_k, args.top_p, args.min_p
  check.range("temperature", temperature, 0)
  check.positive_integer("top_k", top_k or 1)
  check.range("top_p", top_p, 0, 1)
  check.range("min_p", min_p, 0, 1)

  return function(logits)
    if temperature == 0 or top_p == 0 then
      return logits:argmax(2, true)
    end
    local scores, ids = logits:float(), nil
    if top_k or top_p < 1 then
      scores, ids = scores:topk(math.min(top_k or math.huge, logits:size(2)), 2)
    end
    local chances = ((scores - scores:amax(2, true)) / temperature):softmax(2) -- no temperature can overflow this
    if top_p < 1 then
      chances = chances:masked_fill((chances:cumsum(2) - chances):ge(top_p), 0)
    end
    if min_p > 0 then
      chances = chances:masked_fill(chances:lt(chances:amax(2, true) * min_p), 0)
    end
    return ids and ids:gather(2, chances:multinomial(1)) or chances:multinomial(1)
  end
end

return sampler
