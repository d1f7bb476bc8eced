local T = require("spec.support.sample")

local function unary(dtypes, ...)
  return { { T(3, 4) }, dtypes = dtypes, ... }
end

local function binary(dtypes, ...)
  return { { T(3, 4), T(3, 4) }, { T(3, 1), T(4) }, dtypes = dtypes, ... }
end

local function dividing(...)
  return {
    { T(3, 4), T.positive(3, 4) },
    { T(3, 1), T.within(-4, -1, 4) },
    { T(5), 1.3 },
    dtypes = "numbers",
    ...,
  }
end

local function on_kink(...)
  return { gradcheck = false, ... }
end

local steps, halves = T.of({ -1, 0, 1, 2 }), T.of({ -2.5, -0.5, 0.5, 1.5, 2.5 })

local function clamping()
  return {
    { T(3, 4), 1, 2 },
    { T(3, 4), T(4), T(3, 1) },
    { T(5), min = 0.5 },
    { T(5), max = T(5) },
    on_kink(steps, 0, 1),
    dtypes = "numbers",
  }
end

return {
  add = binary("all", { T(3), 1.5 }, { T(3), T(3), alpha = -2 }),
  sub = binary("numbers", { 1.5, T(3) }, { T(3), T(3), alpha = 0.5 }),
  mul = binary("all", { T(3), -2 }),
  div = dividing({ T(5), T.positive(5), rounding_mode = "trunc" }, { T(5), -1.3, rounding_mode = "floor" }),
  floor_divide = { { T(3, 4), T.positive(3, 4) }, { T(5), -1.3 }, dtypes = "numbers", grad = false },
  fmod = dividing(),
  remainder = dividing(),
  pow = {
    { T.positive(3, 4), T.within(0, 3, 3, 4) },
    { T(5), 2 },
    { T(5), 3 },
    { T(5), 4 },
    { T.positive(5), 0.5 },
    { T.positive(5), -0.5 },
    { T(5), -1 },
    { 2, T(5) },
    on_kink(T.of({ 0, 0, 2 }), T.of({ 0, 2, 0 })),
    dtypes = "numbers",
  },
  neg = unary("numbers"),
  abs = unary("numbers", on_kink(steps)),
  sign = unary("all", on_kink(steps)),
  square = unary("numbers"),
  reciprocal = { { T.positive(3, 4) }, dtypes = "all" },
  maximum = binary("all", on_kink(steps, T.of({ 0, 0, 1, 1 }))),
  minimum = binary("all", on_kink(steps, T.of({ 0, 0, 1, 1 }))),
  clamp = clamping(),
  clip = clamping(),
  clamp_min = binary("numbers", on_kink(steps, 0)),
  clamp_max = binary("numbers", on_kink(steps, 0)),
  lerp = { { T(3, 4), T(3, 4), T.within(-0.5, 1.5, 3, 4) }, { T(3), T(3), 0.25 } },
  addcmul = { { T(3, 4), T(3, 4), T(3, 4) }, { T(3), T(3), T(3), value = -0.5 }, dtypes = "numbers" },
  addcdiv = { { T(3, 4), T(3, 4), T.positive(3, 4) }, { T(3), T(3), T.positive(3), value = 2 } },
  floor = unary("numbers"),
  ceil = unary("numbers"),
  trunc = unary("numbers"),
  round = unary("numbers", on_kink(halves), { T(5), decimals = 2 }, { T.within(-90, 90, 5), decimals = -1 }),
  frac = unary("floats"),
  copysign = binary("numbers"),
  nan_to_num = unary(
    "all",
    on_kink(T.of({ 0 / 0, math.huge, -math.huge, 1 })),
    on_kink(T.of({ 0 / 0, math.huge, -math.huge, 1 }), 1, 2, 3)
  ),
  true_divide = { { T(3, 4), T.positive(3, 4) }, dtypes = "all" },
  float_power = { { T.positive(3, 4), T(3, 4) }, { T(3), 2 }, { 2, T(3) }, dtypes = "numbers" },
  ldexp = { { T(3, 4), T(3, 4) } },
  gcd = {
    { T.within(-60, 60, 3, 4), T.within(-90, 90, 3, 4) },
    dtypes = { "int64", "int32", "int8", "uint8" },
  },
  lcm = { { T.within(-9, 9, 3, 4), T.within(-12, 12, 3, 4) }, dtypes = { "int64", "int32", "int8", "uint8" } },
  fmax = { { T(3, 4), T(3, 4) }, dtypes = "all" },
  fmin = { { T(3, 4), T(3, 4) }, dtypes = "all" },
  heaviside = { { T(3, 4), T(3, 4) }, { T.of({ -1, 0, 2 }), T.of(0.5) }, grad = false, dtypes = "all" },
}
