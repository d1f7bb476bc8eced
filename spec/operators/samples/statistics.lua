local T = require("spec.support.sample")

local holes = T.of({ { 1, 0 / 0, 3 }, { -2, 0.5, 0 / 0 } })

return {
  nansum = { { T(3, 4), 2 }, { holes }, { holes, 1, true }, dtypes = "all" },
  nanmean = { { T(3, 4), 2 }, { holes }, { holes, { 1 }, true }, { T.of({ 0 / 0 }), grad = false } },
  aminmax = {
    { T(3, 4), dim = 2, torch = "a.amin(1), a.amax(1)" },
    { T(3, 4), grad = false },
    { T(3, 4), dim = 1, keepdim = true, grad = false },
    dtypes = "all",
  },
  cov = {
    { T(3, 6) },
    { T(5), correction = 0 },
    { T(2, 3), fweights = T.of({ 1, 3, 2 }, "int64"), aweights = T.constant(T.positive(3)) },
    { T(2, 3), correction = 2, fweights = T.of({ 1, 3, 2 }, "int64") },
    dtypes = { "float32", "float64", "int64" },
  },
  corrcoef = { { T(3, 6) }, { T(4) }, dtypes = { "float32", "float64", "int64" } },
}
