local T = require("spec.support.sample")

local function triangle()
  return { { T(3, 4, 5) }, { T(4, 3), -1 }, { T(3, 4), 2 }, dtypes = "all" }
end

return {
  tril = triangle(),
  triu = triangle(),
  diagonal = { { T(3, 4, 5), 1, 3, 2 }, { T(3, 4) }, { T(4, 3), -2 }, { T(2, 2), 5 }, dtypes = "all" },
  diag_embed = { { T(2, 3) }, { T(2, 3), -1, 3, 1 }, dtypes = "all" },
  diag = { { T(3) }, { T(3), 2 }, { T(3, 4), -1 }, dtypes = "all" },
  trace = { { T(3, 4) }, dtypes = "numbers" },
  diagflat = { { T(2, 2) }, { T(3), -1 } },
}
