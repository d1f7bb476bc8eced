---Matmuls, convolution, pooling, resizing and norms.
local values = require("tycho.onnx.export.values")

local op, cast, reshape = values.op, values.cast, values.reshape

local rules = {}

-- ---- Matmuls ----

local function multiply(a, b, y)
  return op.MatMul(cast(a, y.dtype), cast(b, y.dtype))
end

for _, name in ipairs({ "matmul", "mm", "bmm", "dot", "mv" }) do
  rules[name] = function(a, y)
    return multiply(a.x, a.other or a.vec, y)
  end
end

function rules.outer(a, y)
  return op.Unsqueeze(cast(a.x, y.dtype), { 1 }) * cast(a.vec2, y.dtype)
end

function rules.addmm(a, y)
  local product = multiply(a.a or a.mat, a.b or a.vec, y) * a.alpha
  return a.beta == 0 and product or product + cast(a.x, y.dtype) * a.beta
end

rules.baddbmm, rules.addmv = rules.addmm, rules.addmm

-- One matmul for each group, so that a runtime does only the work of the rows that the group has.
local function multiply_groups(x, stack, groups, offs, y)
  local ends = cast(offs, "int64")
  local sizes = op.Concat(ends, { x.shape[1] }, { axis = 0 }) - op.Concat({ 0 }, ends, { axis = 0 })
  local parts = { op.Split(x, sizes, { axis = 0, outputs = groups + 1 }) }
  for i = 1, groups do
    parts[i] = multiply(parts[i], op.Gather(stack, values.constant(i - 1, "int64"), { axis = 0 }), y)
  end
  parts[groups + 1] = { axis = 0 } -- in place of the rows after the last group, which give zeros
  local pads = op.Concat({ 0, 0 }, op.Gather(sizes, { groups }, { axis = 0 }), { 0 }, { axis = 0 })
  return op.Pad(op.Concat(unpack(parts)), pads)
end

