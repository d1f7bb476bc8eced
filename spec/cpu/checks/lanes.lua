-- What formulas do with dtypes and layouts: integers in narrow lanes, chains, large tiles, short rows and moves.
local support = require("spec.cpu.checks.support")
local ty = require("tycho")

local F = ty.nn.functional

local function same(wanted, got, what)
  assert(wanted.dtype == got.dtype, what .. ": dtypes differ")
  support.agree(wanted, got, what)
end

-- Narrow integers give what int64 gives, wrapped after every operator. `wrap` does that for int64.
-- stylua: ignore
local integer_formulas = {
  function(a, b, wrap) return wrap(wrap(a * b) - a) end,
  function(a, b, wrap) return wrap(a + b):maximum(b) end,
  function(a, b, wrap) return wrap(wrap(a - b):abs()):bitwise_right_shift(2) end,
  function(a, b, wrap) return wrap(a:bitwise_left_shift(b:bitwise_and(63))):bitwise_xor(b) end,
  function(a, b) return a:bitwise_right_shift(b) end,
  function(a, b, wrap) return ty.where(wrap(a * 3):lt(b), wrap(-a), b):clamp(3, 100) end,
  function(a, b) return a:gt(5):logical_and(b:le(a)):logical_xor(a:eq(b[1])) end,
  function(a) return a:lt(1000):logical_or(a:ge(-3e9)):logical_not() end,
  function(a, b, wrap) return wrap(a + b):sum(2) + a:sum(1):sum() + b:gt(0):sum() end,
  function(a, b, wrap) return wrap(a * b):amax(2) end,
  function(a, b) return a:minimum(b):amin(1) end,
  function(a, b, wrap) return wrap(a - b):argmax(2) end,
  function(a, b, wrap) return wrap(a + b):float() * 0.5 + b:long() * a:long() end,
}
for _, dtype in ipairs({ "uint8", "int8", "int16", "int32" }) do
  local function wrap(x)
    return x:to(dtype):long()
  end
  for i, formula in ipairs(integer_formulas) do
    local function narrow(a, b)
      return formula(a, b, function(x)
        return x
      end)
    end
    for _, shape in ipairs({ { 3, 5 }, { 70, 3 }, { 4, 1003 }, { 37, 512 } }) do
      local a, b = ty.randint(-2 ^ 40, 2 ^ 40, shape):to(dtype), ty.randint(-2 ^ 40, 2 ^ 40, shape):to(dtype)
      b[2] = a[2]:bitwise_and(7)
      local wanted, what = formula(a:long(), b:long(), wrap), ("formula %d of %s"):format(i, dtype)
      support.agree(wanted, narrow(a, b), what)
      support.agree(wanted, ty.compile(narrow)(a, b), what .. ", compiled")
    end
  end
  for _, columns in ipairs({ 16, 32, 64 }) do
    local a, row = ty.randint(0, 99, { 40, columns }), ty.randint(0, 99, { columns })
    same(a:maximum(row):to(dtype), a:to(dtype):maximum(row:to(dtype)), "a repeated row of " .. dtype)
  end
end

-- A chain gives the bits that its operators give one by one, whichever operand it holds and whatever it keeps.
local function chain(a, b, mask)
  local gap = b - a
  local chosen = ty.where(mask, gap / (b:abs() + 1), ty.where(gap:lt(a), a, -gap))
  return (chosen:maximum(a) / (2 - chosen:tanh())):minimum(gap:exp()), gap, chosen:le(gap)
end
for _, dtype in ipairs({ "float32", "bfloat16", "float16" }) do
  for _, shape in ipairs({ { 1, 7 }, { 3, 80 }, { 33, 128 }, { 5, 1001 }, { 9, 4099 } }) do
    local a, b, mask = ty.randn(shape):to(dtype), ty.randn(shape):to(dtype), ty.rand(shape):gt(0.7)
    a[{ 1, 2 }], b[{ 1, 3 }] = 0 / 0, math.huge
    for _, other in ipairs({ b, b[1], b:narrow(2, 1, 1) }) do
      local wanted, got = { chain(a, other, mask) }, { ty.compile(chain)(a, other, mask) }
      for i = 1, 3 do
        same(wanted[i], got[i], ("result %d of a chain of %s"):format(i, dtype))
      end
    end
    same((a:double() * 3):to(dtype), a * 3, "rounding to " .. dtype)
  end
end

