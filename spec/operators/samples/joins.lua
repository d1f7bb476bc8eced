local T = require("spec.support.sample")

return {
  cat = { { { T(3, 2), T(3, 4), T(3, 1) }, 2 }, { { T(2, 3), T(1, 3) } }, { { T(2) }, -1 }, dtypes = "all" },
  stack = { { { T(3, 2), T(3, 2) }, 2 }, { { T(), T(), T() } }, { { T(2), T(2) }, -1 }, dtypes = "all" },
  split = { { T(3, 7), 3, 2 }, { T(6, 2), { 1, 0, 5 } }, dtypes = "all" },
  chunk = { { T(3, 7), 3, 2 }, { T(5), 4 }, dtypes = "all" },
  unbind = { { T(2, 3, 4), 2 }, { T(3) }, dtypes = "all" },
  tensor_split = {
    { T(7, 2), 3 },
    { T(2, 6), { 1, 1, -2, 9 }, 2 },
    { T(5), { 3, 1 } },
    { T(5), T.of({ 2, 3 }, "int64") },
    { T(2), T.of(3, "int64") },
    dtypes = "all",
  },
  hsplit = { { T(3, 4), 2 }, { T(5), { 2 } } },
  vsplit = { { T(4, 3), 2 }, { T(3, 2), { 1, 2 } } },
  dsplit = { { T(2, 1, 4), 2 }, { T(2, 1, 3), { 1 } } },
}
