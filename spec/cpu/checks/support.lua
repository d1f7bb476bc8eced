-- For the scripts of this folder, which kernels_spec.lua runs in processes of their own.
local ty = require("tycho")

local support = {}

-- Small whole numbers, whose sums of products are exact in any order.
function support.integers(shape, dtype)
  return ty.randint(-3, 3, shape):to(dtype or "float32")
end

-- The elements in row-major order, as doubles counted from 0.
function support.elements(x)
  return x:detach():to("float64"):contiguous():data_ptr()
end

-- A float64 tensor of zeros, and its elements.
function support.zeros(shape)
  local x = ty.zeros(shape, { dtype = "float64" })
  return x, x:data_ptr()
end

function support.agree(wanted, got, what, tolerance)
  assert(table.concat(wanted.shape, " ") == table.concat(got.shape, " "), what .. ": shapes differ")
  local a, b = support.elements(wanted), support.elements(got)
  for i = 0, wanted:numel() - 1 do
    local x, y = a[i], b[i]
    if not (x == y or (x ~= x and y ~= y) or math.abs(x - y) / (1 + math.abs(x)) <= (tolerance or 0)) then
      error(("%s: element %d is %.9g, expected %.9g"):format(what, i + 1, y, x), 0)
    end
  end
end

-- A function's result and gradients in float32 agree with those in float64.
function support.agree_with_doubles(fn, inputs, what, tolerance, wrap)
  local results, weights = {}, nil
  for _, dtype in ipairs({ "float64", "float32" }) do
    local leaves = {}
    for i, x in ipairs(inputs) do
      leaves[i] = x:detach():to(dtype):requires_grad_()
    end
    weights = weights or ty.randn(fn(unpack(leaves)).shape)
    local function run(...)
      local y = fn(...)
      return y:detach(), unpack(ty.grad((y * weights):sum(), { ... }))
    end
    results[dtype] = { (wrap and dtype == "float32" and wrap(run) or run)(unpack(leaves)) }
  end
  for i, wanted in ipairs(results.float64) do
    support.agree(wanted, results.float32[i], ("%s, result %d"):format(what, i), tolerance)
  end
end

ty.manual_seed(1)
return support
