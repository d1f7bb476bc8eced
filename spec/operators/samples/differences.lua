local T = require("spec.support.sample")

local rising = T.of({ 0, 0.5, 2, 2.25, 4 })

local function areas()
  return {
    { T(3, 5) },
    { T(5, 2), dx = 0.5, dim = 1 },
    { T(5, 2), rising, dim = 1 },
    { T(2, 3, 4), T(3, 4) },
    { T(2, 1) },
    dtypes = { "float32", "float64", "float16", "int64" },
  }
end

return {
  diff = {
    { T(3, 5) },
    { T(5, 2), 2, 1 },
    { T(2), 3 },
    { T(3, 2), 2, prepend = T(3, 1), append = T(3, 2) },
    dtypes = "all",
  },
  trapezoid = areas(),
  cumulative_trapezoid = areas(),
  gradient = {
    { T(3, 4) },
    { T(2, 5), spacing = 0.5, dim = 2, edge_order = 2 },
    { T(5, 2), spacing = { rising }, dim = { 1 }, edge_order = 2 },
    { T(2, 5), spacing = { T.of({ 1, 3 }), rising } },
    dtypes = { "float32", "float64", "int64" },
  },
}
