local T = require("spec.support.sample")

return {
  movedim = { { T(2, 3, 4), 1, -1 }, { T(2, 3, 4, 5), { 4, 1 }, { 1, 3 } }, dtypes = "all" },
  flip = { { T(3, 4, 2), { 1, 3 } }, { T(5), { -1 } }, { T(2, 3, 2, 4), { 4 } }, dtypes = "all" },
  roll = {
    { T(3, 5), 2, 2 },
    { T(3, 4), -5 },
    { T(3, 4), { 1, -9 }, { 1, 2 } },
    { T(3), 3, 1 },
    dtypes = "all",
  },
  tile = {
    { T(3, 2), { 2, 3 } },
    { T(2), { 2, 1, 2 } },
    { T(2, 3), { 1 } },
    { T(2, 3), { 0, 2 } },
    dtypes = "all",
  },
  repeat_interleave = {
    { T(3, 4), 2, 2 },
    { T(2, 3), 3 },
    { T(4, 2), T.of({ 2, 0, 3, 1 }, "int64"), 1 },
    { T(3), T.of({ 2 }, "int64"), 1, output_size = 6 },
    dtypes = "all",
  },
  meshgrid = { { { T(3), T(4) } }, { { T(2), T(3), T(4) }, indexing = "xy" }, dtypes = "all" },
  flipud = { { T(3, 4) } },
  fliplr = { { T(3, 4) } },
  rot90 = { { T(3, 4) }, { T(2, 3, 4), -1, { 3, 1 } }, { T(3, 2), 6 }, { T(3, 2), 4 }, dtypes = "all" },
}
