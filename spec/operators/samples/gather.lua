local T = require("spec.support.sample")

local function rows(...)
  return T.of({ ... }, "int64")
end

return {
  gather = {
    { T(3, 4), 2, T.positions(4, 3, 5) },
    { T(3, 4, 5), 1, T.positions(3, 6, 2, 4) },
    { T(), 1, T.positions(1) },
    dtypes = "all",
  },
  scattered = {
    { T(3, 4), 2, T.positions(4, 3, 5), T(3, 1), true },
    torch = "a.scatter_add(b, c, d.expand(c.shape))",
  },
  scatter = {
    { T(3, 4), 2, T.distinct(4, 3, 4), T(3, 4) },
    { T(5, 3), 1, T.distinct(5, 2, 2), T(2, 2) },
    { T(3, 4), -1, T.positions(4, 3, 2), 1.5 },
    { T(2, 3), 2, rows({ 3 }, { 1 }), T(3, 2), torch = "a.scatter(b, c - 1, d[:2, :1])" },
    dtypes = "all",
  },
  scatter_add = {
    { T(3, 4), 2, T.positions(4, 3, 6), T(3, 6) },
    { T(3, 4, 2), 1, T.positions(3, 5, 3, 2), T(5, 3, 2) },
    dtypes = "all",
  },
  embedding = {
    { T.positions(5, 2, 6), T(5, 3) },
    { T.positions(3, 9), T(3, 4), padding_idx = 2, gradcheck = false },
    { T.positions(3, 9), T(3, 4), -1, gradcheck = false },
    { T.positions(3), T(3, 4) },
    { T.positions(3, 9), T(3, 4), scale_grad_by_freq = true, gradcheck = false },
  },
}
