local T = require("spec.support.sample")

local special = T.of({ 0 / 0, -math.huge, 0, 1, math.huge })

local samples = {
  bitwise_not = { { T(3, 4) }, dtypes = "integral" },
  where = {
    { T.mask(3, 4), T(3, 4), T(3, 4) },
    { T.mask(3, 1), T(4), 0.5 },
    { T.mask(4), 1, -1 },
    dtypes = "all",
  },
  masked_fill = { { T(3, 4), T.mask(3, 4), 1 }, { T(3, 4), T.mask(4), T() }, dtypes = "all" },
  isposinf = { { T(3, 4) }, dtypes = "all" },
  isneginf = { { T(3, 4) }, dtypes = "all" },
  signbit = { { T(3, 4) }, dtypes = "all" },
}

for name in ("eq ne lt le gt ge logical_and logical_or logical_xor"):gmatch("%S+") do
  samples[name] = { { T(3, 4), T(3, 4) }, { special, T.of({ { 0 / 0 }, { 0 }, { 1 } }) }, dtypes = "all" }
end
for name in ("logical_not isnan isinf isfinite"):gmatch("%S+") do
  samples[name] = { { T(3, 4) }, { special }, dtypes = "all" }
end
for name in ("bitwise_and bitwise_or bitwise_xor"):gmatch("%S+") do
  samples[name] = { { T.within(-99, 99, 3, 4), T.within(-99, 99, 3, 4) }, { T(5), 6 }, dtypes = "integral" }
end
for name in ("bitwise_left_shift bitwise_right_shift"):gmatch("%S+") do
  samples[name] =
    { { T.within(-99, 99, 3, 4), T.within(0, 6, 3, 4) }, dtypes = { "int64", "int32", "int8", "uint8" } }
end

return samples
