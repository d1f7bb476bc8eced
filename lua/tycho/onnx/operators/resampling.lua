---Resize, Upsample and sampling by a grid.
local F = require("tycho.nn.functional")
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local ty = require("tycho")

---Where in the input each output lies. `length` is size * scale, before it is rounded to the count of outputs.
local transforms = {}

function transforms.half_pixel(at, axis)
  return (at + 0.5) / axis.scale - 0.5
end

function transforms.half_pixel_symmetric(at, axis)
  return transforms.half_pixel(at, axis) + axis.size / 2 * (1 - axis.count / axis.length)
end

function transforms.pytorch_half_pixel(at, axis)
  return axis.count > 1 and transforms.half_pixel(at, axis) or at * 0
end

function transforms.align_corners(at, axis)
  if math.abs(axis.length - axis.count) > 1e-4 then
    check.fail(
      "Tycho cannot run align_corners with a scale that gives %g elements, on which releases of ONNX disagree; "
        .. "give the node sizes instead",
      axis.length
    )
  end
  return axis.count > 1 and at * (axis.size - 1) / (axis.count - 1) or at * 0
end

function transforms.asymmetric(at, axis)
  return at / axis.scale
end

function transforms.tf_half_pixel_for_nn(at, axis)
  return (at + 0.5) / axis.scale
end

function transforms.tf_crop_and_resize(at, axis)
  local along = axis.length > 1 and at / (axis.length - 1) or at * 0 + 0.5
  return (along * (axis.last - axis.first) + axis.first) * (axis.size - 1)
end

local roundings = {
  floor = ty.floor,
  ceil = ty.ceil,
  round_prefer_floor = function(at)
    return (at - 0.5):ceil()
  end,
  round_prefer_ceil = function(at)
    return (at + 0.5):floor()
  end,
}

-- Before opset 11, shrinking rounded up.
local function rounded(at, axis, node)
  return roundings[node.opset < 11 and axis.scale < 1 and "ceil" or node.nearest_mode](at)
end

local function cubic_weight(distance, a)
  local near = ((a + 2) * distance - (a + 3)) * distance ^ 2 + 1
  local far = a * (((distance - 5) * distance + 8) * distance - 4)
  return ty.where(distance:le(1), near, far * distance:lt(2))
end

local function blend(x, dim, at, axis, node)
  local squeeze = node.antialias and math.min(axis.scale, 1) or 1
  local reach = math.ceil((node.mode == "cubic" and 2 or 1) / squeeze)
  local taps = at:floor():unsqueeze(2) + ty.range(1 - reach, reach, { device = x.device })
  local distance = (taps - at:unsqueeze(2)):abs() * squeeze
  local weights = node.mode == "cubic" and cubic_weight(distance, node.cubic_coeff_a)
    or (1 - distance):clamp_min(0)
  local inside = taps:clamp(0, axis.size - 1)
  weights = node.exclude_outside and weights * inside:eq(taps) or weights
  weights = (weights / weights:sum(2, true)):type_as(x)
  local picked = x:index_select(dim, inside:long():flatten() + 1) * define.along(weights, dim, x:dim())
  return picked:unflatten(dim, weights.shape):sum(dim + 1)
end

local function resize_along(x, dim, axis, node)
  local transform = node.coordinate_transformation_mode
  local at = transforms[transform](ty.arange(0, axis.count, { dtype = "float64", device = x.device }), axis)
  local y = node.mode ~= "nearest" and blend(x, dim, at, axis, node)
    or x:index_select(dim, rounded(at, axis, node):clamp(0, axis.size - 1):long() + 1)
  if transform == "tf_crop_and_resize" then
    return y, define.along(at:lt(0):logical_or(at:gt(axis.size - 1)), dim, x:dim())
  end
  return y
end

