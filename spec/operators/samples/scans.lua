local T = require("spec.support.sample")

local records = T.of({ 1, 1, 0, 3, 3, 0, 0 / 0, 5, 0 / 0 })

return {
  cumsum = { { T(3, 5, 2), 2 }, { T(7), 1 }, { T(2, 3), -1 }, { T(), 1 }, dtypes = "all" },
  cumprod = {
    { T(3, 4, 2), 2 },
    { T.of({ { 2, 0, 3, 1.5, 2 }, { 0, 2, 0, 3, 2 }, { 3, 0, 0, 2, 0 } }), 2 },
    dtypes = "all",
  },
  cummax = { { T(3, 5, 2), 2 }, { records, 1, gradcheck = false }, { T(), 1 }, dtypes = "all" },
  cummin = { { T(3, 5, 2), 2 }, { records, 1, gradcheck = false }, dtypes = "all" },
  logcumsumexp = {
    { T(3, 5, 2), 2 },
    { T.of({ -80, 90, 90.5, 0 }), 1 },
    { T.of({ -math.huge, -math.huge, 1, math.huge, math.huge }), 1, grad = false },
    { T(), 1 },
  },
}
