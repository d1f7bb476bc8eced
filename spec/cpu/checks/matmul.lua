local support = require("spec.cpu.checks.support")
local ty = require("tycho")

local F = ty.nn.functional

local function product_by_loops(a, b)
  local m, k, n = a:size(1), a:size(2), b:size(2)
  local x, y, result, z = support.elements(a), support.elements(b), support.zeros({ m, n })
  for i = 0, m - 1 do
    for l = 0, k - 1 do
      local factor = x[i * k + l]
      for j = 0, n - 1 do
        z[i * n + j] = z[i * n + j] + factor * y[l * n + j]
      end
    end
  end
  return result
end

-- Dense, transposed, and as part of a wider matrix whose other elements must not be read.
local function layouts(x)
  local wide = ty.full({ x:size(1), x:size(2) + 3 }, 0 / 0, { dtype = x.dtype })
  return { x, x.T:contiguous().T, wide:narrow(2, 2, x:size(2)):copy_(x) }
end

local shapes = { -- m, n, k
  { 1, 1, 1 },
  { 1, 333, 259 },
  { 301, 1, 77 },
  { 8, 131, 300 },
  { 11, 4100, 40 },
  { 5, 7, 1100 },
  { 97, 403, 301 },
  { 192, 129, 513 },
  { 611, 70, 530 },
  { 590, 523, 259 },
  { 1001, 37, 29 },
  { 50, 1301, 37 },
  { 1, 4200, 31 },
  { 512, 80, 300 },
  { 4201, 1, 5 },
  { 3, 1, 2100 },
  { 1, 13, 2101 },
  { 277, 3, 13 },
  { 131, 10, 1 },
  { 141, 33, 7 },
  { 9001, 3, 4 },
  { 37, 16, 2 },
  { 21, 1101, 5 },
  { 3, 5, 1301 },
}
for rows = 1, 7 do
  for _, columns in ipairs({ 3, 8, 15, 16, 17, 33, 48, 63, 65 }) do
    shapes[#shapes + 1] = { rows, columns, rows + columns % 5 }
  end
end

for _, shape in ipairs(shapes) do
  local m, n, k = unpack(shape)
  local a, b, bias = support.integers({ m, k }), support.integers({ k, n }), support.integers({ n })
  local wanted, what = product_by_loops(a, b), table.concat(shape, " x ")
  for _, left in ipairs(layouts(a)) do
    for _, right in ipairs(layouts(b)) do
      support.agree(wanted, left:matmul(right), what)
    end
  end
  support.agree(wanted + bias, F.linear(a, b.T, bias), what .. " with a bias")
  local is_large = m * n * k > 1e7 -- these get fewer layouts, as they are slow under an emulator
  for i, left in ipairs(is_large and { a:double() } or layouts(a:double())) do
    local right = layouts(b:double())[i]
    support.agree(wanted + bias, F.linear(left, right.T, bias:double()), what .. " in float64")
  end
  local addend = support.integers({ m, n })
  for _, dtype in ipairs(is_large and {} or { "float32", "float64", "bfloat16" }) do
    local scaled = addend:to(dtype):addmm(a:to(dtype), b:to(dtype), { alpha = 2, beta = -0.5 })
    support.agree((2 * wanted - addend / 2):to(dtype), scaled, what .. " scaled, in " .. dtype)
  end
  for _, dtype in ipairs({ "bfloat16", "float16" }) do -- small integers, so only the result is rounded
    local half, named = a:to(dtype), what .. " in " .. dtype
    for _, left in ipairs({ unpack(layouts(half), is_large and 3 or 2) }) do
      for _, right in ipairs(layouts(b:to(dtype))) do
        support.agree(wanted:to(dtype), left:matmul(right), named)
      end
    end
    local with_bias = (wanted + bias):to(dtype):float()
    support.agree(with_bias, F.linear(half, b.T:to(dtype), bias:to(dtype)):float(), named .. " with a bias")
    support.agree(with_bias, bias:to(dtype):addmm(half, b:to(dtype)):float(), named .. " with an addend")
  end
end

-- One running sum of so many terms would be wrong in its third digit.
do
  local tenths = ty.full({ 300000, 3 }, 0.1)
  support.agree(ty.full({ 3 }, 30000), ty.ones(300000):matmul(tenths), "a long weighted sum", 1e-5)
end

-- A compiled product of halves that is then widened is written as float32.
for _, dtype in ipairs({ "bfloat16", "float16" }) do
  for _, shape in ipairs({ { 3, 35, 9 }, { 41, 1, 7 }, { 75, 5, 9 }, { 33, 70, 3 } }) do
    local a, b = support.integers({ shape[1], shape[3] }), support.integers({ shape[3], shape[2] })
    for i, left in ipairs(layouts(a:to(dtype))) do
      local widened = ty.compile(function(x, y)
        return x:matmul(y):float()
      end)
      for _ = 1, 3 do
        support.agree(product_by_loops(a, b), widened(left, layouts(b:to(dtype))[4 - i]), "widened " .. dtype)
      end
    end
  end
end

-- Integers wrap around, as the sums of their products do.
for _, dtype in ipairs({ "uint8", "int8", "int16", "int32", "int64" }) do
  for _, shape in ipairs({ { 1, 16, 1 }, { 9, 67, 14 }, { 70, 130, 33 } }) do
    local m, n, k = unpack(shape)
    local a, b =
      (support.integers({ 3, m, k }):long() * 37):to(dtype),
      (support.integers({ 3, k, n }):long() * 91):to(dtype)
    local wanted = (a:long():unsqueeze(-1) * b:long():unsqueeze(2)):sum(3):to(dtype)
    assert(a:bmm(b):equal(wanted), dtype)
    assert(a.mT:contiguous().mT:bmm(b.mT:contiguous().mT):equal(wanted), dtype .. ", transposed")
  end
end

for _, shape in ipairs({ { 4, 9 }, { 16, 16 }, { 7, 35 }, { 41, 3 } }) do
  local matrices, vectors = support.integers({ 37, unpack(shape) }), support.integers({ 37, shape[2], 1 })
  local wanted = (matrices * vectors.mT):sum(-1, true)
  support.agree(wanted, matrices:bmm(vectors), "small matrices times vectors")
  support.agree(wanted.mT, vectors.mT:bmm(matrices.mT), "vectors times small matrices")
end

-- A bias's gradient joins the weight's, even if it is then clipped.
do
  local layer, x, upstream = ty.nn.Linear(19, 35), support.integers({ 70, 19 }), support.integers({ 70, 35 })
  local step = ty.compile(function()
    layer:zero_grad()
    layer(x):backward(upstream)
    ty.nn.utils.clip_grad_norm_(layer:parameters(), 1)
  end)
  local sums = upstream:double():sum(1)
  local norm = (product_by_loops(upstream.T, x):square():sum() + sums:square():sum()):sqrt()
  for _ = 1, 3 do
    step()
    support.agree(sums / norm, layer.bias.grad, "a clipped bias", 1e-6)
  end
  assert(os.getenv("TYCHO_CPU_ISA") == "baseline" or not step:explain():find("70 reduced x 35"))
end

-- Compiled, the activation, its gradient, the residual and the biases' gradients all join a matmul.
local activations = {
  relu = F.relu,
  exact_gelu = F.gelu,
  gelu = function(x)
    return F.gelu(x, { approximate = "tanh" })
  end,
}
for name, activation in pairs(activations) do
  for _, shape in ipairs({
    { 3, 40, 21 },
    { 70, 19, 135 },
    { 530, 33, 203 },
    { 9, 1, 5 },
    { 9001, 21, 1 },
    { 701, 1, 37 },
  }) do
    local rows, width, hidden = unpack(shape)
    local inputs = {}
    for i, size in ipairs({ { rows, width }, { hidden, width }, { hidden }, { width, hidden }, { width } }) do
      inputs[i] = support.integers(size) / 8
    end
    support.agree_with_doubles(function(x, first, first_bias, second, second_bias)
      return x + F.linear(activation(F.linear(x, first, first_bias)), second, second_bias)
    end, inputs, name .. " " .. table.concat(shape, " x "), 5e-5, ty.compile)
  end
end
