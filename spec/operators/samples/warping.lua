local T = require("spec.support.sample")

local function grid(...)
  return T.within(-1.37, 1.41, ...)
end

return {
  blend_rows = {
    { T(5, 3), T.positions(5, 4, 2), T(4, 2) },
    torch = "(a[b] * c[..., None]).sum(1)",
    dtypes = { "float32", "float64" },
  },
  grid_sample = {
    { T(2, 2, 3, 4), grid(2, 2, 3, 2) },
    { T(1, 2, 3, 4), grid(1, 3, 2, 2), "bicubic", "border", true },
    { T(1, 1, 4, 3), grid(1, 2, 2, 2), mode = "nearest", padding_mode = "reflection" },
    { T(2, 1, 2, 3, 2), grid(2, 1, 2, 2, 3), padding_mode = "reflection" },
  },
  affine_grid = {
    { T(2, 2, 3), { 2, 1, 3, 4 } },
    { T(1, 3, 4), { 1, 2, 2, 4, 3 }, true },
    { T(1, 2, 3), { 1, 1, 1, 3 } },
    empty = false, -- the batch is also in `size`
  },
}
