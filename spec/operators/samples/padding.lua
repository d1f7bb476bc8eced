local T = require("spec.support.sample")

return {
  pad = {
    { T(2, 3, 4, 5), { 2, 1, 0, 3 }, "reflect" },
    { T(3, 4), { 1, 2 } },
    { T(3, 4), { -1, 2, 1, -2 }, value = 1.5 },
    { T(2, 3, 4), { 5, 1 }, "replicate" },
    { T(2, 3, 4), { -1, 2 }, mode = "reflect" },
    { T(1, 2, 3, 4), { 4, 1, 1, 2 }, "circular" },
    { T(1, 1, 2, 3, 2), { 1, 1, 2, 0, 0, 1 }, "replicate" },
    dtypes = "numbers",
  },
  constant_pad = { { T(2, 3, 2, 4), { 1, 2, -1, 0 }, 1 }, torch = "F.pad(a, b, value=c)", dtypes = "all" },
}