local function read_axes(node, x, roi, scales, sizes)
  local count, axes, common = node.axes and #node.axes or x:dim(), {}, nil
  sizes = sizes and #sizes > 0 and define.counted("sizes", sizes, count) or nil
  local policy = sizes and ({ not_larger = math.min, not_smaller = math.max })[node.keep_aspect_ratio_policy]
  for i = 1, count do
    local dim = node.axes and define.dim(node.axes[i], x:dim()) or i
    local size = x:size(dim)
    local scale = sizes and sizes[i] / size or define.counted("scales", scales, count)[i]
    check.that(scale > 0 or size == 0, "a scale", "above 0", scale)
    local length = sizes and sizes[i] or size * scale
    -- The product is a float32's, so that 10 * 0.7 is 7.
    local whole = sizes and length or math.floor(tonumber(require("ffi").new("float", length)))
    axes[i] = { dim = dim, size = size, scale = scale, length = length, count = whole }
    axes[i].first, axes[i].last = roi and roi[i] or 0, roi and roi[count + i] or 1
    common = policy and policy(common or scale, scale)
  end
  for _, axis in ipairs(common and axes or {}) do
    axis.scale, axis.length = common, axis.size * common
    axis.count = math.floor(axis.length + 0.5)
  end
  return axes
end

-- The common cases, which F.interpolate does in kernels of its own.
local function interpolated(x, axes, node)
  local transform, size = node.coordinate_transformation_mode, { unpack(x.shape, 3) }
  local nearest = node.mode == "nearest" and transform == "asymmetric" and node.nearest_mode == "floor"
  local linear = node.mode == "linear" and (transform:find("half_pixel$") or transform == "align_corners")
  local fits = x:dim() == 4 and x:is_floating_point() and not node.antialias and (nearest or linear)
  for _, axis in ipairs(axes) do
    fits = fits and axis.scale % 1 == 0 and (axis.dim > 2 or axis.scale == 1)
    size[axis.dim - 2] = axis.dim > 2 and axis.count or nil
  end
  local options = { size = size, mode = nearest and "nearest" or "bilinear" }
  options.align_corners = transform == "align_corners" or nil
  return fits and F.interpolate(x, options)
end

local function resize(node, x, roi, scales, sizes)
  local axes = read_axes(node, x, roi, scales, sizes)
  local y = interpolated(x, axes, node)
  if y then
    return y
  end
  local outside
  y = (node.mode == "nearest" or x:is_floating_point()) and x or x:float()
  for _, axis in ipairs(axes) do
    local transform = node.coordinate_transformation_mode
    if axis.size > 0 and (axis.scale ~= 1 or transform == "tf_crop_and_resize") then
      local beyond
      y, beyond = resize_along(y, axis.dim, axis, node)
      outside = outside and outside:logical_or(beyond) or beyond
    end
  end
  y = outside and y:masked_fill(outside, node.extrapolation_value) or y
  if y.dtype == x.dtype then
    return y
  end
  local bounds = define.integer_bounds[x.dtype] -- which a cubic overshoots
  return y:round():clamp(bounds[1], tonumber(bounds[2])):type_as(x)
end

local function upsample(node, x, scales)
  local settings = { mode = node.mode, coordinate_transformation_mode = "asymmetric", nearest_mode = "floor" }
  settings.opset = node.opset
  return resize(settings, x, nil, scales or node.scales)
end

define("Upsample", "X #scales?", "mode:nearest|linear=nearest scales:floats", upsample)

define(
  "Resize",
  "X #roi? #scales? #sizes?",
  [[mode:nearest|linear|cubic=nearest antialias:flag axes:ints cubic_coeff_a:float=-0.75 exclude_outside:flag
    extrapolation_value:float=0 keep_aspect_ratio_policy:stretch|not_larger|not_smaller=stretch
    nearest_mode:round_prefer_floor|round_prefer_ceil|floor|ceil=round_prefer_floor
    coordinate_transformation_mode:half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|]]
    .. "asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize=half_pixel",
  function(node, ...)
    return (node.opset < 11 and upsample or resize)(node, ...)
  end
)

define("AffineGrid", "theta #size", "align_corners:flag", function(node, theta, size)
  return F.affine_grid(theta, size, node.align_corners or false)
end)

define(
  "GridSample",
  "X grid",
  "align_corners:flag mode:linear|nearest|cubic|bilinear|bicubic=linear padding_mode:zeros|border|reflection=zeros",
  function(node, x, grid)
    local mode = ({ linear = "bilinear", cubic = "bicubic" })[node.mode] or node.mode
    local image = x:is_floating_point() and x or x:double()
    return F.grid_sample(image, grid, mode, node.padding_mode, node.align_corners or false):type_as(x)
  end
)
