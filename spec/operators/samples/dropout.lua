local T = require("spec.support.sample")

return {
  dropout = { { T(3, 4), 0.25, random = true }, { T(3, 4), 0.5, false }, { T(3, 4), 1 } },
  dropout1d = { { T(2, 3, 2), 0.25, random = true }, { T(3, 2), 1 }, { T(3, 2), 0.5, false } },
  dropout3d = {
    { T(2, 3, 1, 2, 2), 0.25, random = true },
    { T(3, 1, 2, 2), 1 },
    { T(3, 1, 2, 2), 0.5, false },
  },
  dropout2d = { { T(2, 3, 2, 2), 0.25, random = true }, { T(2, 3, 2, 2), 0.5, false } },
  alpha_dropout = { { T(3, 4), 0.25, true, random = true }, { T(3) }, { T(3), 1, true } },
  feature_alpha_dropout = { { T(3, 4, 2), 0.25, true, random = true } },
  rrelu = { { T(3, 4), 0.1, 0.4, true, random = true }, { T(3, 4) } },
}
