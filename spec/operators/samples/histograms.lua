local T = require("spec.support.sample")

return {
  histc = {
    { T(8, 30), 5 },
    { T(50), 4, -1, 2 },
    { T.of({ 2, 2 }), 3 },
    { T.of({ 0, 1, 0 / 0, 4, 5 }), 4, 0, 4 },
    dtypes = { "float32", "float64" },
    grad = false,
  },
  histogram = {
    { T(8, 30), 5 },
    { T(50), 4, range = { -1, 2 }, weight = T.positive(50), density = true },
    { T.of({ 0, 1, 1.5, 4, 5, -1 }), T.of({ 0, 1, 4 }) },
    dtypes = { "float32", "float64" },
    grad = false,
  },
}
