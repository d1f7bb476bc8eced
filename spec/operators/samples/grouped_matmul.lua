local T = require("spec.support.sample")

local function ends(...)
  return T.of({ ... }, "int64")
end

local by_rows = "torch.cat([x @ w for x, w in zip(a.tensor_split(%s), b)])"

return {
  grouped_matmul = {
    { T(5, 4), T(3, 4, 2), ends(2, 2, 5) },
    torch = by_rows:format("c[:-1]"),
    empty = false,
    strided = false,
    tolerance = 2,
  },
  grouped_linear = {
    { T(5, 4), T(3, 2, 4), offs = ends(2, 2, 5) },
    torch = "torch.cat([x @ w.T for x, w in zip(a.tensor_split([2, 2]), b)])",
    empty = false,
    tolerance = 2,
  },
  grouped_mm = {
    { T(5, 4), T(3, 4, 2), offs = ends(2, 2, 5), torch = by_rows:format("[2, 2]") },
    {
      T(3, 5),
      T(5, 2),
      offs = ends(0, 3, 4),
      torch = "torch.stack([a[:, i:j] @ b[i:j] for i, j in [(0, 0), (0, 3), (3, 4)]])",
    },
    { T(2, 3, 4), T(4, 5), offs = ends(1, 5), torch = "torch.cat([a[0] @ b[:, :1], a[1] @ b[:, 1:]], 1)" },
    { T(2, 3, 4), T(2, 4, 5), torch = "a @ b" },
    empty = false,
    tolerance = 2,
  },
}
