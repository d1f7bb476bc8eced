-- Matmuls with work beside them that they can take in. Each case is a function of random tensors of `shapes`, and
-- `kernels` is how many it becomes on an H100. The specs run them, and tool/compile-kernels compiles them.
local ty = require("tycho")

local F = ty.nn.functional

local function leaves(...)
  local list = { ... }
  for i, x in ipairs(list) do
    list[i] = x:detach():requires_grad_()
  end
  return unpack(list)
end

local function tanh_gelu(x)
  return F.gelu(x, { approximate = "tanh" })
end

local function cubic_gelu(x)
  return 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x:pow(3))):tanh())
end

-- A layer, and the gradients that come back to it through the next.
local function layer(activation)
  return function(x, weight, bias, next_weight, upstream)
    bias = leaves(bias)
    local before = F.linear(x, weight, bias)
    local y = activation(before)
    return y:detach(), unpack(ty.grad(F.linear(y, next_weight), { before, bias }, upstream))
  end
end

local function gated(x, gate_weight, up_weight, down_weight, upstream)
  local gate, up = F.linear(leaves(x), gate_weight), F.linear(leaves(x), up_weight)
  local y = F.silu(gate) * up
  return y:detach(), unpack(ty.grad(F.linear(y, down_weight), { gate, up }, upstream))
end

local function low_rank(x, weight, narrow, widening)
  return F.linear(x, weight) + F.linear(narrow, widening) * 2
end

local function dropped(x, weight, skipped)
  return skipped + F.dropout(F.linear(x, weight), 0.25)
end

local function mixed(x, weight, of_rows, of_columns)
  local y = F.linear(x, weight)
  return y * of_rows + of_columns, y:float() * 3, (y:abs() + 1):gt(0)
end

local function rms_norm(x, weight)
  local wide = x.dtype == "float64" and x or x:float()
  return (wide * (wide:pow(2):mean(-1, true) + 1e-5):rsqrt()):to(x.dtype) * weight
end

local cases = {}

