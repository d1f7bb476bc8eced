---Convolution and pooling. ONNX's padding can differ at the two ends of a dimension, and Tycho's cannot: what
---does not fit is padded in a step of its own.
local F = require("tycho.nn.functional")
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local slice = require("tycho.native").operators.slice
local ty = require("tycho")

local windows = {}

local padding = "auto_pad:NOTSET|SAME_UPPER|SAME_LOWER|VALID=NOTSET pads:ints strides:ints dilations:ints "
windows.convolution_attributes = padding .. "kernel_shape:ints group:int=1"
local pooling = padding .. "kernel_shape:ints! ceil_mode:flag "

local function listed(node, name, count, default)
  local list = {}
  for i = 1, count do
    list[i] = node[name] and define.counted(name, node[name], count)[i] or default
    check.that(list[i] >= default, name, "at least " .. default, list[i])
  end
  return list
end

local function share(total, node)
  local half = math.floor(total / 2)
  return node.auto_pad == "SAME_UPPER" and half or total - half
end

local function read_window(node, x, kernel)
  local count = x:dim() - 2
  check.that(count >= 1 and count <= 3, "the input", "of 3 to 5 dimensions", x)
  local pads = listed(node, "pads", 2 * count, 0)
  local w = { count = count, kernel = define.counted("the kernel's shape", kernel, count), extent = {} }
  w.stride, w.dilation = listed(node, "strides", count, 1), listed(node, "dilations", count, 1)
  w.before, w.after = { unpack(pads, 1, count) }, { unpack(pads, count + 1) }
  for i = 1, count do
    check.positive_integer("a kernel size", kernel[i])
    w.extent[i] = (kernel[i] - 1) * w.dilation[i] + 1
  end
  return w
end

-- Adds `outputs`, and `beyond`: how far past the padding the last window reaches in ceil mode.
local function place_windows(node, x, kernel)
  local w = read_window(node, x, kernel)
  w.outputs, w.beyond, w.even = {}, {}, true
  for i = 1, w.count do
    local size, stride = x:size(i + 2), w.stride[i]
    if node.auto_pad:find("SAME") then
      local total = math.max((math.ceil(size / stride) - 1) * stride + w.extent[i] - size, 0)
      w.before[i] = share(total, node)
      w.after[i] = total - w.before[i]
    end
    local room = size + w.before[i] + w.after[i] - w.extent[i]
    local last = node.ceil_mode and math.ceil(room / stride) or math.floor(room / stride)
    if node.ceil_mode and last * stride >= size + w.before[i] then
      last = last - 1
    end
    w.outputs[i], w.beyond[i] = last + 1, math.max(last * stride - room, 0)
    w.even = w.even and w.before[i] == w.after[i]
  end
  return w
end

