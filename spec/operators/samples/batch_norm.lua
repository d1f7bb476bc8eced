local operators = require("tycho.native").operators
local T = require("spec.support.sample")

local function mean()
  return T.constant(T(3))
end

local function variance()
  return T.constant(T.positive(3))
end

return {
  batch_norm = {
    { T(4, 3, 2, 2), mean(), variance(), T(3), T(3), true },
    { T(4, 3, 2, 2), mean(), variance(), T(3), T(3), false },
    { T(5, 3), mean(), variance(), training = true, eps = 0.1 },
    { T(5, 3), mean(), variance() },
  },
  batch_norm_training = {
    { T(4, 3, 2), mean(), variance(), T(3), T(3) },
    call = function(...)
      return (operators.batch_norm_training(...))
    end,
    torch = "F.batch_norm(a, b, c, d, e, True)",
    empty = false,
  },
  instance_norm = {
    { T(2, 3, 2, 3), weight = T(3), bias = T(3) },
    { T(2, 3, 5), mean(), variance(), T(3), T(3) },
    { T(2, 3, 5), mean(), variance(), use_input_stats = false },
  },
}
