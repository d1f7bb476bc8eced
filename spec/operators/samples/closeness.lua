local T = require("spec.support.sample")

local odd = T.of({ 0 / 0, math.huge, -math.huge, 1, 0 })

return {
  isclose = {
    { T(3, 4), T(3, 4), 0.5, 1 },
    { odd, odd },
    { odd, T.of({ 0 / 0, math.huge, math.huge, math.huge, 1e-9 }), equal_nan = true },
    dtypes = { "float32", "float64", "int64", "int8" },
  },
  allclose = {
    { T(3, 4), T(4) },
    { T(3, 4), T(3, 4), atol = 6 },
    { odd, odd },
    { odd, odd, equal_nan = true },
    grad = false,
  },
  equal = {
    { T(3, 4), T(3, 4) },
    { T.of({ 1, 2 }), T.of({ 1, 2 }) },
    { T.of({ 1 }), T.of(1) },
    dtypes = "all",
  },
}
