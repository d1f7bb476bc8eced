local T = require("spec.support.sample")

return {
  poisson = { { T.within(0, 40, 3, 4) }, random = true, grad = false },
  binomial = {
    { T.constant(T.of({ 0, 5, 64, 200 })), T.within(0, 1, 3, 4) },
    random = true,
    grad = false,
  },
  -- Its gradient is not that of one draw's arithmetic, and distributions_spec.lua checks it.
  log_gamma_draw = {
    { T.within(0.2, 5, 3, 4) },
    random = true,
    grad = false,
    torch = false,
    dtypes = { "float32", "float64" },
  },
  check_range = { { T(3, 4), -3, T.within(3, 4, 4), false, "out of range" }, grad = false, torch = false },
}
