local operators = require("tycho.native").operators
local T = require("spec.support.sample")

return {
  layer_norm = {
    { T(3, 5), { 5 }, T(5), T(5) },
    { T(2, 3, 4), { 3, 4 }, T(3, 4), eps = 0.1 },
    { T(2, 3, 4), { 4 } },
  },
  rms_norm = { { T(3, 5), { 5 }, T(5), eps = 1e-6 }, { T(2, 3, 4), { 3, 4 } } },
  group_norm = { { T(2, 6, 2, 2), 3, T(6), T(6) }, { T(3, 4), 1, eps = 0.1 } },
  group_norm_by_channel = {
    { T(2, 2, 3, 5), T(2, 3, 1), T(2, 3, 1) },
    call = function(...)
      return (operators.group_norm_by_channel(...))
    end,
    torch = "F.group_norm(a.flatten(1, 2), 2, b.flatten(), c.flatten()).reshape(a.shape)",
    empty = false,
  },
  local_response_norm = { { T(2, 5, 2, 2), 3, 0.5 }, { T(2, 5, 3), 4, 1, 0.5, 2 } },
  cosine_similarity = { { T(3, 4), T(3, 4) }, { T(4), T(2, 3, 4), -1 }, { T(3, 1), T(2, 1, 4), 3 } },
  normalize = { { T(3, 4) }, { T(2, 3, 4), 1, 3 }, { T(3, 4), 3, 1 } },
}
