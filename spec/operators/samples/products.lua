local T = require("spec.support.sample")

return {
  dot = { { T(5), T(5) }, dtypes = "numbers" },
  mv = { { T(3, 4), T(4) }, dtypes = "numbers" },
  outer = { { T(3), T(4) }, dtypes = "all" },
  addmv = { { T(3), T(3, 4), T(4) }, { T(1), T(3, 4), T(4), beta = 0.5, alpha = -2 }, tolerance = 2 },
  tensordot = {
    { T(2, 3, 4), T(4, 5, 2), { 1, 3 }, { 3, 1 }, torch = "torch.tensordot(a, b, ([0, 2], [2, 0]))" },
    { T(2, 3, 4), T(3, 4, 5) },
    { T(2, 3), T(3, 2), 1, torch = "torch.tensordot(a, b, 1)" },
    { T(2), T(3), 0, torch = "torch.tensordot(a, b, 0)" },
  },
  cross = { { T(4, 3), T(4, 3), -1 }, { T(3, 2), T(3, 1), 1 }, dtypes = "numbers", tolerance = 2 },
  cdist = { { T(2, 3, 4), T(2, 5, 4) }, { T(3, 4), T(2, 4), 1 }, { T(3, 4), T(2, 2, 4), 3 } },
  sparse_mv = {
    { T(3, 9), T.positions(9, 4), T(4) },
    { T(3, 5), T.positions(5, 2, 6), T(2, 6) },
    torch = "c.new_zeros(*b.shape[:-1], a.shape[1]).scatter_add(-1, b, c) @ a.T",
    tolerance = 2,
  },
  addr = { { T(3, 4), T(3), T(4) }, { T(4), T(3), T(4), beta = 0.5, alpha = 2 } },
  addbmm = {
    { T(2, 4), T(3, 2, 5), T(3, 5, 4) },
    { T(4), T(1, 2, 3), T(1, 3, 4), beta = 0, alpha = 2 },
    tolerance = 4,
  },
  inner = { { T(3, 4), T(2, 2, 4) }, { T(3), T(3) }, { T(3), T() } },
  kron = { { T(2, 3), T(3, 2) }, { T(2), T(2, 1, 3) }, dtypes = "numbers" },
  bilinear = { { T(4, 2), T(4, 3), T(5, 2, 3), T(5) }, { T(2), T(3), T(1, 2, 3) }, tolerance = 4 },
}
