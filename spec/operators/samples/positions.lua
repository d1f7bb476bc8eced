local T = require("spec.support.sample")

local function triangles()
  return { { 4, 3 }, { 3, 5, 1 }, { 4, 4, -2, dtype = "int64" }, { 2, 3, 9 }, { 0, 3 } }
end

return {
  argwhere = { { T(3, 4) }, { T.mask(2, 3, 2) }, dtypes = "all" },
  nonzero_static = {
    { T.mask(3, 4), size = 3 },
    { T.mask(2, 3, 2), size = 20, torch = "(lambda y: y - (y < 0).long())(a.nonzero_static(**options))" },
    { T(3), size = 0 },
    empty = false,
  },
  unravel_index = { { T.positions(24, 2, 5), { 2, 3, 4 } }, { T.positions(5), { 5 } } },
  tril_indices = triangles(),
  triu_indices = triangles(),
  combinations = { { T(4) }, { T(5), 3 }, { T(3), 3, true }, { T(2), 3 }, { T(3), 1 }, dtypes = "all" },
  cartesian_prod = {
    { T(3), T(2), T(2) },
    { T(3) },
    dtypes = "all",
  },
}
