local T = require("spec.support.sample")

local holes = T.of({ { 1, 0 / 0, 3, 7 }, { -2, 0.5, 4, 9 }, { 0 / 0, 0 / 0, 0 / 0, 0 / 0 } })

local function quantiles(name)
  return {
    { T(3, 6), 0.3, 2 },
    { T(3, 4), 1 },
    { T(2, 7, 3), T.of({ 0.1, 0.55 }), 2, true },
    {
      T(7),
      { 0.25, 0.75 },
      interpolation = "nearest",
      torch = "a." .. name .. "(a.new_tensor(b), **options)",
    },
    { T(2, 5), 0.6, 2, interpolation = "lower" },
    { T(2, 5), 0.6, 2, interpolation = "higher" },
    { T(2, 5), 0.6, keepdim = true, interpolation = "midpoint" },
    { T(), 0.5 },
    { holes, 0.4, 2, grad = false },
  }
end

return {
  quantile = quantiles("quantile"),
  nanquantile = quantiles("nanquantile"),
  nanmedian = {
    { T.within(-100, 100, 3, 4), 2 },
    { T(3, 4) },
    { T.of({ { 1, 0 / 0, 3, 7 }, { 0 / 0, 0.5, 0 / 0, 9 } }), 2, true },
    { T.of({ 0 / 0, 0 / 0 }), grad = false },
    dtypes = { "float32", "float64", "int16" },
  },
  mode = {
    { T.within(-100, 100, 3, 4) },
    { T.of({ { 2, 1, 2, 1, 3 }, { 3, 0, 3, 3, 0 }, { 4, 4, 4, 4, 4 } }), 2, true, gradcheck = false },
    { T(4, 2), 1 },
    { T() },
    dtypes = { "float32", "float64", "int16" },
  },
}
