local T = require("spec.support.sample")

return {
  interpolate = {
    { T(2, 2, 3, 4), { 5, 3 }, mode = "bilinear" },
    { T(1, 2, 3, 4), scale_factor = 2 },
    { T(2, 3, 2, 1, 3), { 4, 4, 3 }, mode = "nearest-exact" },
    { T(2, 3, 5), 20 },
    { T(1, 2, 7), scale_factor = 0.7, mode = "nearest-exact" },
    { T(1, 2, 4), 7, mode = "linear", align_corners = true },
    { T(1, 1, 4, 5), scale_factor = { 1.7, 0.9 }, mode = "bicubic" },
    { T(1, 1, 2, 3, 2), scale_factor = 1.5, mode = "trilinear", recompute_scale_factor = true },
    { T(1, 1, 7, 9), { 3, 4 }, mode = "bilinear", antialias = true },
    { T(1, 1, 7, 4), { 2, 6 }, mode = "bicubic", antialias = true },
    { T(1, 2, 5, 4), { 2, 3 }, mode = "area" },
  },
  pixel_shuffle = { { T(2, 8, 2, 3), 2 }, { T(9, 1, 2), 3 }, dtypes = "all" },
  -- PyTorch hands an empty input back without changing its shape.
  pixel_unshuffle = { { T(2, 2, 4, 6), 2 }, { T(2, 2, 1, 3, 3), 3 }, dtypes = "all", empty = false },
  resample = { { T(2, 3, 4), 3, "linear", 4, 8, 0.5 }, torch = "F.interpolate(a, 8, mode='linear')" },
}
