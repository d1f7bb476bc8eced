local T = require("spec.support.sample")

local function drawn(...)
  return { random = true, grad = false, ... }
end

return {
  rand = drawn({ { 3, 4 } }, { 2, 3, dtype = "float16" }),
  randn = drawn({ { 3, 4 } }, { { 5 }, dtype = "float64" }),
  randint = drawn({ 1, 6, { 3, 4 } }, { 0, 255, { 4 }, dtype = "uint8" }),
  randperm = drawn({ 7 }, { 0 }, { 5, dtype = "int32" }),
  rand_like = drawn({ T(3, 4) }),
  randn_like = drawn({ T(3, 4) }),
  randint_like = drawn({ T(3, 4), 0, 9 }),
  normal = drawn({ T(3, 4), T.positive(3, 4) }, { T(3), 0.5 }, { 1.5, 2, { 2, 3 } }),
  bernoulli = drawn({ T.within(0, 1, 3, 4) }),
  multinomial = drawn({ T.positive(3, 5), 3 }, { T.positive(4), 9, true }, { T.positive(2, 4), 1 }),
  uniform_ = drawn({ T(3, 4), -1, 2 }),
  normal_ = drawn({ T(3, 4), 1, 0.5 }),
  bernoulli_ = {
    { T(3, 4), 0.25 },
    { T(3, 4), T.within(0, 1, 4) },
    random = true,
    grad = false,
    dtypes = "all",
  },
  random_ = { { T(3, 4), 0, 9 }, random = true, grad = false, dtypes = "numbers" },
  exponential_ = drawn({ T(3, 4), 2 }),
  cauchy_ = { { T(3, 4), 1, 2 }, random = true, grad = false, tolerance = 10 },
  log_normal_ = { { T(3, 4), 0, 0.5 }, random = true, grad = false },
  geometric_ = { { T(3, 4), 0.25 }, random = true, grad = false, dtypes = "numbers" },
}
