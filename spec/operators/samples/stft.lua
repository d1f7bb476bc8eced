local T = require("spec.support.sample")

local Z, wide = T.complex, { "float32", "float64" }

return {
  stft = {
    { T(2, 20), 8, return_complex = true },
    { T(21), 7, 3, 4, T.positive(4), center = false, normalized = true, return_complex = true },
    { T(2, 12), 6, 2, window = T(6), pad_mode = "constant", onesided = false, return_complex = true },
    { Z(16), 6, 2, 4, center = false, align_to_window = true },
    dtypes = wide,
    tolerance = 4,
  },
  istft = {
    { Z(2, 5, 4), 8 },
    { Z(4, 5), 7, 3, 4, T.positive(4), normalized = true, length = 11 },
    { Z(6, 3), 6, 4, window = T.positive(6), center = false, length = 17 },
    { Z(2, 6, 3), 6, 2, return_complex = true },
    dtypes = wide,
    tolerance = 4,
  },
}
