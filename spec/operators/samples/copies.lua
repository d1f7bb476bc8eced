local T = require("spec.support.sample")
local ty = require("tycho")

local function exact(sample)
  sample.dtypes = "all"
  return sample
end

local samples = {
  to = exact({
    { T(3, 4), "float64", torch = "a.double()" },
    { T(3, 4), "int32", torch = "a.int()" },
    { T(3), T.of({ 1 }, "bool") },
  }),
  type_as = exact({ { T(3, 4), T.constant(T.of({ 1 }, "float64")) } }),
  cpu = exact({ { T(3, 4) } }),
  cuda = exact({
    { T(3, 4) },
    torch = "a",
    call = function(x)
      return ty.best_device() == "cpu" and x or x:cuda()
    end,
  }),
  clone = exact({ { T(3, 4) } }),
  contiguous = exact({ { T(3, 4) }, { T(2, 3, 2, 2), memory_format = "channels_last", torch = "a" } }),
  copy_ = exact({ { T(3, 4), T(3, 4) }, { T(3, 4), T(4) } }),
  fill_ = exact({ { T(3, 4), 1 }, { T(3, 4), T() } }),
  zero_ = exact({ { T(3, 4) } }),
  select_scatter = { { T(3, 4), T(3), 2, 2 }, dtypes = "all" },
  diagonal_scatter = { { T(3, 4), T(3) }, { T(2, 3, 4), T(3, 2), 1, 1, 3 }, dtypes = "all" },
}

for name in ("bool byte char short int long half bfloat16 float double"):gmatch("%S+") do
  samples[name] =
    exact({ { T.within(0, 9, 3, 4) }, torch = "getattr(a, name)()", gradcheck = name == "double" })
end

return samples
