---Ways to make one vector of a text's. Each takes float32 [batch, length, width] and a bool mask [batch, length, 1],
---which is false at the padding, on the right.
local ty = require("tycho")

local function places(x)
  return ty.range(1, x:size(2), { device = x.device }):unsqueeze(2)
end

local function sum(x, mask)
  return ty.where(mask, x, 0):sum(2)
end

local function at(x, place)
  return x:take_along_dim(place:clamp(1, x:size(2)), 2):squeeze(2)
end

---@type table<string, fun(x: tycho.Tensor, mask: tycho.Tensor): tycho.Tensor>
return {
  cls = function(x, mask)
    return at(x, mask:long():argmax(2, true))
  end,
  max = function(x, mask)
    return ty.where(mask, x, -math.huge):amax(2)
  end,
  mean = function(x, mask)
    return sum(x, mask) / mask:sum(2):clamp(1)
  end,
  mean_sqrt_len_tokens = function(x, mask)
    return sum(x, mask) / mask:sum(2):clamp(1):sqrt()
  end,
  weightedmean = function(x, mask)
    return sum(x * places(x), mask) / sum(places(x), mask):clamp(1)
  end,
  lasttoken = function(x, mask)
    return at(x, (places(x) * mask):amax(2, true))
  end,
}
