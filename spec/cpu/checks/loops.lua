local ffi = require("ffi")
local support = require("spec.cpu.checks.support")
local ty = require("tycho")

local F = ty.nn.functional

local function mapped(fn, a, b)
  local x, y, result, z = support.elements(a), support.elements(b), support.zeros(a.shape)
  for i = 0, a:numel() - 1 do
    z[i] = fn(x[i], y[i])
  end
  return result
end

-- Each operator, and what it does to a pair of numbers.
-- stylua: ignore
local operators = {
  { ty.sub, function(a, b) return a - b end },
  { ty.maximum, math.max },
  { function(a) return 2.5 / a end, function(a) return 2.5 / a end },
  { function(a) return a:relu() end, function(a) return math.max(a, 0) end },
  { function(a) return a:exp() end, math.exp },
  { function(a) return a:tanh() end, math.tanh },
  { function(a) return a:sigmoid() end, function(a) return 1 / (1 + math.exp(-a)) end },
  { function(a, b) return a:clone():mul_(b) end, function(a, b) return a * b end },
}
for _, dtype in ipairs({ "float32", "float64" }) do
  for _, count in ipairs({ 1, 15, 16, 17, 127, 1025, 4096, 4097, 70001 }) do
    local a, b = ty.randn(count + 1):mul(4):to(dtype):narrow(1, 2, count), ty.randn(count):to(dtype)
    for i, pair in ipairs(operators) do
      local what = ("operator %d on %d of %s"):format(i, count, dtype)
      support.agree(mapped(pair[2], a, b), pair[1](a, b), what, dtype == "float32" and 3e-7 or 1e-15)
    end
  end
end

-- Our own float32 functions, relative to the C library's doubles, wherever the result is a normal number.
ffi.cdef("double erf(double), erfc(double), expm1(double);")
local sweep =
  ty.cat({ ty.linspace(-9, 9, 50001), ty.linspace(-1e-3, 1e-3, 1000), ty.linspace(-80, 80, 5000) })
local special = ty.tensor({ 0, math.huge, -math.huge, 0 / 0, 1e30, -1e30 })
for name, exact in pairs({
  erf = ffi.C.erf,
  erfc = ffi.C.erfc,
  exp = math.exp,
  expm1 = ffi.C.expm1,
  tanh = math.tanh,
}) do
  local function of_first(a)
    return exact(a)
  end
  local wanted = mapped(of_first, sweep, sweep)
  local error_of = (ty[name](sweep) - wanted):abs() / wanted:abs():clamp_min(1e-36)
  assert(error_of:max():item() < 5e-7, ("%s is off by %g"):format(name, error_of:max():item()))
  support.agree(mapped(of_first, special, special), ty[name](special), name .. " of special values")
end

-- Those of float64, alone and in a chain, down to where results vanish.
local wide_sweep =
  ty.cat({ sweep:double(), ty.linspace(-750, 712, 5000, { dtype = "float64" }), special:double() })
for name, exact in pairs({ erf = ffi.C.erf, erfc = ffi.C.erfc, exp = math.exp }) do
  local wanted = mapped(function(a)
    return exact(a)
  end, wide_sweep, wide_sweep)
  local chained = ty.compile(function(x)
    return ty[name](x * 2) * 1
  end)
  for _, got in ipairs({ ty[name](wide_sweep), chained(wide_sweep / 2) }) do
    assert(ty.allclose(got, wanted, { rtol = 2e-15, atol = 1e-322, equal_nan = true }), name .. " in float64")
  end
end

-- Rows, columns and both: within one tile, across many, and shared among threads.
for _, shape in ipairs({ { 7, 3 }, { 300, 65 }, { 2, 40003 }, { 9001, 32 }, { 500, 2100 } }) do
  local rows, columns = unpack(shape)
  local matrix, what = support.integers(shape), table.concat(shape, " x ")
  local x, of_rows, row_sum = support.elements(matrix), support.zeros({ rows })
  local of_columns, column_sum = support.zeros({ columns })
  for i = 0, rows - 1 do
    for j = 0, columns - 1 do
      row_sum[i], column_sum[j] = row_sum[i] + x[i * columns + j], column_sum[j] + x[i * columns + j]
    end
  end
  support.agree(of_rows, matrix:sum(2), "row sums of " .. what)
  support.agree(of_columns, matrix:sum(1), "column sums of " .. what)
  support.agree(of_rows:sum(), matrix:sum(), "the sum of " .. what)
  support.agree(matrix.T, matrix.T:contiguous(), "the transpose of " .. what)

  local exponentials = matrix:double():exp()
  for dim = 1, 2 do
    local wanted = exponentials / exponentials:sum(dim, { keepdim = true })
    support.agree(wanted * 100, matrix:softmax(dim) * 100, "softmax of " .. what, 2e-6)
  end
end

-- Each size of element has its own blocks, of which the last overlap.
for _, dtype in ipairs({ "uint8", "int16", "float64" }) do
  local matrix = ty.randint(0, 255, { 37, 83 }):float()
  support.agree(matrix.T, matrix:to(dtype).T:contiguous():float(), "the transpose of " .. dtype)
end

