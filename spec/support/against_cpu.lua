-- Checks a function on the GPU, at sizes too large for Lua lists, against the same function in float64 on the CPU.
local assert = require("luassert")
local ty = require("tycho")

-- Of the largest expected value. Rounding a result to half precision alone can cost a quarter of these.
local tolerances = { float64 = 1e-12, float32 = 2e-5, tf32 = 2e-3, float16 = 2e-3, bfloat16 = 1.6e-2 }

local function results(fn, inputs, device, dtype, upstream, wrap)
  local leaves = {}
  for i, x in ipairs(inputs) do
    leaves[i] = x:to(device):to(dtype):detach():requires_grad_()
  end
  upstream = upstream or ty.randn(ty.no_grad(fn, unpack(leaves)).shape):to("bfloat16"):to("float16")
  local weights = upstream:to(device):to(dtype)
  local function step()
    local y = fn(unpack(leaves))
    return y:detach(), unpack(ty.grad((y * weights):sum(), leaves))
  end
  return { (wrap and wrap(step) or step)() }, upstream
end

-- `precision` is a dtype or "tf32"; `shapes` lists those of fn's arguments. Compares the result and all gradients.
-- `wrap` may be ty.compile.
return function(device, precision, shapes, fn, wrap)
  local dtype, inputs = precision == "tf32" and "float32" or precision, {}
  ty.manual_seed(1)
  for i, shape in ipairs(shapes) do
    inputs[i] = ty.randn(shape):to(dtype)
  end
  local wanted, upstream = results(fn, inputs, "cpu", "float64")
  ty.set_tf32(precision == "tf32")
  local ok, got = pcall(results, fn, inputs, device, dtype, upstream, wrap)
  ty.set_tf32(false)
  assert(ok, got)
  for i, reference in ipairs(wanted) do
    local what = ("%s %s"):format(precision, i == 1 and "result" or "gradient " .. i - 1)
    assert.same(reference.shape, got[i].shape, what)
    assert.equal(dtype, got[i].dtype, what)
    local worst = (got[i]:to("cpu"):to("float64") - reference):abs():amax():item()
      / reference:abs():amax():item()
    assert.is_true(worst <= tolerances[precision], ("%s is off by %g"):format(what, worst))
  end
end
