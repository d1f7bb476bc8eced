---Operators that change a shape, or cut and join tensors.
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local host = require("tycho.onnx.host")
local slice = require("tycho.native").operators.slice
local ty = require("tycho")

local function clamp(value, low, high)
  return math.min(math.max(value, low), high)
end

local function known_integers(value)
  return host.mark(ty.tensor(value, { dtype = "int64" }))
end

-- The same numbers give the very same tensor, by which later nodes know that their results still hold.
local function remembered(node, key, value)
  if node.last_key ~= key then
    node.last, node.last_key = host.compute(known_integers, value), key
  end
  return node.last
end

define("Shape", "*data", "start:int=0 end:int", function(node, x)
  check.tensor("data", x)
  local shape = x.shape
  local function bound(axis)
    return clamp(axis < 0 and axis + #shape or axis, 0, #shape)
  end
  local sizes = { unpack(shape, bound(node.start) + 1, bound(node["end"] or #shape)) }
  return remembered(node, table.concat(sizes, ","), sizes)
end).impure =
  true

define("Size", "*data", "", function(node, x)
  check.tensor("data", x)
  return remembered(node, x:numel(), x:numel())
end).impure =
  true

define("Reshape", "data #shape", "allowzero:flag", function(node, x, shape)
  local sizes = {}
  for d, size in ipairs(shape) do
    sizes[d] = size == 0 and not node.allowzero and x:size(d) or size
  end
  return x:reshape(sizes)
end)

define("Flatten", "input", "axis:int=1", function(node, x)
  local shape = x.shape
  local dim = node.axis == #shape and #shape + 1 or define.dim(node.axis, #shape)
  return x:reshape(define.product(shape, 1, dim - 1), define.product(shape, dim))
end)

define("Squeeze", "data #axes?", "axes:ints", function(node, x, axes)
  axes = axes or node.axes
  if not axes or #axes == 0 then
    return x:squeeze()
  end
  local dims = define.dims(axes, x:dim())
  for i, dim in ipairs(dims) do
    check.that(x:size(dim) == 1, "the size of axis " .. axes[i], "1", x:size(dim))
  end
  return x:squeeze(dims)
end)

define("Unsqueeze", "data #axes?", "axes:ints", function(node, x, axes)
  axes = axes or node.axes or check.fail("axes is missing")
  local dims = define.dims(axes, x:dim() + #axes)
  table.sort(dims)
  for _, dim in ipairs(dims) do
    x = x:unsqueeze(dim)
  end
  return x
end)

define("Transpose", "data", "perm:ints", function(node, x)
  local dims = node.perm and define.dims(node.perm, x:dim()) or {}
  for d = 1, node.perm and 0 or x:dim() do
    dims[d] = x:dim() + 1 - d
  end
  return x:permute(dims)
end)

define("Expand", "input #shape", "", function(_, x, shape)
  local own, sizes = x.shape, {}
  local rank = math.max(#own, #shape)
  for d = 1, rank do
    local wanted = shape[d - rank + #shape] or 1
    check.that(wanted >= 0, "a size", "0 or more", wanted)
    sizes[d] = wanted == 1 and own[d - rank + #own] or wanted
  end
  return x:expand(sizes)
end)

define("Tile", "input #repeats", "", function(_, x, repeats)
  return x:tile(define.counted("repeats", repeats, x:dim()))
end)

define("Concat", "inputs...", "axis:int!", function(node, ...)
  return ty.cat({ ... }, define.dim(node.axis, (...):dim()))
end)

define("Split", "input #split?", "axis:int=0 split:ints num_outputs:int", function(node, x, sizes)
  local dim = define.dim(node.axis, x:dim())
  sizes = sizes or node.split
  if not sizes or #sizes == 0 then
    local length = x:size(dim)
    local each = math.ceil(length / node.output_count)
    sizes = {}
    for i = 1, node.output_count do
      sizes[i] = clamp(length - (i - 1) * each, 0, each)
    end
  end
  return unpack(x:split(define.counted("split", sizes, node.output_count), dim))
end)

local function slice_along(x, dim, start, stop, step)
  local size = x:size(dim)
  check.that(step ~= 0, "a step", "other than 0", step)
  step = clamp(step, -size - 1, size + 1)
  start, stop = start < 0 and start + size or start, stop < 0 and stop + size or stop
  if step > 0 then
    return slice(x, dim, clamp(start, 0, size), clamp(stop, 0, size), step)
  end
  x = slice(x, dim, clamp(stop, -1, size - 1) + 1, clamp(start, 0, size - 1) + 1):flip(dim)
  return slice(x, dim, 0, size, -step)
end

define(
  "Slice",
  "data #starts? #ends? #axes? #steps?",
  "starts:ints ends:ints axes:ints",
  function(node, x, starts, ends, axes, steps)
    starts, axes = starts or node.starts or check.fail("starts is missing"), axes or node.axes
    ends = define.counted("ends", ends or node.ends, #starts)
    for i, start in ipairs(starts) do
      local axis = axes and define.counted("axes", axes, #starts)[i] or i - 1
      local step = steps and define.counted("steps", steps, #starts)[i] or 1
      x = slice_along(x, define.dim(axis, x:dim()), start, ends[i], step)
    end
    return x
  end
)

-- Any amount of padding from x's own elements, along one dimension.
local function pad_by_positions(x, dim, before, after, mode)
  x = slice(x, dim, math.max(0 - before, 0), x:size(dim) + math.min(after, 0))
  before, after = math.max(before, 0), math.max(after, 0)
  local size = x:size(dim)
  local at = ty.arange(-before, size + after, { dtype = "int64", device = x.device })
  if mode == "edge" or size == 1 then
    at = at:clamp(0, size - 1)
  elseif mode == "wrap" then
    at = at % size
  else
    at = size - 1 - (at % (2 * size - 2) - (size - 1)):abs()
  end
  return x:index_select(dim, at + 1)
end

---Pads, or with negative amounts crops, with a number or a tensor of one element.
local function pad_constant(x, before, after, value)
  local added, cut, crops = {}, {}, false
  for d = x:dim(), 1, -1 do
    for _, amount in ipairs({ before[d] or 0, after[d] or 0 }) do
      added[#added + 1], cut[#cut + 1], crops = math.max(amount, 0), math.min(amount, 0), crops or amount < 0
    end
  end
  local y = not ty.is_tensor(value) and x:pad(added, "constant", value)
    or ty.where(ty.ones_like(x, { dtype = "bool" }):pad(added), x:pad(added), value)
  return crops and y:pad(cut) or y -- last, since a cut may reach into the padding at the other end
end

define(
  "Pad",
  "data #pads? constant_value? #axes?",
  "mode:constant|reflect|edge|wrap=constant pads:ints value:float=0",
  function(node, x, pads, value, axes)
    local dims, count = axes and define.dims(axes, x:dim()), axes and #axes or x:dim()
    pads = define.counted("pads", pads or node.pads, 2 * count)
    local before, after = {}, {}
    for i = 1, count do
      local dim = dims and dims[i] or i
      before[dim], after[dim] = pads[i], pads[count + i]
      if node.mode ~= "constant" and (pads[i] ~= 0 or pads[count + i] ~= 0) then
        x = pad_by_positions(x, dim, pads[i], pads[count + i], node.mode)
      end
    end
    if node.mode ~= "constant" then
      return x
    end
    value = value and value:numel() > 0 and value or nil
    return pad_constant(x, before, after, value and host.operand(value) or node.value)
  end
)

define("CenterCropPad", "input_data #shape", "axes:ints", function(node, x, shape)
  local before, after = {}, {}
  for i, size in ipairs(define.counted("shape", shape, node.axes and #node.axes or x:dim())) do
    local dim = node.axes and define.dim(node.axes[i], x:dim()) or i
    local growth = size - x:size(dim)
    before[dim] = math.modf(growth / 2) + 0 -- with no negative zero
    after[dim] = growth - before[dim]
  end
  return pad_constant(x, before, after, 0)
end)

define("DepthToSpace", "input", "blocksize:int! mode:DCR|CRD=DCR", function(node, x)
  local n, c, h, w = unpack(define.counted("the input's shape", x.shape, 4))
  local block = node.blocksize
  c = c / block ^ 2
  x = node.mode == "DCR" and x:reshape(n, block, block, c, h, w):permute(1, 4, 5, 2, 6, 3)
    or x:reshape(n, c, block, block, h, w):permute(1, 2, 5, 3, 6, 4)
  return x:reshape(n, c, h * block, w * block)
end)

define("SpaceToDepth", "input", "blocksize:int! mode:DCR|CRD=DCR", function(node, x)
  local n, c, h, w = unpack(define.counted("the input's shape", x.shape, 4))
  local block = node.blocksize
  h, w = h / block, w / block
  local order = node.mode == "DCR" and { 1, 4, 6, 2, 3, 5 } or { 1, 2, 4, 6, 3, 5 }
  return x:reshape(n, c, h, block, w, block):permute(order):reshape(n, c * block ^ 2, h, w)
end)

define("Trilu", "input $k?", "upper:flag=1", function(node, x, k)
  return node.upper and x:triu(k or 0) or x:tril(k or 0)
end)
