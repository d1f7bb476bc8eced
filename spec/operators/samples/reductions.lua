local T = require("spec.support.sample")

local ties = T.of({ { 1, 3, 3, 1 }, { 2, 2, 2, 2 } })

local function extreme()
  return {
    { T(3, 4, 5), 2 },
    { T(3, 4) },
    { T(3, 4), -1, true },
    { T(3, 4), T(4) },
    { T(), 1 },
    { ties, gradcheck = false },
    { ties, 2, gradcheck = false },
    dtypes = "all",
  }
end

local function over_dims(fields, ...)
  local sample = { { T(3, 4, 5), 2 }, { T(3, 4, 2), { 1, -1 }, keepdim = true }, ... }
  for key, value in pairs(fields) do
    sample[key] = value
  end
  return sample
end

local function position()
  return { { T(3, 4, 5), 2 }, { T(3, 4) }, { T(3, 4), 1, true }, { ties, 2 }, { T() }, dtypes = "numbers" }
end

local function spread()
  return over_dims({}, { T(3, 4) }, { T(3, 4), 1, false }, { T(3, 6), 2, correction = 2 })
end

local function truth()
  return {
    { T(5, 2), 2, torch = "getattr(torch, name)(a, b).bool()" },
    { T.mask(4, 2, 2), { 2, 3 }, true },
    { T.mask(3, 4) },
    dtypes = "all",
  }
end

return {
  max = extreme(),
  min = extreme(),
  amax = over_dims({ dtypes = "all" }, { T(3, 4) }, { ties, 2, gradcheck = false }),
  amin = over_dims({ dtypes = "all" }, { T(3, 4) }, { ties, 2, gradcheck = false }),
  argmax = position(),
  argmin = position(),
  any = truth(),
  all = truth(),
  count_nonzero = { { T(3, 4), 2 }, { T.mask(3, 4) }, { T.mask(3, 4, 2), { 1, 3 } }, dtypes = "all" },
  prod = {
    { T(3, 4), 2 },
    { T(2, 3) },
    { T.of({ { 2, 0, 3, 1.5 }, { 0, 2, 0, 3 }, { 0, 0, 0, 2 } }), 2, true },
    { T(3, 4), 1, dtype = "float64", gradcheck = false },
    dtypes = "all",
  },
  logsumexp = over_dims({ dtypes = "numbers" }),
  var = spread(),
  std = spread(),
  var_mean = spread(),
  std_mean = spread(),
  norm = {
    { T(3, 4), 2, 2 },
    { T(3, 4) },
    { T(3, 4), 1, 1, true },
    { T(3, 4, 2), 3, { 1, 3 } },
    { T(3, 4), 0.5, -1 },
    { T(3, 4), -2, -1 },
    { T(3, 4), 0, 1 },
    { T(3, 4), math.huge, 2 },
    { T(3, 4), -math.huge },
  },
}
