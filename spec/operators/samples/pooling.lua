local T = require("spec.support.sample")

-- Windows, strides, padding, dilations, input and output sizes, divisor, maximum, adaptive, count_padding.
local averages = { 2, 2, 1, 2, 2, 1, 0, 0, 0, 1, 1, 1, 4, 6, 0, 2, 3, 1, 0, 0, 0, 1 }

return {
  max_pool1d = {
    { T(2, 3, 7), 3, 2, 1 },
    { T(2, 9), 2, dilation = 2, ceil_mode = true, return_indices = true },
  },
  max_pool2d = {
    { T(2, 4, 5, 4), 2 },
    { T(1, 2, 6, 5), { 3, 2 }, { 2, 1 }, 1, { 1, 2 }, true, true },
    { T(3, 5, 5), 3, 2, 1 },
  },
  max_pool3d = { { T(2, 2, 4, 3, 4), 2, 1 }, { T(1, 3, 4, 5), { 2, 3, 2 }, 2, 1, return_indices = true } },
  avg_pool1d = { { T(2, 3, 7), 3, 2, 1 }, { T(2, 6), 3, 2, 1, true, false } },
  avg_pool2d = {
    { T(2, 4, 5, 4), 2 },
    { T(1, 2, 6, 5), 3, 2, 1, true },
    { T(2, 6, 5), { 3, 2 }, 2, 1, ceil_mode = true, count_include_pad = false },
    { T(1, 1, 4, 4), 2, 1, divisor_override = 3 },
  },
  avg_pool3d = { { T(2, 2, 4, 3, 4), { 2, 3, 2 }, 2, 1 } },
  adaptive_max_pool1d = { { T(2, 3, 7), 3 }, { T(2, 3), 5, true } },
  adaptive_max_pool2d = { { T(2, 2, 5, 7), { 3, 4 } }, { T(1, 2, 6, 7), 3, true }, { T(2, 4, 6), 2, true } },
  adaptive_max_pool3d = { { T(2, 2, 3, 5, 4), { 2, 3, 3 }, true } },
  adaptive_avg_pool1d = { { T(2, 3, 7), 3 }, { T(2, 3), 5 } },
  adaptive_avg_pool2d = { { T(2, 2, 5, 7), { 3, 4 } }, { T(2, 3, 4, 3), 1 }, { T(2, 4, 6), 2 } },
  adaptive_avg_pool3d = { { T(2, 2, 3, 5, 4), { 2, 3, 3 } }, { T(2, 2, 3, 2), 1 } },
  pool_windows = { { T(2, 3, 4, 6), averages }, torch = "F.avg_pool2d(a, 2)" },
  spread_over_windows = { { T(2, 3, 2, 3), averages }, torch = "F.interpolate(a, scale_factor=2) / 4" },
}
