local T = require("spec.support.sample")

local function any_dtype(sample)
  sample.dtypes = "all"
  return sample
end

local samples = {
  hstack = any_dtype({ { { T(3, 2), T(3, 1) } }, { { T(3), T() } } }),
  vstack = any_dtype({ { { T(2, 3), T(3) } } }),
  dstack = any_dtype({ { { T(3, 2), T(3, 2, 2) } }, { { T(3), T(3) } } }),
  column_stack = any_dtype({ { { T(3), T(3, 2) } } }),
  block_diag = any_dtype({ { T(3, 2), T(2), T() }, { { T(2, 2) }, torch = "torch.block_diag(*a)" } }),
  broadcast_tensors = any_dtype({ { T(3, 1), T(4), T() } }),
  sum_to_size = any_dtype({ { T(2, 3, 4), { 3, 1 } }, { T(2, 3), { 2, 3 } }, { T(2, 3), 1, 3 } }),
}
for rank = 1, 3 do
  samples["atleast_" .. rank .. "d"] = { { T(3) }, { T(), T(2, 3), T(2, 1, 2) } }
end

return samples
