local T = require("spec.support.sample")

return {
  ["nn.functional.unfold"] = {
    { T(2, 3, 4, 5), 2 },
    { T(2, 6, 7), { 2, 3 }, { 2, 1 }, { 1, 0 }, { 1, 2 } },
    { T(1, 2, 4, 6), 2, stride = 2 },
  },
  fold = {
    { T(2, 8, 12), { 4, 5 }, 2 },
    { T(12, 18), { 6, 7 }, { 2, 3 }, { 2, 1 }, { 1, 0 }, { 1, 2 } },
    { T(1, 8, 6), { 5, 6 }, 2, stride = 2 },
  },
  max_unpool1d = {
    { T(2, 3, 4), T.distinct(8, 2, 3, 4), 2 },
    { T(2, 3), T.distinct(6, 2, 3), 2, output_size = { 7 } },
  },
  max_unpool2d = {
    { T(2, 3, 2, 2), T.distinct(16, 2, 3, 2, 2), 2 },
    { T(2, 2, 2), T.distinct(8, 2, 2, 2), 3, 2, 1, output_size = { 4, 3 } },
  },
  max_unpool3d = { { T(2, 2, 1, 2, 2), T.distinct(32, 2, 2, 1, 2, 2), 2 } },
  channel_shuffle = { { T(2, 6, 2, 3), 2 }, { T(1, 6, 2), 3 } },
}
