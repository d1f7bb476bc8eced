local T = require("spec.support.sample")

local function over_dims(dtypes)
  return {
    { T(3, 4, 5), 2 },
    { T(3, 4) },
    { T(3, 4, 2), { 1, -1 }, keepdim = true },
    { T(2, 67), -1, true },
    { T(3, 4), 1, dtype = "float64" },
    { T() },
    dtypes = dtypes,
  }
end

return { sum = over_dims("all"), mean = over_dims("floats") }
