local T = require("spec.support.sample")

return {
  scaled_dot_product_attention = {
    { T(2, 2, 3, 8), T(2, 2, 5, 8), T(2, 2, 5, 8) },
    { T(2, 4, 3), T(2, 4, 3), T(2, 4, 5), is_causal = true, scale = 0.3 },
    { T(3, 4), T(5, 4), T(5, 4), T.mask(3, 5) },
    { T(2, 2, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4), T(2, 1, 3, 5) },
    { T(1, 4, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4), enable_gqa = true },
    {
      T(2, 3, 4),
      T(2, 5, 4),
      T(2, 5, 4),
      first_key = T.of({ 0, 2, 4 }, "int64"),
      last_key = T.of({ { 2 }, { 9 } }, "int64"),
      torch = "(lambda key: F.scaled_dot_product_attention(a, b, c, (key >= options['first_key'][..., None])"
        .. " & (key <= options['last_key'][..., None])))(torch.arange(1, 6))",
      empty = false,
    },
    tolerance = 10,
  },
  attention_weights = {
    { T(2, 3, 4), T(2, 5, 4), T(3, 5) },
    torch = "(a @ b.mT / 2 + c).softmax(-1)",
    tolerance = 10,
  },
}
