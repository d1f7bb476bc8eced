-- Matmuls of quantised weights and of 8-bit integers, on inputs that int8 holds exactly.
local native = require("tycho.native")
local support = require("spec.cpu.checks.support")
local ty = require("tycho")

local F = ty.nn.functional

-- Tiles round the weight to bfloat16 instead, so they get the product with that.
local has_tiles = native.cpu_report():find("matrix tiles")

local function agree(x, weight, what)
  local is_tiled = has_tiles and #x > 32 and #x * weight:numel() >= 2 ^ 21
  local wanted = F.linear(x:double(), (is_tiled and weight:bfloat16() or weight):double())
  local largest = wanted:abs():amax():item()
  support.agree(wanted / largest, F.linear(x, weight) / largest, what, 2e-6)
end

-- Each run of 32 has its own scale, a power of two.
local function exact_rows(m, k)
  local x = ty.randint(-127, 127, { m, k }):float()
  x:view(-1, 16):select(2, 3):fill_(-127)
  return (x:view(-1, 32) * ty.randint(-2, 2, { m * k / 32, 1 }):float():exp2()):view(m, k)
end

for format, block in pairs(native.block_formats) do
  ty.manual_seed(1) -- now and then all of three random sums nearly cancel, which magnifies their rounding
  local shapes = { { 1, 37, 256 }, { 3, 1, 512 }, { 4, 70, 1280 }, { 5, 9, 256 }, { 45, 139, 768 } }
  for k = 32, block.length == 32 and 512 or 0, 32 do -- every way that a row can end
    shapes[#shapes + 1] = { k / 32 % 8 + 1, 19, k + (k > 256 and 256 or 0) }
    shapes[#shapes + 1] = { 1, 3, k }
  end
  shapes[#shapes + 1] = format == "q4_k" and { 530, 21, 768 } or nil
  for _, shape in ipairs(shapes) do
    local m, n, k = unpack(shape)
    local x, weight = exact_rows(m, k), (ty.randn(n, k) + 0.5):to(format)
    local what = format .. " " .. table.concat(shape, " x ")
    agree(x, weight, what)
    x[m][k - 1] = 0 / 0
    local spoiled = F.linear(x, weight):isnan()
    assert(spoiled[m]:all():item() and spoiled:sum():item() == n, what .. ": a NaN spoils just its row")
  end

  -- The largest products, all of one sign, overflow no narrow sum.
  local weight = ty.full({ 130, 512 }, -1)
  weight:view(-1, 16):select(2, 1):fill_(1)
  for _, m in ipairs({ 1, 40 }) do
    for _, sign in ipairs({ 1, -1 }) do
      agree(ty.ones(m, 512), (weight * sign):to(format), format .. " at its extremes")
    end
  end
end

-- Compiled, the matmuls of a few rows that share an input run as one.
for _, dtypes in ipairs({ "q4_0 q4_0 q6_k", "float32", "float16 float16 float16 float16 float16", "bfloat16" }) do
  local layers, float = {}, dtypes:match("%w*float%d+") or "float32"
  for dtype in (dtypes:find(" ") and dtypes or (dtypes .. " "):rep(2)):gmatch("%S+") do
    local n = 150 * #layers + 7
    layers[#layers + 1] =
      { support.integers({ n, 512 }):to(dtype), #layers == 1 and support.integers({ n }, float) or nil }
  end
  local function run(x)
    local results = {}
    for i, layer in ipairs(layers) do
      results[i] = F.linear(x, unpack(layer))
    end
    return unpack(results)
  end
  for _, m in ipairs({ 1, 3 }) do
    local x, compiled = support.integers({ m, 512 }, float), ty.compile(run)
    local got = { compiled(x) }
    for i, wanted in ipairs({ run(x) }) do
      support.agree(wanted, got[i], dtypes .. " joined")
    end
    local kernels = tonumber(compiled:explain():match("has (%d+) kernel"))
    assert(kernels < #layers or native.cpu_report():find("baseline"), compiled:explain())
  end
end

local RANGES = { int8 = { -128, 127 }, uint8 = { 0, 255 } }
local function bytes_of(dtype, shape)
  return ty.randint(RANGES[dtype][1], RANGES[dtype][2], shape):to(dtype)
end
for i, shape in ipairs({ { 1, 1, 1 }, { 3, 5, 33 }, { 17, 130, 511 }, { 70, 9, 1100 }, { 520, 20, 64 } }) do
  local m, n, k = unpack(shape)
  for a_dtype in pairs(RANGES) do
    for w_dtype in pairs(RANGES) do
      local a, w = bytes_of(a_dtype, { m, k }), bytes_of(w_dtype, { n, k })
      local a_zeros, w_zeros = bytes_of(a_dtype, { i % 2 == 0 and m or 1, 1 }), bytes_of(w_dtype, { n, 1 })
      support.agree(
        F.linear(a:double() - a_zeros, w:double() - w_zeros),
        native.operators.integer_matmul(a, w, a_zeros, w_zeros),
        ("%s by %s, %s"):format(a_dtype, w_dtype, table.concat(shape, " x "))
      )
    end
  end
end
