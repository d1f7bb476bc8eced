local operators = require("tycho.native").operators
local T = require("spec.support.sample")

return {
  linear_cross_entropy = {
    { T(4, 3), T(5, 3), T.positions(5, 4), torch = "F.cross_entropy(F.linear(a, b), c)" },
    { T(4, 3), T(5, 3), T.within(0, 1, 4, 5), torch = "F.cross_entropy(F.linear(a, b), c)" },
    { T(3), T(5, 3), T.positions(5), torch = "F.cross_entropy(F.linear(a, b), c)" },
    {
      T(2, 4, 3),
      T(5, 3),
      T.positions(5, 2, 4),
      reduction = "none",
      label_smoothing = 0.2,
      torch = "F.cross_entropy(F.linear(a, b).mT, c, **options)",
    },
  },
  linear_row_losses = {
    { T(4, 3), T(5, 3), T.positions(5, 4) },
    call = function(x, matrix, labels)
      return operators.linear_row_losses(x, labels, nil, -100, "none", 0, matrix):squeeze(2):to(x.dtype)
    end,
    torch = "F.cross_entropy(F.linear(a, b), c, reduction='none')",
  },
}