-- Short inner dimensions, so that a tile's rows come from an outer one. Every set of dimensions is reduced.
for _, shape in ipairs({ { 3, 70, 2, 9 }, { 300, 3, 2, 32 }, { 2, 1100, 4, 5 } }) do
  local block = support.integers(shape)
  local x = support.elements(block)
  for set = 1, 15 do
    local dims, kept = {}, {}
    for d = 1, 4 do
      local reduced = bit.band(set, 2 ^ (d - 1)) ~= 0
      dims[#dims + 1], kept[d] = reduced and d or nil, reduced and 1 or shape[d]
    end
    local sums, sum = support.zeros(kept)
    local squares, square = support.zeros(kept)
    for i = 0, block:numel() - 1 do
      local rest, at, stride = i, 0, 1
      for d = 4, 1, -1 do
        at, rest, stride = at + rest % kept[d] * stride, math.floor(rest / shape[d]), stride * kept[d]
      end
      sum[at], square[at] = sum[at] + x[i], square[at] + x[i] ^ 2
    end
    local count, what = block:numel() / sums:numel(), ("set %d of %s"):format(set, table.concat(shape, " x "))
    support.agree(sums, block:sum(dims, { keepdim = true }), "sums over " .. what)
    local variance = squares / count - (sums / count) ^ 2
    support.agree(
      variance,
      block:var(dims, { keepdim = true, correction = 0 }),
      "variances over " .. what,
      2e-6
    )
  end
end

for _, channels in ipairs({ 3, 32, 41 }) do
  local images = ty.randperm(6 * channels * 143):float():reshape(6, channels, 11, 13)
  for _, window in ipairs({ 2, 3 }) do
    local function windows(x)
      return x:unfold(3, window, 2):unfold(4, window, 2)
    end
    support.agree_with_doubles(function(x)
      return x.dtype == "float32" and F.max_pool2d(x, window, { stride = 2 }) or windows(x):amax({ 5, 6 })
    end, { images }, "maximum pooling", 1e-6)
    support.agree_with_doubles(function(x)
      return x.dtype == "float32" and F.avg_pool2d(x, window, { stride = 2 }) or windows(x):mean({ 5, 6 })
    end, { images }, "average pooling", 1e-6)
  end
end

-- Remainders are exact, whether or not their quotients are small enough for the vector loops.
for _, scale in ipairs({ 1, 1e6, 1e12 }) do
  for _, dtype in ipairs({ "float32", "float64" }) do
    local a, b = ty.randn(3001):mul(scale):to(dtype), ty.rand(3001):add(0.1):to(dtype)
    a[1], a[2] = b[1] * 3, b[2] * -7
    support.agree(mapped(math.fmod, a, b), a:fmod(b), "fmod near " .. scale, 0)
  end
  local a, b = ty.randn(3001):mul(100 * scale):long(), ty.randint(-9, 9, { 3001 }) * 2 + 1
  support.agree(mapped(math.fmod, a, b), a:fmod(b), "fmod of integers near " .. scale, 0)
  assert((a:floor_divide(b) * b + a % b):equal(a))
end

-- float32's own forms of these, relative to float64's.
local positive = ty.cat({ ty.linspace(0.001, 12, 20000), ty.logspace(-20, 9, 480) })
for name, case in pairs({
  lgamma = { ty.lgamma, positive, 2e-7 },
  digamma = { ty.digamma, positive, 2e-7 },
  erfinv = { ty.erfinv, ty.cat({ ty.linspace(-0.999, 0.999, 5000), 1 - ty.logspace(-7, -2, 500) }), 1e-6 },
  gelu = { F.gelu, ty.linspace(-5.5, 9, 20000), 4e-6 },
}) do
  local exact = case[1](case[2]:double())
  assert((case[1](case[2]) - exact):abs():le(exact:abs() * case[3] + 1e-12):all():item(), name)
end

-- Masks of masks, broadcast and in place.
local p, q = ty.rand(70, 131):gt(0.5), ty.rand(70, 131):gt(0.3)
for _, name in ipairs({ "logical_and", "logical_xor", "eq", "lt" }) do
  for _, other in ipairs({ q, q[1], q:narrow(2, 1, 1), true }) do
    assert(p[name](p, other):equal(p[name](p:float(), other)), name)
  end
end
assert(p:clone():logical_not_():equal(p:float():eq(0)))

-- Dense loops that skip the tiles.
for _, count in ipairs({ 2, 7, 8, 50001 }) do
  local a, ai, b, bi = unpack(support.integers({ 4, count }):unbind(1))
  local product = ty.complex(a, ai) * ty.complex(b, bi)
  support.agree(a * b - ai * bi, product.real, "the real parts of products")
  support.agree(a * bi + ai * b, product.imag, "the imaginary parts of products")
end

for _, dtype in ipairs({ "bfloat16", "float16" }) do
  local x = support.integers({ 70001 })
  support.agree(-x, (-x:to(dtype)):float(), "negated " .. dtype)
  support.agree(x:abs(), x:to(dtype):abs():float(), "magnitudes of " .. dtype)
  support.agree(x * 0 + 1.5, x:to(dtype):fill_(1.5):float(), "filled " .. dtype)
end

-- A long GELU in half precision reads a table, and a short one does not.
for _, dtype in ipairs({ "bfloat16", "float16" }) do
  local x = (ty.randn(3, 30001) * 3):to(dtype)
  local whole = F.gelu(x)
  for row = 1, 3 do
    assert(whole[row]:equal(F.gelu(x[row])), "GELU of " .. dtype)
  end
end
