local T = require("spec.support.sample")

local function bags(offsets, options)
  options[1], options[2], options[3] = T.positions(5, 9), T(5, 3), T.of(offsets, "int64")
  options.torch = "F.embedding_bag(a, b, c - 1, **options)"
  return options
end

return {
  embedding_bag = {
    { T.positions(5, 2, 6), T(5, 3) },
    bags({ 1, 4, 4, 9 }, { mode = "sum", per_sample_weights = T(9) }),
    bags({ 1, 3, 3, 10 }, { include_last_offset = true }),
    bags({ 1, 1, 5 }, { mode = "max" }),
    bags({ 1, 2, 5 }, { padding_idx = 2 }),
    { T.positions(3, 4, 2), T(3, 4), mode = "max", padding_idx = -1 },
  },
  add_rows = {
    { T(5, 3), T.positions(5, 7), T.positions(4, 7), 4, T(7) },
    torch = "a.new_zeros(d, 3).index_add(0, c, a[b] * e[:, None])",
    dtypes = { "float32", "float64" },
  },
}