function rules.grouped_mm(a, y)
  if not a.offs then
    return multiply(a.mat_a, a.mat_b, y)
  end
  values.require(#a.mat_a.shape == 2 and #a.mat_b.shape == 3, "whose groups are not rows")
  return multiply_groups(a.mat_a, a.mat_b, a.mat_b.shape[1], a.offs, y)
end

function rules.grouped_linear(a, y)
  return multiply_groups(a.x, values.transpose(a.weight, { 0, 2, 1 }), a.weight.shape[1], a.offs, y)
end

function rules.linear(a, y)
  local x, weight, bias = cast(a.x, y.dtype), cast(a.weight, y.dtype), a.bias and cast(a.bias, y.dtype)
  if #x.shape == 2 and #weight.shape == 2 and y.dtype:find("float") then
    return op.Gemm(x, weight, bias or false, { transB = 1 })
  end
  local product = op.MatMul(x, #weight.shape == 2 and values.transpose(weight, { 1, 0 }) or weight)
  return bias and product + bias or product
end

-- With no arrow, the result has the letters that come once, sorted; runtimes sort capitals differently.
local function with_result(equation)
  equation = equation:gsub("%s", "")
  if equation:find("->", 1, true) then
    return equation
  end
  local letters = {}
  for letter in equation:gmatch("%a") do
    letters[#letters + 1] = select(2, equation:gsub(letter, "")) == 1 and letter or nil
  end
  table.sort(letters)
  return ("%s->%s%s"):format(equation, equation:match("%.%.%.") or "", table.concat(letters))
end

function rules.einsum(a, y)
  local equation, inputs, sizes = with_result(a.equation), {}, {}
  local terms = (equation:gsub("%->", ",")):gmatch("([^,]*),")
  for i, x in ipairs(a.operands or { a.a, a.b, a.c, a.d, a.e, a.f }) do
    local term = terms()
    local dots = term:find(".", 1, true) and #x.shape - #term + 3
    sizes.dots = sizes.dots or dots
    values.require(not dots or dots == sizes.dots, "whose ellipses differ in length")
    for d, letter in term:gsub("%.%.%.", ("."):rep(dots or 0)):gmatch("()(%a)") do
      sizes[letter] = sizes[letter] or x.shape[d]
      values.require(sizes[letter] == x.shape[d], "that broadcasts a letter")
    end
    inputs[i] = cast(x, y.dtype)
  end
  values.require(not sizes.dots or equation:find("%->.*%."), "that sums over an ellipsis")
  inputs[#inputs + 1] = { equation = equation }
  return op.Einsum(unpack(inputs))
end

-- ---- Windows ----

local function for_each_axis(list, count)
  local all = {}
  for i = 1, count do
    all[i] = list[i] or list[1]
  end
  return all
end

local function twice(list)
  return table.move(list, 1, #list, #list + 1, { unpack(list) })
end

-- ONNX has no form without a batch dimension.
local function define_windowed(name, rule)
  for count = 1, 3 do
    rules[name .. count .. "d"] = function(a, y, positions)
      values.require(not positions, "with return_indices")
      local x, lacks_batch = cast(a.input, y.dtype), #a.input.shape == count + 1
      local sizes, outputs =
        { unpack(a.input.shape, #y.shape - count + 1) }, { unpack(y.shape, #y.shape - count + 1) }
      local result = rule(a, lacks_batch and op.Unsqueeze(x, { 0 }) or x, sizes, outputs)
      return lacks_batch and op.Squeeze(result, { 0 }) or result
    end
  end
end

local function convolution(op_type)
  return function(a, x, sizes)
    local count, kernel = #sizes, { unpack(a.weight.shape, 3) }
    local how = {
      group = a.groups,
      kernel_shape = kernel,
      strides = for_each_axis(a.stride, count),
      dilations = for_each_axis(a.dilation, count),
    }
    how.pads = twice(for_each_axis(type(a.padding) == "table" and a.padding or { 0 }, count))
    for i = 1, a.padding == "same" and count or 0 do
      local total = how.dilations[i] * (kernel[i] - 1)
      how.pads[i], how.pads[count + i] = math.floor(total / 2), math.ceil(total / 2)
    end
    how.output_padding = a.output_padding and for_each_axis(a.output_padding, count)
    for i, extra in ipairs(how.output_padding or {}) do
      values.require(extra < how.strides[i], "with an output_padding as large as its stride")
    end
    return op[op_type](x, cast(a.weight, x.dtype), a.bias and cast(a.bias, x.dtype) or false, how)
  end
end

define_windowed("conv", convolution("Conv"))
define_windowed("conv_transpose", convolution("ConvTranspose"))

-- Ceil mode becomes more padding at the end, as runtimes differ on a last window that starts in the padding.
local function pooling_window(a, sizes, outputs)
  local count = #sizes
  local how = {
    kernel_shape = for_each_axis(a.kernel_size, count),
    strides = for_each_axis(a.stride or a.kernel_size, count),
    pads = twice(for_each_axis(a.padding, count)),
  }
  how.dilations = a.dilation and for_each_axis(a.dilation, count)
  local beyond, reaches = {}, false
  for i = 1, count do
    local extent = (how.kernel_shape[i] - 1) * (a.dilation and how.dilations[i] or 1) + 1
    beyond[i] = math.max((outputs[i] - 1) * how.strides[i] + extent - sizes[i] - 2 * how.pads[i], 0)
    reaches = reaches or beyond[i] > 0
  end
  return how, reaches and beyond
end

local function padded(x, pads, value)
  return op.Pad(x, pads, value, values.range(2, #pads / 2 + 1))
end

local function lengthen(pads, beyond)
  for i, more in ipairs(beyond or {}) do
    pads[#beyond + i] = pads[#beyond + i] + more
  end
  return pads
end

local function no_pads(count)
  return for_each_axis({ 0 }, 2 * count)
end

define_windowed("max_pool", function(a, x, sizes, outputs)
  local how, beyond = pooling_window(a, sizes, outputs)
  if beyond then
    x, how.pads = padded(x, lengthen(how.pads, beyond), -math.huge), nil
  end
  return op.MaxPool(x, how)
end)

define_windowed("avg_pool", function(a, x, sizes, outputs)
  values.require(not a.divisor_override, "with divisor_override")
  local how, beyond = pooling_window(a, sizes, outputs)
  if beyond and a.count_include_pad then
    x, how.pads = padded(x, how.pads, 0), no_pads(#sizes)
  end
  how.count_include_pad = a.count_include_pad and not beyond and 1 or 0
  lengthen(how.pads, beyond)
  return op.AveragePool(x, how)
end)

-- One dimension at a time, with a reduction for each window where they differ in size.
local function adaptive(pool, reduce)
  return function(_, x, sizes, outputs)
    local kernel, is_global, is_even = {}, true, true
    for i, size in ipairs(sizes) do
      kernel[i], is_global, is_even =
        size / outputs[i], is_global and outputs[i] == 1, is_even and size % outputs[i] == 0
    end
    if is_even then
      return is_global and op["Global" .. pool](x) or op[pool](x, { kernel_shape = kernel, strides = kernel })
    end
    for i, size in ipairs(sizes) do
      local windows = {}
      for k = 1, outputs[i] do
        local start, stop = math.floor((k - 1) * size / outputs[i]), math.ceil(k * size / outputs[i])
        windows[k] = op[reduce](op.Slice(x, { start }, { stop }, { i + 1 }), { i + 1 })
      end
      windows[#windows + 1] = { axis = i + 1 }
      x = op.Concat(unpack(windows))
    end
    return x
  end
end

define_windowed("adaptive_avg_pool", adaptive("AveragePool", "ReduceMean"))
define_windowed("adaptive_max_pool", adaptive("MaxPool", "ReduceMax"))

function rules.interpolate(a, y)
  local kind = a.mode:match("nearest") or a.mode:match("linear") or a.mode:match("cubic")
  values.require(kind and not a.antialias, kind and "with antialias" or "in mode " .. a.mode)
  local transform = a.mode == "nearest" and "asymmetric"
    or a.align_corners and "align_corners"
    or "half_pixel"
  local how = { mode = kind, coordinate_transformation_mode = transform }
  how.nearest_mode = kind == "nearest" and (a.mode == "nearest" and "floor" or "round_prefer_ceil") or nil
  if a.scale_factor and not a.recompute_scale_factor and not a.align_corners then
    local scales = { 1, 1, unpack(for_each_axis(a.scale_factor, #y.shape - 2)) }
    return op.Resize(a.input, false, values.constant(scales, "float32"), how)
  end
  return op.Resize(a.input, false, false, y.shape, how)
end

function rules.grid_sample(a, y)
  values.require(#y.shape == 4, "in other than two dimensions")
  local how = { mode = a.mode, padding_mode = a.padding_mode, align_corners = a.align_corners and 1 or 0 }
  return op.GridSample(a.input, cast(a.grid, y.dtype), how)
end

-- AffineGrid came after our opset.
function rules.affine_grid(a, y)
  local dims = #y.shape - 2
  local function column(index)
    return op.Unsqueeze(
      op.Gather(a.theta, values.constant(index, "int64"), { axis = 2 }),
      values.range(1, dims)
    )
  end
  local grid = column(dims)
  for axis = 1, dims do
    local size = y.shape[axis + 1]
    local line = (cast(values.count_to(size), y.dtype) * 2 + (1 - size))
      / math.max(a.align_corners and size - 1 or size, 1)
    grid = grid + column(dims - axis) * op.Unsqueeze(line, values.range(1, dims + 1 - axis))
  end
  return grid
end

function rules.pixel_shuffle(a, y)
  local images = op.Reshape(a.input, { -1, unpack(a.input.shape, #y.shape - 2) })
  return reshape(op.DepthToSpace(images, { blocksize = a.upscale_factor, mode = "CRD" }), y.shape)
end

function rules.pixel_unshuffle(a, y)
  local factor, height, width = a.downscale_factor, unpack(y.shape, #y.shape - 1)
  return reshape(
    values.transpose(op.Reshape(a.input, { -1, height, factor, width, factor }), { 0, 2, 4, 1, 3 }),
    y.shape
  )
end

-- ---- Norms and gates ----

local function given_or(x, default, shape, dtype)
  return x and cast(x, dtype) or op.Expand(values.constant(default, dtype), shape)
end

local function by_channel(x, y)
  x = cast(x, y.dtype)
  return #y.shape > 2 and op.Unsqueeze(x, values.range(1, #y.shape - 2)) or x
end

local function scaled_by_channel(x, a, y)
  x = a.weight and x * by_channel(a.weight, y) or x
  return a.bias and x + by_channel(a.bias, y) or x
end

local function standardised(x, axes, eps)
  local centred = x - op.ReduceMean(x, axes)
  return centred / op.Sqrt(op.ReduceMean(centred * centred, axes) + eps)
end

function rules.layer_norm(a, y)
  local x, bias = cast(a.x, y.dtype), a.bias and cast(a.bias, y.dtype) or false
  local count = #a.normalized_shape
  if not a.weight then
    x = standardised(x, values.range(-count, -1), a.eps)
    return bias and x + bias or x
  end
  return op.LayerNormalization(x, cast(a.weight, y.dtype), bias, { axis = #y.shape - count, epsilon = a.eps })
end

local epsilons = { float64 = 2 ^ -52, float32 = 2 ^ -23, float16 = 2 ^ -10, bfloat16 = 2 ^ -7 }

function rules.rms_norm(a, y)
  local x = cast(a.x, y.dtype == "float64" and y.dtype or "float32")
  x = x / op.Sqrt(op.ReduceMean(x * x, values.range(-#a.normalized_shape, -1)) + (a.eps or epsilons[y.dtype]))
  return a.weight and x * cast(a.weight, x.dtype) or x
end

function rules.group_norm(a, y)
  local groups = op.Reshape(cast(a.x, y.dtype), { 0, a.num_groups, -1 })
  return scaled_by_channel(reshape(standardised(groups, { 2 }, a.eps), y.shape), a, y)
end

local function with_running_statistics(a, y)
  local channels, dtype = { y.shape[2] }, y.dtype
  local weight, bias = given_or(a.weight, 1, channels, dtype), given_or(a.bias, 0, channels, dtype)
  return op.BatchNormalization(
    cast(a.x, dtype),
    weight,
    bias,
    cast(a.running_mean, dtype),
    cast(a.running_var, dtype),
    { epsilon = a.eps }
  )
end

local function with_own_statistics(a, y, axes)
  values.require(not a.running_mean, "that updates its statistics")
  return scaled_by_channel(standardised(cast(a.x, y.dtype), axes, a.eps), a, y)
end

function rules.batch_norm(a, y)
  return a.training and with_own_statistics(a, y, { 0, unpack(values.range(2, #y.shape - 1)) })
    or with_running_statistics(a, y)
end

function rules.instance_norm(a, y)
  return a.use_input_stats and with_own_statistics(a, y, values.range(2, #y.shape - 1))
    or with_running_statistics(a, y)
end

function rules.local_response_norm(a, y)
  local squares = op.Reshape(a.x * a.x, { 0, 1, y.shape[2], -1 })
  local pads = { math.floor(a.size / 2), 0, math.floor((a.size - 1) / 2), 0 }
  local means = op.AveragePool(squares, { kernel_shape = { a.size, 1 }, pads = pads, count_include_pad = 1 })
  return a.x / (reshape(means, y.shape) * a.alpha + a.k) ^ a.beta
end

function rules.prelu(a, y)
  return op.PRelu(a.x, #y.shape > 1 and by_channel(a.weight, y) or op.Reshape(a.weight, {}))
end

function rules.glu(a)
  local content, gate = op.Split(a.x, { axis = a.dim, num_outputs = 2, outputs = 2 })
  return content * op.Sigmoid(gate)
end

function rules.dropout(a)
  values.require(not a.training or a.p == 0, "in training mode")
  return a.x
end

rules.dropout1d, rules.dropout2d, rules.dropout3d = rules.dropout, rules.dropout, rules.dropout

return rules
