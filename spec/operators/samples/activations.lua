local T = require("spec.support.sample")

local wide = T.within(-8, 8, 4, 5)

local samples = {}
for name, arguments in pairs({
  relu = {},
  sigmoid = {},
  relu6 = {},
  leaky_relu = { 0.2 },
  elu = { 0.5 },
  celu = { 2 },
  selu = {},
  gelu = { approximate = "tanh" },
  silu = {},
  mish = {},
  softplus = { 2, 5 },
  logsigmoid = {},
  softsign = {},
  tanhshrink = {},
  hardtanh = { -2, 0.5 },
  hardsigmoid = {},
  hardswish = {},
  hardshrink = { 2 },
  softshrink = { 2 },
}) do
  table.insert(arguments, 1, wide)
  samples[name] = {
    { wide },
    arguments,
    { T.of({ -50, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 50 }), gradcheck = false },
    { T.of({ 0 / 0 }), grad = false },
  }
end
samples.threshold = { { wide, 1, -7 } }

return samples
