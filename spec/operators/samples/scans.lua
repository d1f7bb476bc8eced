local T = require("spec.support.sample")

return {
  cumsum = { { T(3, 5, 2), 2 }, { T(7), 1 }, { T(2, 3), -1 }, { T(), 1 }, dtypes = "all" },
  cumprod = {
    { T(3, 4, 2), 2 },
    { T.of({ { 2, 0, 3, 1.5, 2 }, { 0, 2, 0, 3, 2 }, { 3, 0, 0, 2, 0 } }), 2 },
    dtypes = "all",
  },
  diff = { { T(3, 5) }, { T(5, 2), 2, 1 }, { T(2), 3 }, dtypes = "all" },
}
