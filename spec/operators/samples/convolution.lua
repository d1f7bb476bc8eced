local T = require("spec.support.sample")

-- Strides, padding before and after, dilations, groups.
local geometry = { 2, 1, 1, 1, 0, 0, 1, 0, 0, 1, 1, 1, 1 }

return {
  conv1d = {
    { T(2, 3, 7), T(4, 3, 3), T(4), stride = 2, padding = 1 },
    { T(4, 9), T(6, 2, 2), dilation = 3, groups = 2 },
    { T(2, 2, 6), T(3, 2, 4), padding = "same" },
    tolerance = 4,
  },
  conv2d = {
    { T(2, 2, 5, 4), T(4, 2, 3, 3), T(4), padding = 1 },
    { T(1, 6, 5, 6), T(4, 3, 2, 3), T(4), { 2, 1 }, { 0, 2 }, { 1, 2 }, 2 },
    { T(3, 4, 4), T(3, 1, 2, 2), padding = "same", groups = 3 },
    { T(2, 5, 3, 3), T(2, 5, 1, 1), stride = 2, padding = "valid" },
    tolerance = 4,
  },
  conv3d = {
    { T(2, 2, 3, 4, 3), T(3, 2, 2, 2, 2), T(3), stride = { 1, 2, 1 }, padding = { 1, 0, 1 } },
    { T(2, 4, 3, 3), T(2, 1, 2, 3, 1), padding = "same", dilation = { 2, 1, 1 }, groups = 2 },
    tolerance = 4,
  },
  conv_transpose1d = {
    { T(2, 3, 4), T(3, 2, 3), T(2), stride = 2, padding = 1, output_padding = 1 },
    { T(2, 4), T(2, 2, 2), dilation = 3, output_padding = 2, groups = 2 },
    tolerance = 4,
  },
  conv_transpose2d = {
    { T(2, 3, 3, 2), T(3, 2, 3, 2), T(2), stride = 2, padding = { 1, 0 }, output_padding = { 0, 1 } },
    { T(1, 4, 2, 3), T(4, 1, 2, 2), T(2), 3, 0, 2, 2, { 2, 1 } },
    tolerance = 4,
  },
  conv_transpose3d = { { T(2, 2, 2, 3, 2), T(2, 3, 2, 2, 2), T(3), stride = { 2, 1, 2 } }, tolerance = 4 },
  convolution_form = {
    {
      T(2, 2, 5, 4),
      T(3, 2, 3, 2),
      shape = { 2, 3, 3, 3 },
      geometry = geometry,
      torch = "F.conv2d(a, b, None, (2, 1), (1, 0))",
    },
    {
      T(2, 3, 3, 3),
      T(2, 2, 5, 4),
      wanted = "weight",
      shape = { 3, 2, 3, 2 },
      geometry = geometry,
      torch = "torch.nn.grad.conv2d_weight(b, (3, 2, 3, 2), a, (2, 1), (1, 0))",
    },
    tolerance = 4,
    empty = false,
  },
}
