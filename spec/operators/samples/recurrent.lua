local T = require("spec.support.sample")

local function weight(...)
  return T.within(-1, 1, ...)
end

return {
  recurrent_cell = {
    {
      "tanh",
      T(2, 3),
      weight(4, 3),
      weight(4, 4),
      T(4),
      T(4),
      T(2, 4),
      torch = "torch.rnn_tanh_cell(b, g, c, d, e, f)",
    },
    {
      "gru",
      T(2, 3),
      weight(6, 3),
      weight(6, 2),
      T(6),
      T(6),
      T(2, 2),
      torch = "torch.gru_cell(b, g, c, d, e, f)",
    },
    {
      "lstm",
      T(2, 3),
      weight(8, 3),
      weight(8, 2),
      T(8),
      T(8),
      T(2, 2),
      T(2, 2),
      torch = "torch.lstm_cell(b, (g, h), c, d, e, f)",
    },
    empty = false,
    tolerance = 4,
  },
  recurrent_layer = {
    { "gru", T(3, 2, 3), weight(6, 3), weight(6, 2), T(6), T(6), T(2, 2) },
    torch = "(lambda y, last: (y, last[0]))(*torch.gru(b, g[None], [c, d, e, f], True, 1, 0.0, True, False, False))",
    grad = 1,
    empty = false,
    tolerance = 4,
  },
}
