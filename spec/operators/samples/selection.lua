local T = require("spec.support.sample")

return {
  index_select = {
    { T(3, 4, 2), 2, T.positions(4, 6) },
    { T(5), 1, T.positions(5) },
    { T(2, 3, 4, 2), -1, T.positions(2, 3) },
    dtypes = "all",
  },
  index_copy = {
    { T(3, 5), 2, T.distinct(5, 2), T(3, 2) },
    { T(4), 1, T.distinct(4, 4), T(4) },
    dtypes = "all",
  },
  index_add = {
    { T(3, 4), 2, T.positions(4, 6), T(3, 6) },
    { T(3, 2), 1, T.positions(3, 5), T(5, 2), alpha = -0.5 },
    dtypes = "all",
  },
  index_fill = { { T(3, 4), 2, T.positions(4, 2), 1 }, { T(5, 2), 1, T.distinct(5, 2), T() }, dtypes = "all" },
  take = { { T(3, 4), T.positions(12, 3, 5) }, dtypes = "all" },
  take_along_dim = {
    { T(3, 4), T.positions(4, 3, 2), 2 },
    { T(1, 4, 2), T.positions(4, 3, 5, 1), 2 },
    { T(3, 4), T.positions(12, 2, 2) },
    dtypes = "all",
  },
  nonzero = {
    { T(3, 4, 2) },
    { T.mask(5, 3) },
    { T.mask(4, 3), as_tuple = true },
    { T.of({ 0, 0 }) },
    { T.of(2) },
    dtypes = "all",
  },
  one_hot = { { T.positions(4, 3, 2), 5 }, { T.positions(4, 9) }, dtypes = { "int64" } },
  bincount = {
    { T.positions(5, 12), T.constant(T(12)) },
    { T.positions(5, 12) },
    { T.positions(3, 4), minlength = 7 },
    dtypes = { "float32", "float64" },
    empty = false,
  },
  put = {
    { T(3, 4), T.distinct(12, 2, 2), T(4) },
    { T(3, 2), T.positions(6, 9), T(9), true },
    dtypes = "all",
  },
}
