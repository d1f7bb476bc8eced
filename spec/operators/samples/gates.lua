local T = require("spec.support.sample")

return {
  softmax = { { T(3, 4), 2 }, { T(2, 3, 4), 1 }, { T(2, 70), -1 }, { T.within(-900, 900, 2, 3), 2 } },
  log_softmax = { { T(3, 4), 2 }, { T(2, 3, 4), 2 }, { T.within(-900, 900, 2, 3), 2, slopes = false } },
  prelu = { { T(2, 3, 4), T(3) }, { T(5), T(1) } },
  glu = { { T(3, 4) }, { T(4, 3), 1 } },
  dropout = { { T(3, 4), 0.25, random = true }, { T(3, 4), 0.5, false }, { T(3, 4), 1 } },
  dropout1d = { { T(2, 3, 2), 0.25, random = true }, { T(3, 2), 1 }, { T(3, 2), 0.5, false } },
  dropout3d = {
    { T(2, 3, 1, 2, 2), 0.25, random = true },
    { T(3, 1, 2, 2), 1 },
    { T(3, 1, 2, 2), 0.5, false },
  },
  dropout2d = { { T(2, 3, 2, 2), 0.25, random = true }, { T(2, 3, 2, 2), 0.5, false } },
  erfinv = {
    { T.within(-0.9, 0.9, 3, 4) },
    { T.of({ -1, -0.999999, -1e-4, 0, 1e-20, 0.0011, 0.5, 0.9999, 1, 1.5 }), slopes = false, grad = false },
  },
}
