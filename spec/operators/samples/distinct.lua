local T = require("spec.support.sample")

local ties = T.of({ { 2, 1, 1, 1, 2 }, { 0, 3, 3, 0, 0 }, { 5, 4, 4, 4, 5 } })

local function from_one(call)
  return "(lambda v, i, n: (v, i + 1, n))(*a." .. call .. "(*args[1:], **options))"
end

return {
  unique = {
    { T(4, 5) },
    { ties, true, true, true, torch = from_one("unique") },
    { ties, return_counts = true },
    { ties, true, true, true, 2, torch = from_one("unique") },
    { T.mask(40, 5), true, true, true, 1, torch = from_one("unique") },
    { T(), true, true, true, torch = from_one("unique") },
    dtypes = "all",
    grad = false,
  },
  unique_consecutive = {
    { T(4, 5) },
    { ties, true, true, torch = from_one("unique_consecutive") },
    { ties, true, true, 2, torch = from_one("unique_consecutive") },
    dtypes = "all",
    grad = false,
  },
  isin = {
    { T(3, 4), T(2, 3) },
    { ties, T.of({ 3, 0 / 0, 1 }), invert = true },
    { T.positions(70, 9, 9), T.positions(70, 40) },
    { T.positions(70, 9, 9), T.positions(70, 40), invert = true },
    { ties, 4 },
    { 4, ties },
    dtypes = "numbers",
  },
}
