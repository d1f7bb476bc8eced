local T = require("spec.support.sample")

return {
  softmax = { { T(3, 4), 2 }, { T(2, 3, 4), 1 }, { T(2, 70), -1 }, { T.within(-900, 900, 2, 3), 2 } },
  log_softmax = { { T(3, 4), 2 }, { T(2, 3, 4), 2 }, { T.within(-900, 900, 2, 3), 2, gradcheck = false } },
  prelu = { { T(2, 3, 4), T(3) }, { T(5), T(1) } },
  glu = { { T(3, 4) }, { T(4, 3), 1 } },
  softmin = { { T(3, 4), 2 } },
  gumbel_softmax = { { T(3, 4), 0.5 }, { T(3, 4), 2, true, dim = 1, gradcheck = false }, random = true },
}
