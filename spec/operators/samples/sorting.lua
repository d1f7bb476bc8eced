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
  msort = { { T(4, 3) }, dtypes = "all" },
  searchsorted = {
    { T.of({ -2, -1, -1, 0, 1, 1, 2 }), T(3, 4) },
    { T.of({ { 0, 1, 1, 2 }, { 0, 0, 3, 3 } }), ties, right = true },
    { T.of({ 1, 2 }), T.of({ 0 / 0, math.huge, 1 }) },
    { T.of({ 1, 2, 2, 3 }), 2, side = "right" },
    {
      T.of({ 3, 1, 2 }),
      T(4),
      sorter = T.of({ 2, 3, 1 }, "int64"),
      torch = "torch.searchsorted(a, b, sorter=options['sorter'] - 1)",
    },
    { T.of({ 1, 2 }), T(3), out_int32 = true, torch = "torch.searchsorted(a, b, **options) + 1" },
    dtypes = { "float32", "float64", "bfloat16", "int64", "int8" },
  },
  bucketize = { { T(3, 4), T.of({ -1, 0, 2 }) }, { ties, T.of({ 1, 2 }), right = true } },
}
