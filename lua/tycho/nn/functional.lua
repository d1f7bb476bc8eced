---Layers as functions: the functional rows of the operator table.
local check = require("tycho.check")

---@class tycho.nn.functional
---@field [string] function
local functional = require("tycho.native").functional

local read_triplets = check.signature(
  "triplet_margin_with_distance_loss",
  "anchor positive negative * distance_function? margin? swap? reduction?",
  { margin = 1, swap = false, reduction = "mean" }
)

---`triplet_margin_loss` with any function of two tensors as the distance, by default `pairwise_distance`.
---
---    local a, p, n = ty.randn(4, 8), ty.randn(4, 8), ty.randn(4, 8)
---    F.triplet_margin_with_distance_loss(a, p, n, { distance_function = nn.PairwiseDistance(1) })
---@param ... any anchor, positive, negative, { distance_function, margin, swap, reduction }
---@return tycho.Tensor
function functional.triplet_margin_with_distance_loss(...)
  local args = read_triplets(...)
  local distance, owner =
    args.distance_function or functional.pairwise_distance, "triplet_margin_with_distance_loss: "
  check.callable(owner .. "distance_function", distance)
  check.range(owner .. "margin", args.margin, 0)
  check.type(owner .. "swap", args.swap, "boolean")
  check.one_of(owner .. "reduction", args.reduction, { "mean", "sum", "none" })
  local near, far = distance(args.anchor, args.positive), distance(args.anchor, args.negative)
  check.tensor(owner .. "a distance", near)
  far = args.swap and far:minimum(distance(args.positive, args.negative)) or far
  local losses = (near - far + args.margin):clamp_min(0)
  return args.reduction == "none" and losses or losses[args.reduction](losses)
end

return functional
