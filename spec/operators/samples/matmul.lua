local T = require("spec.support.sample")

return {
  batched_matmul = {
    { T(3, 4), T(4, 5), T(5), T(3, 5), 0.5, 2 },
    torch = "e * (a @ b) + c + f * d",
    tolerance = 2,
  },
  matmul = {
    { T(2, 3, 4), T(2, 4, 5) },
    { T(4), T(4) },
    { T(3, 4), T(4) },
    { T(4), T(4, 5) },
    { T(2, 3, 4), T(4, 5) },
    { T(4), T(2, 4, 5) },
    { T(3, 4), T(2, 4, 5) },
    { T(2, 1, 3, 4), T(3, 4, 2) },
    { T(1, 1), T(1, 3) },
    dtypes = "numbers",
  },
  mm = { { T(3, 4), T(4, 5) }, { T(17, 33), T(33, 19) }, dtypes = "numbers" },
  bmm = { { T(2, 3, 4), T(2, 4, 5) }, dtypes = "numbers" },
  addmm = {
    { T(3, 5), T(3, 4), T(4, 5) },
    { T(5), T(3, 4), T(4, 5), beta = 0.5, alpha = -2 },
    { T(3, 1), T(3, 4), T(4, 5), beta = 0 },
    tolerance = 2,
  },
  baddbmm = {
    { T(2, 3, 5), T(2, 3, 4), T(2, 4, 5) },
    { T(5), T(2, 3, 4), T(2, 4, 5), beta = 2, alpha = 0.5 },
    tolerance = 2,
  },
  linear = { { T(2, 3, 4), T(5, 4), T(5) }, { T(3, 4), T(5, 4) }, { T(4), T(1, 4), T(1) }, tolerance = 2 },
}
