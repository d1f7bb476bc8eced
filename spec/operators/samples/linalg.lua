-- Random matrices may be ill-conditioned, and vectors may have either sign. So most of these prepare the first
-- argument, or reduce the results to something unique, in the same way here and in PyTorch.
local T = require("spec.support.sample")
local native = require("tycho.native")
local ty = require("tycho")

local Z, linalg = T.complex, ty.linalg
local samples = {}

local function identity(a)
  return ty.eye(a:size(-2), a:size(-1), { dtype = a.dtype, device = a.device })
end

-- Each gives the operator's first arguments from `a`.
local prepare = {
  plain = {
    "a",
    function(a)
      return a
    end,
  },
  dominant = {
    "(a + 9 * torch.eye(*a.shape[-2:]))",
    function(a)
      return a + 9 * identity(a)
    end,
  },
  swapped = { -- so that it needs pivots
    "(a + 9 * torch.eye(*a.shape[-2:])).roll(1, -2)",
    function(a)
      return (a + 9 * identity(a)):roll(1, -2)
    end,
  },
  definite = {
    "(a @ a.mH + (a.abs().square().sum((-2, -1), True) / 4 + 1) * torch.eye(a.shape[-1]))",
    function(a)
      return a:matmul(a:adjoint()) + (a:abs():square():sum({ -2, -1 }, true) / 4 + 1) * identity(a)
    end,
  },
  hermitian = {
    "(a + a.mH)",
    function(a)
      return a + a:adjoint()
    end,
  },
  symmetric = {
    "(a + a.mT)",
    function(a)
      return a + a:transpose(-2, -1)
    end,
  },
  bounded = {
    "(8 * a / (a.abs().sum((-2, -1), True) + 1))",
    function(a)
      return 8 * a / (a:abs():sum({ -2, -1 }, true) + 1)
    end,
  },
}
for name, factor in pairs({ lu = "lu_factor", ldl = "ldl_factor" }) do
  local matrix = prepare[name == "lu" and "swapped" or "symmetric"]
  prepare[name] = {
    ("*torch.linalg.%s(%s)"):format(factor, matrix[1]),
    function(a)
      return linalg[factor](matrix[2](a))
    end,
  }
end

-- Each takes the results.
local unique = {
  vectors = {
    "lambda values, vectors: (values, vectors.abs())",
    function(values, vectors)
      return values, vectors:abs()
    end,
  },
  singular_vectors = {
    "lambda u, s, vh: (u[..., : s.shape[-1]].abs(), s, u[..., : s.shape[-1]] @ vh[..., : s.shape[-1], :])",
    function(u, s, vh)
      u, vh = u:narrow(-1, 1, s:size(-1)), vh:narrow(-2, 1, s:size(-1))
      return u:abs(), s, u:matmul(vh)
    end,
  },
  in_any_order = {
    "lambda values, vectors=None: (values / 4).exp().sum(-1) if vectors is None "
      .. "else (values[..., None, :] * vectors.abs()).sum(-1)",
    function(values, vectors)
      return (vectors and values:unsqueeze(-2) * vectors:abs() or (values / 4):exp()):sum(-1)
    end,
  },
  product = {
    "lambda u, s, v: u * s[..., None, :] @ v.mH",
    function(u, s, v)
      return (u * s:unsqueeze(-2)):matmul(v:adjoint())
    end,
  },
}

