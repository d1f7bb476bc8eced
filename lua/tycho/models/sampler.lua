local check = require("tycho.check")

---@class tycho.models.Sampling
---@field temperature? number 1 if absent; 0 always takes the likeliest token.
---@field top_k? integer Draw only from this many of the likeliest tokens.
---@field top_p? number Draw only from the fewest likeliest tokens whose probabilities reach this sum.

local read = check.signature("sampler", "* temperature? top_k? top_p?", { temperature = 1, top_p = 1 })

---Makes a function that draws ids [batch, 1] from logits [batch, vocabulary]. It is fit for `ty.compile`.
---@param options? tycho.models.Sampling
---@return fun(logits: tycho.Tensor): tycho.Tensor
local function sampler(options)
  local args = read(options)
  local temperature, top_k, top_p = args.temperature, args.top_k, args.top_p
  check.range("temperature", temperature, 0)
  check.positive_integer("top_k", top_k or 1)
  check.range("top_p", top_p, 0, 1)

  return function(logits)
    if temperature == 0 or top_p == 0 then
      return logits:argmax(2, true)
    end
    logits = logits:to("float32") / temperature
    if not top_k and top_p == 1 then
      return logits:softmax(2):multinomial(1)
    end
    local best, ids = logits:topk(math.min(top_k or math.huge, logits:size(2)), 2)
    local chances = best:softmax(2)
    if top_p < 1 then
      chances = chances:masked_fill((chances:cumsum(2) - chances):ge(top_p), 0)
    end
    return ids:gather(2, chances:multinomial(1))
  end
end

return sampler
