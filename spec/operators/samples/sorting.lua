local T = require("spec.support.sample")

local ties = T.of({ { 2, 1, 2, 1, 2 }, { 0, 0, 3, 3, 0 } })

local function sorting()
  return {
    { T(3, 5, 2), dim = 2, stable = true },
    { T(3, 5) },
    { ties, dim = -1, descending = true, stable = true, gradcheck = false },
    { T() },
    dtypes = "all",
  }
end

-- PyTorch leaves the order of ties open, which narrow dtypes would create in a denser sample.
local apart = T.within(-100, 100, 3, 5)

return {
  sort = sorting(),
  argsort = sorting(),
  topk = {
    { apart, 2 },
    { T(6, 3), 4, 1, false },
    { T(4), 0 },
    dtypes = { "float32", "float64", "float16", "int64" },
  },
  kthvalue = { { apart, 2 }, { T(6, 3), 6, 1, true }, dtypes = { "float32", "float64", "int32" } },
  median = { { apart, 2 }, { T(3, 4) }, { T(4, 3), 1, true }, dtypes = { "float32", "float64", "int16" } },
  unique = {
    { T(4, 5) },
    { ties, true, true, true, torch = "(lambda v, i, n: (v, i + 1, n))(*a.unique(b, c, d))" },
    { ties, return_counts = true },
    dtypes = "all",
    grad = false,
  },
  searchsorted = {
    { T.of({ -2, -1, -1, 0, 1, 1, 2 }), T(3, 4) },
    { T.of({ { 0, 1, 1, 2 }, { 0, 0, 3, 3 } }), ties, right = true },
    { T.of({ 1, 2 }), T.of({ 0 / 0, math.huge, 1 }) },
    dtypes = { "float32", "float64", "bfloat16", "int64", "int8" },
  },
  bucketize = { { T(3, 4), T.of({ -1, 0, 2 }) }, { ties, T.of({ 1, 2 }), right = true } },
}