local function sample(names, matrix, fields, results)
  for name in names:gmatch("%S+") do
    local own = { dtypes = { "float64", "float32" }, tolerance = 5 }
    own.torch = ("(%s)(torch.%s(%s, *args[1:], **options))"):format(
      results and ("lambda y: (%s)(*[y] if torch.is_tensor(y) else y)"):format(unique[results][1])
        or "lambda y: y",
      name,
      prepare[matrix][1]
    )
    function own.call(a, ...)
      local args = { prepare[matrix][2](a) }
      for _, arg in ipairs({ ... }) do
        args[#args + 1] = arg
      end
      local y = { native.operators[name](unpack(args)) }
      return results and { unique[results][2](unpack(y)) } or y
    end
    for key, value in pairs(fields) do
      own[key] = value
    end
    samples[name] = own
  end
end

local A, C = T(2, 3, 3), Z(3, 3)
local squares, shapes = { { A }, { C } }, { { T(2, 4, 3) }, { T(2, 4) }, { Z(3, 2) }, { Z(2, 3) } }

-- ---- Solving ----

sample("linalg.solve_triangular", "dominant", {
  { A, T(2, 3, 2), upper = true },
  { T(3, 3), T(2, 2, 3), upper = false, left = false, unitriangular = true },
  { C, Z(2, 3), upper = true, left = false },
})
sample("linalg.cholesky", "definite", { { A }, { C, upper = true } })
sample("linalg.cholesky_ex", "definite", { { A } })
sample("cholesky_inverse", "definite", {
  { A },
  { T(3, 3), true },
  call = function(a, upper)
    return linalg.cholesky(prepare.definite[2](a), { upper = upper }):cholesky_inverse(upper)
  end,
  torch = ("torch.linalg.cholesky(%s, upper=bool(args[1:])).cholesky_inverse(*args[1:])"):format(
    prepare.definite[1]
  ),
})
sample("cholesky_solve", "definite", {
  { A, T(2, 3, 2) },
  { T(5, 5), T(2, 5, 1) },
  { C, Z(3, 2), true },
  call = function(a, b, upper)
    return b:cholesky_solve(linalg.cholesky(prepare.definite[2](a), { upper = upper }), upper)
  end,
  torch = ("b.cholesky_solve(torch.linalg.cholesky(%s, upper=len(args) > 2), *args[2:])"):format(
    prepare.definite[1]
  ),
})
sample(
  "linalg.solve",
  "swapped",
  { { A, T(2, 3, 2) }, { A, T(3) }, { T(3, 3), T(2, 3, 1) }, { C, Z(2, 3), left = false } }
)
sample("linalg.solve_ex", "swapped", { { A, T(2, 3) } })
sample("linalg.inv linalg.det linalg.slogdet", "swapped", squares)
sample("inverse linalg.inv_ex det slogdet", "swapped", { { A } })
sample("logdet", "dominant", squares)
sample("linalg.tensorinv", "swapped", { { T(3, 3), 1 }, strided = false })
sample("linalg.tensorsolve", "swapped", { { T(3, 3), T(3) }, strided = false })
sample("linalg.lu linalg.lu_factor", "swapped", shapes)
sample("linalg.lu_factor_ex", "swapped", { { A } })
sample("lu_unpack", "lu", { { T(2, 4, 3) } })
sample(
  "linalg.lu_solve",
  "lu",
  { { A, T(2, 3, 2) }, { C, Z(2, 3), left = false }, { C, Z(3, 2), adjoint = true } }
)
sample("linalg.ldl_factor linalg.ldl_factor_ex", "symmetric", { { A }, { C }, grad = false })
sample("linalg.ldl_solve", "ldl", { { A, T(2, 3, 2) }, { C, Z(3, 1) }, grad = false })

-- ---- Orthogonal factors ----

sample(
  "linalg.qr",
  "dominant",
  { shapes[1], shapes[2], shapes[3], shapes[4], { T(4, 2), "complete", grad = false } }
)
sample("geqrf", "dominant", { shapes[1], shapes[4], grad = false })
sample(
  "linalg.householder_product",
  "bounded",
  { { T(2, 4, 3), T.within(0.1, 0.9, 2, 2) }, { Z(3, 2), Z(2) } }
)
sample("orgqr", "bounded", { { T(2, 3, 2), T.within(0.1, 0.9, 2, 2) } })
sample("ormqr", "bounded", {
  { T(2, 4, 3), T.within(0.1, 0.9, 2, 3), T(2, 4, 2) },
  { Z(3, 2), Z(2), Z(2, 3), false },
  { Z(3, 2), Z(2), Z(3, 2), true, true },
})
sample("linalg.eigh", "hermitian", { { A }, { C, "U" } }, "vectors")
sample("linalg.eigvalsh", "hermitian", squares)
sample("linalg.eig linalg.eigvals", "plain", squares, "in_any_order")
sample(
  "linalg.svd",
  "plain",
  { shapes[1], { T(2, 4), false }, shapes[3], { Z(2, 3), false } },
  "singular_vectors"
)
sample("linalg.svdvals", "plain", { shapes[1], shapes[4] })
sample("svd_lowrank", "plain", { { T(2, 4, 3), 3 }, { T(2, 5), 2, 1 } }, "product")
sample("pca_lowrank", "dominant", { { T(2, 5, 3), 3 } }, "product")

-- ---- Any rank ----

sample(
  "linalg.matrix_rank",
  "plain",
  { shapes[1], { T(4, 4), rtol = 0.5 }, { T(4, 4), 3 }, shapes[4], grad = false }
)
sample("linalg.pinv", "dominant", shapes)
sample("pinverse", "dominant", { shapes[1] })
sample("linalg.lstsq", "dominant", {
  { T(2, 4, 3), T(2, 4, 2) },
  { T(2, 4), T(2) },
  { T(4, 2), T(4, 3), driver = "gels" },
  { Z(2, 3), Z(2, 1), driver = "gels" },
  { Z(3, 2), Z(3, 1), driver = "gelsd" },
})

-- ---- Norms and products ----

sample(
  "linalg.vector_norm",
  "plain",
  { { T(2, 3, 4) }, { T(2, 3, 4), 3, { 1, 3 }, true }, { Z(3), -math.huge }, dtypes = "floats" }
)
sample("linalg.matrix_norm", "plain", {
  { T(2, 3, 4) },
  { T(2, 3, 4), "nuc", { 3, 1 }, true },
  { T(3, 4), -1 },
  { T(3, 4), math.huge },
  { Z(3, 2), 2 },
})
sample("linalg.norm", "plain", { { T(2, 3, 4) }, { T(3, 4), -2 }, { T(3, 4), 1, 2 }, { T(3, 4), "fro" } })
-- PyTorch's own has no gradient in these norms.
local condition = ("(lambda m: torch.linalg.matrix_norm(m, b) * torch.linalg.matrix_norm(m.inverse(), b))%s"):format(
  prepare.dominant[1]
)
sample("linalg.cond", "dominant", {
  { A },
  { A, 1, torch = condition },
  { C, "fro", torch = condition },
})
sample("linalg.matrix_power", "dominant", { { A, 3 }, { A, 0 }, { C, -2 } })
sample("matrix_power", "bounded", { { A, 5 } })
sample("linalg.matrix_exp", "bounded", squares)
sample("matrix_exp", "bounded", { { A } })
samples["linalg.multi_dot"] =
  { { { T(2, 3), T(3, 1), T(1, 4) } }, { { T(3), T(3, 2), T(2) } }, tolerance = 4 }
samples["linalg.vander"] = { { T(2, 3) }, { T(3), N = 2 } }
samples["linalg.vecdot"] =
  { { T(2, 3), T(3) }, { Z(2, 3), Z(2, 3), dim = 1, dtypes = { "float64" } }, tolerance = 2 }
samples["linalg.cross"] = { { T(2, 3), T(2, 3) }, tolerance = 2 }
samples["linalg.matmul"] = { { T(2, 3), T(3, 4) }, tolerance = 2 }
samples["linalg.diagonal"] = { { T(2, 3, 4) }, { T(2, 3, 4), offset = 1, dim1 = 1 } }

return samples