local function pad(x, before, after, value, beyond)
  local amounts = {}
  for i = #before, 1, -1 do
    amounts[#amounts + 1], amounts[#amounts + 2] = before[i], after[i] + (beyond and beyond[i] or 0)
  end
  return x:pad(amounts, "constant", value)
end

---@param node table
---@param x tycho.Tensor
---@param weight tycho.Tensor
---@param bias? tycho.Tensor
---@return tycho.Tensor
function windows.convolve(node, x, weight, bias)
  local w = place_windows(node, x, { unpack(weight.shape, 3) })
  x = w.even and x or pad(x, w.before, w.after, 0)
  return F["conv" .. w.count .. "d"](
    x,
    weight,
    bias,
    w.stride,
    w.even and w.before or 0,
    w.dilation,
    node.group
  )
end

define("Conv", "X W B?", windows.convolution_attributes, windows.convolve)

define(
  "ConvTranspose",
  "X W B?",
  windows.convolution_attributes .. " output_padding:ints output_shape:ints",
  function(node, x, weight, bias)
    local w = read_window(node, x, { unpack(weight.shape, 3) })
    local extra, wanted = listed(node, "output_padding", w.count, 0), node.output_shape
    local cut_before, cut_after, direct = {}, {}, true
    for i = 1, w.count do
      local size = x:size(i + 2)
      if wanted or node.auto_pad:find("SAME") then
        local length = wanted and wanted[#wanted - w.count + i] or size * w.stride[i]
        local total = (size - 1) * w.stride[i] + extra[i] + w.extent[i] - length
        w.before[i] = math.max(share(total, node), 0)
        w.after[i] = total - w.before[i]
      end
      cut_before[i], cut_after[i] = 0 - w.before[i], extra[i] - w.after[i]
      direct = direct and w.before[i] == w.after[i] and extra[i] < w.stride[i]
    end
    local convolve = F["conv_transpose" .. w.count .. "d"]
    if direct then
      return convolve(x, weight, bias, w.stride, w.before, extra, node.group, w.dilation)
    end
    local y = pad(convolve(x, weight, nil, w.stride, 0, 0, node.group, w.dilation), cut_before, cut_after, 0)
    return bias and y + define.along(bias, 2, y:dim()) or y
  end
)

local function fits_pooling_kernel(w)
  local fits = w.even
  for i = 1, w.count do
    fits = fits and 2 * w.before[i] <= w.kernel[i]
  end
  return fits
end

-- Positions within padded planes, from 1, as ONNX's indices into the whole input.
local function pooling_indices(positions, x, w, padded, column_major)
  local shape, within, rest = x.shape, 0, positions - 1
  for i = w.count, 1, -1 do
    local length = padded and padded[i + 2] or shape[i + 2]
    local stride = column_major and define.product(shape, 3, i + 1) or define.product(shape, i + 3)
    within = within + (rest % length - (padded and w.before[i] or 0)):clamp(0, shape[i + 2] - 1) * stride
    rest = rest:floor_divide(length)
  end
  local planes = ty.arange(0, shape[1] * shape[2], { device = x.device }) * define.product(shape, 3)
  return within + define.along(planes, 2, #shape):unflatten(1, { shape[1], shape[2] })
end

define("MaxPool", "X", pooling .. "storage_order:flag", function(node, x)
  local w = place_windows(node, x, node.kernel_shape)
  local pool, indexed = F["max_pool" .. w.count .. "d"], node.output_count > 1
  local input, padded = x:is_floating_point() and x or x:float(), nil
  local values, positions
  if fits_pooling_kernel(w) then
    values, positions = pool(input, w.kernel, w.stride, w.before, w.dilation, node.ceil_mode, indexed)
  else
    input = pad(input, w.before, w.after, -math.huge, w.beyond)
    values, positions = pool(input, w.kernel, w.stride, 0, w.dilation, false, indexed)
    padded = input.shape
  end
  return values:type_as(x), indexed and pooling_indices(positions, x, w, padded, node.storage_order) or nil
end)

define(
  "MaxUnpool",
  "X I #output_shape?",
  "kernel_shape:ints! pads:ints strides:ints",
  function(node, x, at, wanted)
    local w, shape = read_window(node, x, node.kernel_shape), x.shape
    for i = 1, w.count do
      shape[i + 2] = (shape[i + 2] - 1) * w.stride[i] + w.kernel[i] - w.before[i] - w.after[i]
    end
    if wanted and table.concat(wanted, ",") ~= table.concat(shape, ",") then
      check.fail(
        "Tycho cannot run an output_shape other than the windows', on which releases of ONNX disagree"
      )
    end
    local y = x:new_zeros(define.product(shape)):scatter(1, define.positions(at):flatten(), x:flatten())
    return y:reshape(shape)
  end
)

-- The sum of each window of an input that is already padded.
local function window_sums(x, w)
  for i = 1, w.count do
    x = slice(x:unfold(i + 2, w.extent[i], w.stride[i]), -1, 0, w.extent[i], w.dilation[i]):sum(-1)
  end
  return x
end

define("AveragePool", "X", pooling .. "count_include_pad:flag", function(node, x)
  local w = place_windows(node, x, node.kernel_shape)
  if fits_pooling_kernel(w) and define.product(w.dilation) == 1 then
    return F["avg_pool" .. w.count .. "d"](
      x,
      w.kernel,
      w.stride,
      w.before,
      node.ceil_mode,
      node.count_include_pad
    )
  end
  local counted =
    pad(x:new_ones({ 1, 1, unpack(x.shape, 3) }), w.before, w.after, node.count_include_pad and 1 or 0)
  counted = pad(counted, listed({}, "", w.count, 0), w.beyond, 0)
  return window_sums(pad(x, w.before, w.after, 0, w.beyond), w) / window_sums(counted, w)
end)

define("LpPool", "X", pooling .. "p:int=2", function(node, x)
  local w = place_windows(node, x, node.kernel_shape)
  return window_sums(pad(x:abs() ^ node.p, w.before, w.after, 0, w.beyond), w) ^ (1 / node.p)
end)

local function spatial_dims(x)
  check.that(x:dim() > 2, "the input", "of 3 dimensions or more", x)
  return { unpack({ 3, 4, 5, 6, 7, 8 }, 1, x:dim() - 2) }
end

define("GlobalAveragePool", "X", "", function(_, x)
  return x:mean(spatial_dims(x), true)
end)

define("GlobalMaxPool", "X", "", function(_, x)
  return x:amax(spatial_dims(x), true)
end)

define("GlobalLpPool", "X", "p:int=2", function(node, x)
  return x:norm(node.p, spatial_dims(x), true)
end)

return windows
