local T = require("spec.support.sample")

return {
  dist = { { T(3, 4), T(4) }, { T(3), T(3), 3 } },
  pairwise_distance = { { T(3, 4), T(3, 4) }, { T(2, 3, 4), T(4), 1, 0.5, true } },
  pdist = { { T(4, 3) }, { T(3, 2), 1.5 }, { T(1, 2) }, empty = false },
  renorm = { { T(4, 3), 2, 1, 3 }, { T(2, 3, 2), 1, 2, 6 } },
}
