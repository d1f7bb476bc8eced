local T = require("spec.support.sample")

local function integers(...)
  return T.of({ ... }, "int64")
end

local samples = {
  scatter_reduce = { dtypes = "numbers" },
  index_reduce = {},
  scatter_combined = {
    { T(3, 4), 2, T.positions(4, 3, 5), T(3, 5), "amin" },
    torch = "a.scatter_reduce(b, c, d, e)",
  },
}
for how in ("amax mean sum prod amin"):gmatch("%a+") do
  table.insert(samples.scatter_reduce, { T(3, 4), 2, T.positions(4, 3, 5), T(3, 5), how })
  table.insert(
    samples.scatter_reduce,
    { T(4, 3), 1, T.positions(4, 3, 2), T(3, 2), how, include_self = false }
  )
  if how ~= "sum" then
    table.insert(
      samples.index_reduce,
      { T(3, 4), 2, T.positions(4, 5), T(3, 5), how, include_self = #how == 4 }
    )
    table.insert(samples.index_reduce, { T(4, 2), 1, T.positions(4, 5), T(5, 2), how, include_self = false })
  end
end
for _, case in ipairs({
  { T.of({ 2, 0, 3, 0 }), 1, integers(1, 1, 2, 3, 3, 4), T.of({ 0, 5, 2, 0, 0, 0 }), "prod" },
  { T.of({ 2, 1 }), 1, integers(1, 1, 2, 2), T.of({ 2, 2, 3, 3 }), "amax", gradcheck = false },
  { T.of({ 2, 1 }), 1, integers(1, 1, 2), T.of({ 0 / 0, 3, 0 }), "amin", grad = false },
}) do
  case.torch = "a.scatter_reduce(b, c - 1, d, e)"
  table.insert(samples.scatter_reduce, case)
end

return samples
