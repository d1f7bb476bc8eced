---The loss of a layer that scores a vocabulary.
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local head = {}

---The layer's weight and bias, if calling it does no more than F.linear with them.
---@param layer tycho.nn.Module
---@return { weight: tycho.Tensor, bias: tycho.Tensor? }?
function head.if_linear(layer)
  return layer.forward == nn.Linear.forward and not rawget(layer, "_hooks") and layer or nil
end

---The mean cross-entropy, in float32 or wider. With `linear`, large logits never exist whole.
---@param features tycho.Tensor Shape [batch, length, width].
---@param labels tycho.Tensor Shape [batch, length].
---@param linear? { weight: tycho.Tensor, bias: tycho.Tensor? }
---@param logits_of fun(features: tycho.Tensor): tycho.Tensor Used without `linear`.
---@return tycho.Tensor
function head.loss(features, labels, linear, logits_of)
  local dtype = features.dtype == "float64" and "float64" or "float32"
  if linear then
    return F.linear_cross_entropy(
      features,
      linear.weight,
      labels,
      { linear_bias = linear.bias, dtype = dtype }
    )
  end
  return F.cross_entropy(logits_of(features):flatten(1, 2):to(dtype), labels:flatten())
end

return head
