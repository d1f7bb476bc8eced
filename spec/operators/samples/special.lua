local T = require("spec.support.sample")

local inf = math.huge
local special = T.of({ 0 / 0, -inf, -1, 0, 1, inf })
local shape, wide = T.constant(T.positive(3, 4)), T.of({ -30, -12, -0.003, 1e-3, 10.5, 19.5, 21, 40 })

local samples = {
  xlogy = { { T(3, 4), T.positive(3, 4) }, { T.of({ 0, 0, 1 }), T.of({ 0, 0 / 0, 0 }), grad = false } },
  ["special.xlog1py"] = { { T(3, 4), T.positive(3, 4) } },
  erfinv = {
    { T.within(-0.9, 0.9, 3, 4) },
    { T.of({ -1, -0.999999, -1e-4, 0, 1e-20, 0.0011, 0.5, 0.9999, 1, 1.5 }), grad = false },
  },
  ["special.ndtri"] = {
    { T.within(0.05, 0.95, 3, 4) },
    { T.of({ -1, 0, 1e-36, 1e-9, 0.25, 0.4999, 0.5, 0.999999, 1, 1.5 }), grad = false },
  },
  polygamma = {
    { 1, T.positive(3, 4) },
    { 3, T.of({ -2.3, -0.4, 0.5, 30 }) },
    { T.positive(3), 2, torch = "a.polygamma(b)" },
  },
  mvlgamma = { { T.within(2, 5, 3, 4), 3 } },
  igamma = { { shape, T.within(0.5, 6, 3, 4) } },
  igammac = { { shape, T.within(0.5, 6, 3, 4) } },
  ["special.zeta"] = { { T.constant(T.within(1.5, 4, 3, 4)), T.positive(3, 4) } },
}

for input, names in pairs({
  [T(3, 4)] = "erf erfc sinc i0 special.erfcx special.ndtr special.log_ndtr special.i0e special.i1 special.i1e",
  [T.positive(3, 4)] = "lgamma digamma special.entr",
}) do
  for name in names:gmatch("%S+") do
    samples[name] = { { input }, { special, grad = false }, dtypes = "all" }
  end
end
for name in ("special.log_ndtr special.i0e special.i1e"):gmatch("%S+") do
  table.insert(samples[name], { wide })
end
table.insert(samples.lgamma, { T.of({ -2.5, -0.3, 0.2, 40 }) })
table.insert(samples.digamma, { T.of({ -2.4003, -0.3004, 0.2, 40 }) })

return samples
