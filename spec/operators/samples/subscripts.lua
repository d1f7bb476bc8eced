local T = require("spec.support.sample")

return {
  index = {
    { T(3, 4, 5), { T.positions(4, 2, 1), T.positions(5, 6) }, { 1, 2 }, torch = "a[:, b[0], b[1]]" },
    { T(3, 4, 5), { T.positions(3, 2) }, torch = "a[b[0]]" },
    { T(2, 3, 4, 5), { T.positions(3, 6), T.positions(5, 6) }, { 1, 3 }, torch = "a[:, b[0], :, b[1]]" },
    { T(3, 4, 5), { T.mask(3, 4) }, torch = "a[b[0]]" },
    { T(3, 4, 5), { T.mask(4) }, { 1 }, torch = "a[:, b[0]]" },
    { T(3, 4, 5), { T.mask(3, 4), T.positions(5, 1) }, torch = "a[b[0], b[1]]" },
    dtypes = "all",
  },
  index_put = {
    { T(3, 4, 2), { T.distinct(3, 2, 1), T.distinct(4, 4) }, T(4, 2) },
    { T(3, 4), { T.positions(3, 7), T.positions(4, 7) }, T(7), true },
    { T(3, 4), { T.mask(3, 4) }, T(6) },
    { T(4, 3), { T.mask(4) }, T(3) },
    { T(4, 3), { T.mask(4) }, T(2, 3) },
    { T(4, 3), { T.mask(4) }, T(2, 1), accumulate = true },
    { T(3, 4), { T.mask(3, 4) }, T() },
    dtypes = "all",
  },
  masked_select = { { T(3, 4), T.mask(3, 4) }, { T(3, 1), T.mask(4) }, dtypes = "all" },
  masked_scatter = { { T(3, 4), T.mask(3, 4), T(2, 5) }, { T(3, 4), T.mask(4), T(6) }, dtypes = "all" },
}
