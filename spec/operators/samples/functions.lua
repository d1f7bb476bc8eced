local T = require("spec.support.sample")

local inf = math.huge
local special = T.of({ 0 / 0, -inf, -1, 0, 1, inf })

local samples = {
  logaddexp = { { T(3, 4), T(3, 4) }, { T.of({ -inf, inf, 1000 }), T.of({ -inf, 1, 1000 }), grad = false } },
  hypot = { { T(3, 4), T(3, 4) }, { T.of({ 0, 3e30, inf }), T.of({ 0, 4e30, 0 / 0 }), grad = false } },
  atan2 = {
    { T(3, 4), T(3, 4) },
    { special, T.of({ 1, -1, 0, 0, 0, inf }), grad = false },
    dtypes = "numbers",
  },
  logaddexp2 = { { T(3, 4), T(3, 4) } },
}

for input, names in pairs({
  [T(3, 4)] = "exp expm1 exp2 sin cos atan sinh cosh tanh asinh deg2rad rad2deg",
  [T.positive(3, 4)] = "sqrt rsqrt log log1p log2 log10 acosh",
  [T.within(-0.9, 0.9, 3, 4)] = "tan asin acos atanh",
  [T.within(0.05, 0.95, 3, 4)] = "logit",
}) do
  for name in names:gmatch("%S+") do
    samples[name] = { { input }, { special, grad = false }, dtypes = "all" }
  end
end
table.insert(samples.logit, { T.within(0, 1, 3, 4), 0.2 })

return samples
