---Operators that pick or replace elements by their indices.
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local host = require("tycho.onnx.host")
local operators = require("tycho.native").operators
local ty = require("tycho")

define("Gather", "data indices", "axis:int=0", function(node, x, indices)
  local dim, index = define.dim(node.axis, x:dim()), host.operand(indices)
  if type(index) == "number" then
    return x:select(dim, index < 0 and index or index + 1)
  elseif dim == 1 and x:dim() == 2 and x.requires_grad then -- whose gradient has a kernel of its own
    return operators.embedding(ty.where(indices:lt(0), indices + x:size(1), indices) + 1, x)
  end
  local shape, sizes = x.shape, indices.shape
  table.remove(shape, dim)
  for i, size in ipairs(sizes) do
    table.insert(shape, dim + i - 1, size)
  end
  return x:index_select(dim, define.positions(indices):reshape(indices:numel())):reshape(shape)
end)

define("GatherElements", "data indices", "axis:int=0", function(node, x, indices)
  return x:gather(define.dim(node.axis, x:dim()), define.positions(indices))
end)

-- One tensor of positions for each dimension that `indices` addresses, after those of the batch.
local function coordinates(indices, batch_dims)
  local list = define.positions(indices):unbind(-1)
  for d = batch_dims, 1, -1 do
    local each = ty.range(1, indices:size(d), { device = indices.device })
    table.insert(list, 1, define.along(each, d, indices:dim() - 1))
  end
  return list
end

define("GatherND", "data indices", "batch_dims:int=0", function(node, x, indices)
  check.range("batch_dims", node.batch_dims, 0, indices:dim() - 1)
  return x[coordinates(indices, node.batch_dims)]
end)

local function unsupported_reduction(node)
  local known = node.reduction == "none" or node.reduction == "add"
  return not known and ('with reduction "%s"'):format(node.reduction) or nil
end

local reduction = " reduction:none|add|mul|max|min=none"

for _, name in ipairs({ "Scatter", "ScatterElements" }) do
  define(name, "data indices updates", "axis:int=0" .. reduction, function(node, x, indices, updates)
    local scatter = node.reduction == "add" and x.scatter_add or x.scatter
    return scatter(x, define.dim(node.axis, x:dim()), define.positions(indices), updates)
  end).unsupported =
    unsupported_reduction
end

define("ScatterND", "data indices updates", reduction, function(node, x, indices, updates)
  return x:index_put(coordinates(indices, 0), updates, node.reduction == "add")
end).unsupported =
  unsupported_reduction

define("NonZero", "X", "", function(_, x)
  return (x:dim() == 0 and x:reshape(1) or x):nonzero():t() - 1
end)

define("Compress", "input condition", "axis:int", function(node, x, condition)
  local chosen = condition:nonzero():select(2, 1)
  if node.axis then
    return x:index_select(define.dim(node.axis, x:dim()), chosen)
  end
  return x:reshape(x:numel()):index_select(1, chosen)
end)

define("OneHot", "indices $depth values", "axis:int=-1", function(node, indices, depth, values)
  local rank = indices:dim() + 1
  local dim = define.dim(node.axis, rank)
  depth, indices = math.floor(depth), indices:long():unsqueeze(dim)
  local classes = define.along(ty.arange(0, depth, { device = node.device }), dim, rank)
  return ty.where(ty.where(indices:lt(0), indices + depth, indices):eq(classes), values[2], values[1])
end)

define(
  "ReverseSequence",
  "input sequence_lens",
  "batch_axis:int=1 time_axis:int=0",
  function(node, x, lengths)
    local rank = x:dim()
    local time = define.dim(node.time_axis, rank)
    local step = define.along(ty.range(1, x:size(time), { device = node.device }), time, rank)
    lengths = define.along(lengths, define.dim(node.batch_axis, rank), rank)
    return x:gather(time, ty.where(step:le(lengths), lengths + 1 - step, step):expand(x.shape))
  end
)

define("TopK", "X $K?", "axis:int=-1 k:int largest:flag=1 sorted:flag=1", function(node, x, k)
  local values, positions = x:topk(k or node.k, define.dim(node.axis, x:dim()), node.largest)
  return values, positions - 1
end)

local BOXES_AT_ONCE = 512

-- Whether box i of `a` overlaps box j of `b` by more than the threshold. Boxes are [count, 2 corners, 2].
local function overlaps(a, b, threshold)
  local low, high = unpack(a:unsqueeze(2):unbind(3))
  local other_low, other_high = unpack(b:unbind(2))
  local shared = (ty.minimum(high, other_high) - ty.maximum(low, other_low)):clamp_min(0):prod(3)
  return (shared / ((high - low):prod(3) + (other_high - other_low):prod(2) - shared)):gt(threshold)
end

-- Which of `boxes`, best first, no kept box overlaps. Each round settles at least the best box not yet settled,
-- and in practice nearly all.
local function survivors(boxes, earlier, threshold)
  local free = overlaps(earlier, boxes, threshold):any(1):logical_not()
  local beats, kept = overlaps(boxes, boxes, threshold):triu(1), free
  repeat
    local before = kept
    kept = beats:logical_and(kept:unsqueeze(2)):any(1):logical_not():logical_and(free)
  until kept:equal(before)
  return kept
end

-- The first `most` of the `ranked` boxes that stay. In parts, since all pairs of a detector's boxes take gigabytes.
local function suppress(boxes, ranked, threshold, most)
  local chosen = ranked:narrow(1, 1, 0)
  for first = 1, #ranked, BOXES_AT_ONCE do
    if #chosen < most then
      local part = ranked:narrow(1, first, math.min(BOXES_AT_ONCE, #ranked - first + 1))
      chosen = ty.cat({ chosen, part[survivors(boxes[part], boxes[chosen], threshold)] })
    end
  end
  return chosen:narrow(1, 1, math.max(math.min(most, #chosen), 0))
end

define(
  "NonMaxSuppression",
  "boxes scores $max_output_boxes_per_class? $iou_threshold? $score_threshold?",
  "center_point_box:flag",
  function(node, boxes, scores, most, iou, least)
    check.that(boxes:dim() == 3, "boxes", "of the shape [batch, boxes, 4]", boxes)
    check.that(scores:dim() == 3, "scores", "of the shape [batch, classes, boxes]", scores)
    local a, b = unpack(boxes:detach():split({ 2, 2 }, 3))
    local low = node.center_point_box and a - b / 2 or ty.minimum(a, b)
    local high = node.center_point_box and a + b / 2 or ty.maximum(a, b)
    local corners = ty.stack({ low, high }, 3)
    local sorted, order = scores:detach():sort(3, true)
    local counts = sorted:gt(least or -math.huge):sum(3):totable()
    local rows = { ty.zeros({ 0, 3 }, { dtype = "int64", device = node.device }) }
    for batch, classes in ipairs(counts) do
      for class, count in ipairs(classes) do
        if count > 0 then
          local ranked = suppress(corners[batch], order[{ batch, class, { 1, count } }], iou or 0, most or 0)
          rows[#rows + 1] = ty.stack({ ty.full_like(ranked, batch), ty.full_like(ranked, class), ranked }, 2)
            - 1
        end
      end
    end
    return ty.cat(rows)
  end
)
