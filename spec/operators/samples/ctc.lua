local T = require("spec.support.sample")
local operators = require("tycho.native").operators

local function integers(...)
  return T.of({ ... }, "int64")
end

local padded, joined = integers({ 2, 2, 4 }, { 3, 1, 1 }, { 1, 1, 1 }), integers(2, 2, 4, 3)

-- The gradient is that of a loss whose input stays normalised.
return {
  ctc_loss = {
    { T(6, 3, 4), padded, integers(6, 4, 2), integers(3, 1, 0) },
    { T(6, 3, 4), joined, { 5, 0, 2 }, { 3, 0, 1 }, reduction = "none" },
    { T(3, 2, 4), joined, integers(3, 3), integers(3, 1), reduction = "sum", zero_infinity = true },
    { T(2, 1, 4), joined, { 2 }, { 4 }, reduction = "none", grad = false },
    { T(5, 4), integers(1, 2), { 5 }, { 2 }, blank = 4, reduction = "none" },
    {
      T(90, 1, 5),
      T.positions(4, 1, 70),
      { 90 },
      { 70 },
      blank = 5,
      torch = "F.ctc_loss(a.log_softmax(-1), b, c, d, 4)",
    },
    call = function(x, ...)
      return operators.ctc_loss(x:log_softmax(-1), ...)
    end,
    torch = "F.ctc_loss(a.log_softmax(-1), b - 1, c, d, **options)",
    grad = 1,
    tolerance = 4,
  },
  ctc_paths = {
    { T(6, 3, 4), padded, integers(6, 4, 2), integers(3, 1, 0) },
    call = function(x, ...)
      return (operators.ctc_paths(x:log_softmax(-1), ...))
    end,
    torch = "F.ctc_loss(a.log_softmax(-1), b - 1, c, d, reduction='none')",
    dtypes = { "float32", "float64" },
    grad = 1,
  },
}