local function add(name, dtype, kernels, fn, shapes, fields)
  local case = fields or {}
  case.name, case.dtype, case.kernels, case.fn, case.shapes = name, dtype, kernels, fn, shapes
  cases[#cases + 1] = case
end

for _, size in ipairs({ { "small", 37, 48, 68 }, { "large", 2130, 200, 1608 } }) do
  local name, m, k, n = unpack(size)
  local is_large = name == "large"
  local function add_sized(title, dtype, kernels, fn, shapes, is_random)
    add(
      ("%s, %s"):format(title, name),
      dtype,
      kernels,
      fn,
      shapes,
      { is_large = is_large, is_random = is_random }
    )
  end
  local of_layer = { { m, k }, { n, k }, { n }, { k, n }, { m, k } }
  add_sized("exact GELU", "bfloat16", is_large and 2 or 3, layer(F.gelu), of_layer)
  add_sized("tanh GELU", "float16", is_large and 2 or 3, layer(tanh_gelu), of_layer)
  add_sized(
    "a gate",
    "bfloat16",
    is_large and 2 or 3,
    gated,
    { { m, k }, { n, k }, { n, k }, { k, n }, { m, k } }
  )
  add_sized(
    "a low-rank sum",
    "bfloat16",
    is_large and 1 or 2,
    low_rank,
    { { m, k }, { n, k }, { m, 16 }, { n, 16 } }
  )
  add_sized(
    "dropout and a residual",
    "bfloat16",
    is_large and 2 or 1,
    dropped,
    { { m, k }, { n, k }, { m, n } },
    true
  )
  add_sized("vectors and other dtypes", "bfloat16", 1, mixed, { { m, k }, { n, k }, { m, 1 }, { n } })
  add_sized("GELU written out", "bfloat16", 1, function(x, weight, bias)
    return cubic_gelu(F.linear(x, weight, bias))
  end, { { m, k }, { n, k }, { n } })
end

-- Sums this long take two tiles at once.
local function add_long(name, dtype, kernels, fn, shapes)
  add(name .. ", with long sums", dtype, kernels, fn, shapes, { is_large = true })
end

add_long(
  "a gate",
  "bfloat16",
  2,
  gated,
  { { 2040, 2056 }, { 2024, 2056 }, { 2024, 2056 }, { 2056, 2024 }, { 2040, 2056 } }
)
add_long(
  "a low-rank sum",
  "float16",
  1,
  low_rank,
  { { 2040, 1096 }, { 2024, 1096 }, { 2040, 24 }, { 2024, 24 } }
)
add_long("the gradient of a shared input", "bfloat16", 1, function(first, q, second, k, third, v)
  local x = ty.zeros({ first:size(1), q:size(2) }, { dtype = q.dtype, device = q.device }):requires_grad_()
  return unpack(
    ty.grad({ F.linear(x, q), F.linear(x, k) * 0.5, F.linear(x, v) }, { x }, { first, second, third })
  )
end, { { 2040, 904 }, { 904, 2024 }, { 2040, 264 }, { 264, 2024 }, { 2040, 40 }, { 40, 2024 } })

add_long(
  "exact GELU",
  "bfloat16",
  2,
  layer(F.gelu),
  { { 2040, 2056 }, { 2024, 2056 }, { 2024 }, { 2056, 2024 }, { 2040, 2056 } }
)
add("a gate within one weight, large", "float16", 1, function(x, weight, bias)
  local gate, up = unpack(F.linear(x, weight, bias):chunk(2, -1))
  return F.silu(gate) * up
end, { { 2130, 200 }, { 1616, 200 }, { 1616 } }, { is_large = true })

-- The last matmul reads a bit for each result of the ReLU, and its sibling's product.
add("a gate behind a mask", "bfloat16", nil, function(x, gate, up, scores)
  local active = scores:relu()
  x = x + F.linear(active, gate)
  return x:matmul(gate) * x:matmul(up) * active:bool()
end, { { 8192, 64 }, { 64, 512 }, { 64, 512 }, { 8192, 512 } }, { is_large = true })

-- Some groups are empty or end within a tile, and rows are left after the last.
local function experts(x, gates_ups, downs, upstream)
  x, gates_ups, downs = leaves(x, gates_ups, downs)
  local ends = {
    offs = (ty.range(1, #downs, { device = x.device }):floor_divide(2):pow(2) * math.floor(#x / 9.2)):long(),
  }
  local gate, up = unpack(F.grouped_mm(x, gates_ups:transpose(2, 3), ends):chunk(2, -1))
  local y = F.grouped_mm(F.silu(gate) * up, downs:transpose(2, 3), ends)
  return y:detach(), unpack(ty.grad(y, { x, gates_ups, downs }, upstream))
end

add(
  "gated experts",
  "bfloat16",
  nil,
  experts,
  { { 700, 136 }, { 6, 400, 136 }, { 6, 136, 200 }, { 700, 136 } },
  { is_large = true }
)
add_long(
  "gated experts",
  "bfloat16",
  nil,
  experts,
  { { 3000, 1000 }, { 6, 2000, 1000 }, { 6, 1000, 1000 }, { 3000, 1000 } }
)

add(
  "SiLU at odd sizes",
  "float32",
  3,
  layer(F.silu),
  { { 33, 45 }, { 67, 45 }, { 67 }, { 9, 67 }, { 33, 9 } }
)
add(
  "tanh GELU, as cuBLASLt has it",
  "bfloat16",
  3,
  layer(tanh_gelu),
  { { 16400, 8 }, { 8, 8 }, { 8 }, { 8, 8 }, { 16400, 8 } }
)
add("a long sum", "float32", 1, function(x, weight, skipped)
  return skipped:addmm(x, weight, { alpha = 0.5, beta = 2 }):relu()
end, { { 40, 2100 }, { 2100, 36 }, { 40, 36 } })
add("moments for a batch norm", "bfloat16", nil, function(x, weight)
  return F.batch_norm(F.conv2d(x:permute(1, 4, 2, 3), weight), nil, nil, nil, nil, true)
end, { { 9, 53, 55, 72 }, { 128, 72, 1, 1 } }, { is_large = true })

-- Images are [batch, height, width, channels] here, and weights have one pixel.
local function pointwise(x, weight)
  return F.conv2d(x, weight:view(#weight, -1, 1, 1))
end

local function batch_normed(x, weight)
  return F.batch_norm(x:permute(1, 4, 2, 3), nil, nil, weight, weight, true)
end

local function add_gradient(name, fn, shapes)
  add(name, "bfloat16", nil, function(upstream, ...)
    local inputs = { leaves(...) }
    local y = fn(unpack(inputs))
    return unpack(ty.grad(y, { inputs[1], inputs[2] }, upstream:permute(1, 4, 2, 3)))
  end, shapes, { is_large = true })
end

add_gradient("a batch norm's gradient", function(x, scale, weight)
  return pointwise(F.silu(batch_normed(x, scale)), weight)
end, { { 9, 53, 55, 24 }, { 9, 53, 55, 136 }, { 136 }, { 24, 136 } })
add_gradient("two batch norms' gradients through a ReLU", function(x, scale, other, signs, weight)
  local far_from_zero = 16 * signs:detach():sign():permute(1, 4, 2, 3)
  return pointwise((batch_normed(x, scale) + batch_normed(other, scale) + far_from_zero):relu(), weight)
end, { { 9, 53, 55, 72 }, { 9, 53, 55, 160 }, { 160 }, { 9, 53, 55, 160 }, { 9, 53, 55, 160 }, { 72, 160 } })

add("a norm in front of q, k and v", "bfloat16", 1, function(x, scale, q, k, v, bias)
  x = rms_norm(x, scale)
  return F.linear(x, q, bias), F.linear(x, k), F.linear(x, v):tanh()
end, { { 1, 2304 }, { 2304 }, { 40, 2304 }, { 10, 2304 }, { 10, 2304 }, { 40 } })
for _, rows in ipairs({ 1, 3 }) do
  add(("a gated block of %d rows"):format(rows), "bfloat16", 2, function(x, scale, gate, up, down)
    local normed = F.rms_norm(x, { 200 }, scale)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
  end, { { rows, 200 }, { 200 }, { 75, 200 }, { 75, 200 }, { 200, 75 } })
end
add("a layer norm, and a gate within one weight", "float32", 1, function(x, scale, shift, weight, bias)
  local gate, up = unpack(F.linear(F.layer_norm(x, { 70 }, scale, shift), weight, bias):chunk(2, -1))
  return F.gelu(gate) * up
end, { { 2, 70 }, { 70 }, { 70 }, { 50, 70 }, { 50 } })
add("a softmax in front", "float16", 1, function(x, weight)
  return F.linear(x:softmax(-1), weight) * 100
end, { { 1, 96 }, { 24, 96 } })
add("batches of rows", "float64", 1, function(x, weight, shift)
  return (x:matmul(weight:transpose(2, 3)) + shift):sigmoid()
end, { { 3, 2, 40 }, { 3, 9, 40 }, { 9 } })

local function quantized_block(x, scale, gate, up, down)
  local normed = F.rms_norm(x, { x:size(2) }, scale)
  return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
end

-- `formats` are those of the weights. More than four rows leave the norm a kernel of its own.
for _, case in ipairs({
  { "q4_k", "q6_k", "bfloat16", 1, 2304, 256 },
  { "q8_0", "q5_0", "float32", 1, 96, 160 },
  { "q4_1", "q4_0", "float16", 3, 288, 96 },
  { "q5_k", "q5_1", "bfloat16", 19, 256, 64 },
}) do
  local first, second, dtype, rows, width, hidden = unpack(case)
  add(
    ("a gated block of %d rows in %s and %s"):format(rows, first, second),
    dtype,
    rows > 4 and 3 or 2,
    quantized_block,
    { { rows, width }, { width }, { hidden, width }, { hidden, width }, { width, hidden } },
    { formats = { [3] = first, [4] = first, [5] = second } }
  )
end
add(
  "a norm in front of q and k in one format, and v in another",
  "bfloat16",
  2,
  function(x, scale, q, k, v, bias)
    x = rms_norm(x, scale)
    return F.linear(x, q), F.linear(x, k), F.linear(x, v, bias):tanh()
  end,
  { { 2, 512 }, { 512 }, { 40, 512 }, { 10, 512 }, { 10, 512 }, { 10 } },
  {
    formats = { [3] = "q4_0", [4] = "q4_0", [5] = "q4_k" }, -- whose rows have equally many bytes
  }
)

-- Weights are scaled so that results are near 1.
local function inputs_of(case, options)
  local inputs = {}
  for i, shape in ipairs(case.shapes) do
    inputs[i] = (ty.randn(shape, options) / (i > 1 and math.sqrt(math.min(shape[#shape], 100)) or 1)):to(
      case.formats and case.formats[i] or case.dtype
    )
  end
  return inputs
end

-- A step of fewer than three tasks is not captured, and would get the eager kernels. This one has three more.
local function compile(case)
  return ty.compile(function(x, ...)
    return ty.ones({ 2 }, { device = x.device }):cumsum(1):cumsum(1), case.fn(x, ...)
  end)
end

local function record_all()
  for _, case in ipairs(cases) do
    compile(case)(unpack(inputs_of(case, { device = "cuda" })))
  end
end

return { cases = cases, inputs_of = inputs_of, compile = compile, record_all = record_all }
