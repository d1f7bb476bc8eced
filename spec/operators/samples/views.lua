local T = require("spec.support.sample")

local other = T.constant(T(4, 3))

local samples = {
  view = { { T(3, 4), { 3, 2, 2 } }, { T(3, 4), 2, -1 }, { T(), { 1, 1 } }, empty = false },
  view_as = { { T(3, 4), other }, strided = false },
  reshape = { { T(3, 4), { -1, 2 } }, { T(1, 1), {} } },
  reshape_as = { { T(3, 4), other } },
  flatten = { { T(2, 3, 4), 2 }, { T(2, 3, 4) }, { T(2, 3, 4), 1, 2 }, { T() } },
  unflatten = { { T(3, 12), 2, { 2, 6 } }, { T(6, 2), 1, { -1, 2 } } },
  squeeze = { { T(3, 1, 4, 1) }, { T(3, 1, 1), 2 }, { T(3, 1), 1 }, { T(1, 2, 1), { 1, 3 } } },
  unsqueeze = { { T(3, 4), 2 }, { T(3), -1 }, { T(), 1 } },
  permute = { { T(2, 3, 4), { 3, 1, 2 } } },
  transpose = { { T(2, 3, 4), 1, -1 }, { T(2, 3), 2, 2 } },
  t = { { T(3, 4) }, { T(3) } },
  expand = { { T(3, 1), { 2, -1, 4 } }, { T(), { 2 } } },
  broadcast_to = { { T(3, 1), { 2, 3, 4 } } },
  expand_as = { { T(4, 1), other } },
  narrow = { { T(3, 5), 2, 2, 3 }, { T(5), 1, -2, 2 }, { T(3), 1, 4, 0 } },
  select = { { T(3, 4, 2), 2, 3 }, { T(3), 1, -1 } },
  slice = { { T(3, 7), 2, 1, 6, 2 }, { T(4), 1, 2, 9, 1 }, torch = "torch.ops.aten.slice(*args)" },
  unfold = { { T(2, 7), 2, 3, 2 }, { T(7, 2), 1, 2, 3 } },
  as_strided = { { T(3, 4), { 2, 3 }, { 2, 1 }, 3 }, strided = false },
  detach = { { T(3, 4) }, grad = false },
  ravel = { { T(3, 4) }, { T() } },
}

for _, sample in pairs(samples) do
  sample.dtypes = "all"
end
return samples