-- More arrays, numbers and live values than there are registers.
local function crowded(list)
  local terms, total = {}, list[1]
  for i, x in ipairs(list) do
    terms[i] = (x - i / 7):abs():sqrt():floor():maximum(x:sigmoid())
  end
  for i = #list, 1, -1 do
    total = total:minimum(terms[i]) / (terms[#list + 1 - i] + i)
  end
  return total
end
local list = {}
for i = 1, 14 do
  list[i] = ty.randn(50, i % 5 == 0 and 1 or 49) * 4
end
same(crowded(list), ty.compile(crowded)(list), "a crowded chain")

-- Every other float, as the parts of complex numbers are, up to the very end of the memory.
for _, shape in ipairs({ { 2, 34 }, { 70, 64 }, { 3, 5002 } }) do
  local x = ty.randn(shape)
  local odd, even = unpack(x:unflatten(2, { -1, 2 }):unbind(3))
  same(odd:contiguous() / even:contiguous(), odd / even, "a quotient of neighbours")
  same(even:contiguous():sin(), even:sin(), "the sine of every other float")
  same(even:contiguous():double(), even:double(), "every other float as a double")
  local z = ty.complex(odd, even)
  same(odd + even, (z + z * ty.complex(ty.zeros(1), -ty.ones(1))).real, "a sum of complex numbers")
end

-- Any byte but 0 is true.
local bytes, others = ty.randint(0, 3, { 500 }):byte() * 64, ty.randint(0, 3, { 500 }):byte() * 4
local function as_mask(x)
  local mask = x:bool()
  require("ffi").copy(mask:data_ptr(), x:data_ptr(), #x)
  return mask
end
for _, name in ipairs({ "logical_and", "logical_or", "logical_xor", "eq", "mul" }) do
  same(ty[name](bytes:bool(), others:bool()):long(), ty[name](as_mask(bytes), as_mask(others)):long(), name)
end

-- Positions are compared as floats only while that is exact.
local far = ty.tensor({ 2 ^ 24 + 1, 2, 2 ^ 24 }, { dtype = "int64" })
local function is_at(x)
  return ty.range(2 ^ 24, 2 ^ 24 + 2):eq(x:unsqueeze(2)):float(), ty.range(1, 3):lt(x:unsqueeze(2)):float()
end
for i, wanted in ipairs({
  { { 0, 1, 0 }, { 0, 0, 0 }, { 1, 0, 0 } },
  { { 1, 1, 1 }, { 1, 0, 0 }, { 1, 1, 1 } },
}) do
  same(ty.tensor(wanted), (select(i, ty.compile(is_at)(far))), "a comparison with positions")
end

-- Long rows of integers are sorted by their leading digits first. Doubles hold these, and take another way.
for _, keys in ipairs({
  ty.randint(-2 ^ 52, 2 ^ 52, { 70000 }),
  ty.randint(1, 9, { 2, 300 }),
  ty.randint(1, 3, { 40000 }),
  ty.randint(1, 40, { 3000 }) * 2 ^ 40 + ty.randint(1, 99, { 3000 }),
}) do
  for _, descending in ipairs({ false, true }) do
    local values, positions = keys:sort(-1, descending)
    same(keys:double():argsort(-1, descending), positions, "the order of integers")
    same(keys:gather(-1, positions), values, "sorted integers")
  end
end

-- Short rows are ranked by the leading bits of their range, which an outlier leaves all alike.
for _, length in ipairs({ 8, 17, 64, 65, 250, 257 }) do
  for _, outlier in ipairs({ 1, 2 ^ 50 }) do
    local keys = ty.randint(1, 40, { length }):double()
    keys[3] = outlier
    local key, order = keys:totable(), ty.range(1, length):totable()
    table.sort(order, function(i, j)
      return key[i] < key[j] or (key[i] == key[j] and i < j)
    end)
    same(ty.tensor(order):long(), keys:argsort(), "the order of " .. length)
  end
end

-- Each element of a result, found from its place.
local function built(rows, columns, element)
  local result, to = support.zeros({ rows, columns })
  for i = 0, rows - 1 do
    for j = 0, columns - 1 do
      to[i * columns + j] = element(i, j)
    end
  end
  return result
end

local shapes = { { 301, 2 }, { 301, 3 }, { 301, 4 }, { 301, 6 }, { 301, 11 }, { 3, 301 }, { 19, 1100 } }
for _, dtype in ipairs({ "uint8", "bfloat16", "float32", "int64" }) do
  for _, shape in ipairs(shapes) do
    local rows, columns = unpack(shape)
    local matrix = ty.randint(0, 100, shape):to(dtype)
    local x = support.elements(matrix)
    local function check(name, got, element)
      local what = ("%s of %s[%d, %d]"):format(name, dtype, rows, columns)
      support.agree(built(got.shape[1], got.shape[2], element), got, what)
    end
    -- stylua: ignore start
    check("a transpose", matrix.T:contiguous(), function(i, j) return x[j * columns + i] end)
    check("a flip of rows", matrix:flip(1), function(i, j) return x[(rows - 1 - i) * columns + j] end)
    check("a flip of columns", matrix:flip(2), function(i, j) return x[i * columns + columns - 1 - j] end)
    check("a turn", matrix.T:flip({ 1, 2 }), function(i, j) return x[(rows - j) * columns - 1 - i] end)
    check("a join", ty.cat({ matrix, matrix }, 2), function(i, j) return x[i * columns + j % columns] end)
    check("repeats", matrix:repeat_interleave(3, 2), function(i, j) return x[i * columns + math.floor(j / 3)] end)
    check("padding", F.pad(matrix, { 2, 1 }, "circular"), function(i, j) return x[i * columns + (j - 2) % columns] end)
    check("padding all round", F.pad(matrix, { 1, 2, 1, 1 }, "circular"), function(i, j)
      return x[(i - 1) % rows * columns + (j - 1) % columns]
    end)
    -- stylua: ignore end
    check("maxima", matrix:amax(2, { keepdim = true }), function(i)
      local best = 0
      for j = 0, columns - 1 do
        best = math.max(best, x[i * columns + j])
      end
      return best
    end)
    if dtype == "float32" then
      local padded = F.pad(matrix:requires_grad_(), { 1, 1 }, "replicate")
      check("padding's gradient", ty.grad(padded, { matrix }, padded:detach())[1], function(i, j)
        return x[i * columns + j] * ((j == 0 or j == columns - 1) and 2 or 1)
      end)
    end
  end
end

-- An activation of a mask is no mask, though its last step is a product of two.
for _, approximate in ipairs({ "none", "tanh" }) do
  local truths = ty.compile(function(mask)
    return F.gelu(mask:float(), { approximate = approximate }):bool():long()
  end)
  support.agree(ty.tensor({ 1, 0, 1 }), truths(ty.tensor({ true, false, true })), "the GELU of a mask")
end
