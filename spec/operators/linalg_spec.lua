-- What the samples are too small or too tame to show: the identities that define each result, at sizes on both
-- sides of where the kernels change their method, and matrices that have no result.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local linalg = ty.linalg

local function near(wanted, got, what)
  local eps = (got.dtype == "float32" or got.dtype == "complex64") and 2 ^ -23 or 2 ^ -52
  local gap = ((wanted - got):abs():max() / wanted:abs():max():clamp(1e-30)):item()
  assert(gap <= eps * 40 * (math.sqrt(got:size(-1)) + 4), ("%s is off by %g"):format(what, gap))
end

local function identity(a, n)
  return ty.eye(n or a:size(-1), { dtype = a.dtype, device = a.device })
end

local function orthonormal(q, what)
  near(identity(q), q:adjoint():matmul(q), what)
end

devices.each("linalg", function(device)
  local function tensor(values, dtype)
    return ty.tensor(values, { device = device, dtype = dtype })
  end

  local function fails(text, fn, ...)
    local args = { ... }
    expect.error(function()
      fn(unpack(args))
      ty.synchronize(device)
    end, text)
  end

  for _, case in ipairs({
    { 1, 1, "float32" },
    { 40, 5, "float32" },
    { 5, 33, "complex64" },
    { 2, 70, "float64" },
    { 1, 70, "complex128" },
    { 1, 270, "float32" },
  }) do
    local count, n, dtype = unpack(case)
    local function random(rows, columns)
      return ty.randn({ count, rows, columns }, { dtype = dtype, device = device })
    end

    describe(("of %d %s matrices of %d rows"):format(count, dtype, n), function()
      local a, b, definite
      before_each(function()
        ty.manual_seed(n)
        a, b = random(n, n) / math.sqrt(n), random(n, 35)
        definite = a:matmul(a:adjoint()) + identity(a)
        a = (a + 3 * identity(a)):flip(2)
      end)

      it("solves from either side, for any layout", function()
        for _, matrix in ipairs({ a, a:transpose(2, 3) }) do
          for _, sides in ipairs({ b, random(35, n):transpose(2, 3), random(n, 1) }) do
            near(sides, matrix:matmul(linalg.solve(matrix, sides)), "solve")
            local rows = sides:transpose(2, 3)
            near(rows, linalg.solve(matrix, rows, { left = false }):matmul(matrix), "solve from the right")
          end
        end
        near(identity(a), linalg.inv(a):matmul(a), "inv")
        near(b, definite:matmul(b:cholesky_solve(linalg.cholesky(definite))), "cholesky_solve")
      end)

      it("has the CPU's LDL factors, with pivots of both kinds, and solves with them", function()
        local x = random(n, n)
        for _, hermitian in ipairs({ false, true }) do
          local matrix, options =
            x + (hermitian and x:adjoint() or x:transpose(2, 3)), { hermitian = hermitian }
          local packed, pivots = linalg.ldl_factor(matrix:tril(), options)
          local solution = linalg.ldl_solve(packed, pivots, b, options)
          local scale = solution:abs():amax({ 2, 3 }, true) * math.sqrt(n)
          near(b / scale + 1, matrix:matmul(solution) / scale + 1, "ldl_solve")
          assert.is_true(n > 70 or pivots:cpu():equal(select(2, linalg.ldl_factor(matrix:cpu(), options))))
          assert.is_true(n == 1 or pivots:lt(0):any():item())
        end
      end)

      it("gives factors whose product is the matrix", function()
        local lower = linalg.cholesky(definite:tril())
        near(definite, lower:matmul(lower:adjoint()), "cholesky")
        near(2 * linalg.diagonal(lower):abs():log():sum(-1), select(2, linalg.slogdet(definite)), "slogdet")
        local _, unswapped, upper = linalg.lu(definite, { pivot = false })
        near(definite, unswapped:matmul(upper), "lu without pivots")
        for _, x in ipairs({ a, random(n, n + 7), random(n + 7, n) }) do
          local p, l, u = linalg.lu(x)
          near(x, p:matmul(l):matmul(u), "lu")
          local q, r = linalg.qr(x, "complete")
          near(x, q:matmul(r), "qr")
          orthonormal(q, "Q")
        end
      end)

      it("finds eigenvectors and singular vectors", function()
        local values, vectors = linalg.eigh(definite:triu(), "U")
        near(definite:matmul(vectors), vectors * values:unsqueeze(2), "eigh")
        orthonormal(vectors, "the eigenvectors")
        near(values, linalg.eigvalsh(definite), "eigvalsh")
        near(values:flip(2), linalg.svdvals(definite), "svdvals")
        values, vectors = linalg.eig(a)
        near(a:to(vectors.dtype):matmul(vectors), vectors * values:unsqueeze(2), "eig")
        near(linalg.diagonal(a):sum(-1) + n, linalg.eigvals(a):sum(-1) + n, "eigvals")
        for _, x in ipairs({ b, b:adjoint() }) do
          local u, s, vh = linalg.svd(x, false)
          near(x, (u * s:unsqueeze(2)):matmul(vh), "svd")
          orthonormal((linalg.svd(x)), "the square U")
        end
      end)

      it("finds the rank and the pseudo-inverse of a product", function()
        local rank = math.ceil(n / 3)
        local x = a:narrow(3, 1, rank):matmul(definite:narrow(2, 1, rank))
        assert.is_true(linalg.matrix_rank(x):eq(rank):all():item())
        near(x, x:matmul(linalg.pinv(x)):matmul(x), "pinv")
        near(x:matmul(b), x:matmul((linalg.lstsq(x, x:matmul(b)))), "lstsq")
      end)

      it("exponentiates each matrix by its own norm", function()
        local scaled = definite * ty.linspace(-2, 0.01, count, { device = device }):view(count, 1, 1)
        local values, vectors = linalg.eigh(scaled)
        near(
          (vectors * values:exp():unsqueeze(2)):matmul(vectors:adjoint()),
          scaled:matrix_exp(),
          "matrix_exp"
        )
      end)

      it("gives the same in a compiled step", function()
        local function everything(x, square)
          local q = linalg.qr(x)
          return {
            linalg.solve(x, b),
            b:cholesky_solve(linalg.cholesky(square)),
            q:abs(),
            linalg.eigvalsh(square),
            linalg.svdvals(x),
            linalg.eigvals(square):abs():sum(-1),
            linalg.ldl_factor(square.real):abs(),
            (x / 3):matrix_exp(),
          }
        end
        expect.same_compiled(everything, function(turn)
          return a * turn, definite * turn
        end, near)
      end)
    end)
  end

  it("names the matrix that is singular or indefinite, and carries on", function()
    for _, n in ipairs({ 3, 70 }) do
      for _, count in ipairs({ 2, 9 }) do
        local x = ty.eye(n, { device = device }):tile(count, 1, 1)
        x[{ 2, n - 1, n - 1 }] = 0
        local b, singular = x:narrow(3, 1, 2), "matrix 2 of the batch is singular: element " .. n - 1
        fails(singular, linalg.inv, x)
        fails(singular, linalg.solve, x, b)
        fails(singular, linalg.lu_factor, x)
        fails(singular, linalg.ldl_factor, x)
        fails(singular, linalg.solve_triangular, x, b, { upper = true })
        fails(singular, linalg.lstsq, x, b, { driver = "gels" })
        fails(singular, ty.cholesky_solve, b, x)
        fails("matrix 2 of the batch is not positive definite", linalg.cholesky, x)
        for _, name in ipairs({ "inv_ex", "cholesky_ex" }) do
          assert.same({ 0, n - 1 }, select(2, linalg[name](x)):narrow(1, 1, 2):totable())
        end
        assert.same({ 1, 0 }, x:det():narrow(1, 1, 2):totable())
        assert.same({ 1, math.huge }, linalg.cond(x, 1):narrow(1, 1, 2):totable())
      end
    end
    expect.close({ { 0.5 } }, linalg.inv(tensor({ { 2 } })))
  end)

  it("reports an indefinite matrix from a compiled step", function()
    local step = ty.compile(function(x)
      return linalg.cholesky(x * 4):sum()
    end)
    for _ = 1, 3 do
      expect.close(4, step(tensor({ { 1, 0 }, { 0, 1 } })))
      fails("the matrix is not positive definite", step, tensor({ { 1, 2 }, { 2, 1 } }))
    end
  end)

  it("refuses to decompose NaN and infinities, and lets them through elsewhere", function()
    for _, bad in ipairs({ 0 / 0, math.huge }) do
      local x = tensor({ { 2, 0 }, { bad, 2 } })
      for _, name in ipairs({ "svd", "svdvals", "eig", "eigvals", "eigh", "eigvalsh", "pinv", "matrix_rank" }) do
        fails("holds NaN or an infinity", linalg[name], x)
      end
      fails("not positive definite", linalg.cholesky, x)
      assert.is_false(x:matrix_exp():isfinite():all():item())
      assert.is_false(linalg.qr(x):isfinite():all():item())
    end
  end)

  it("decomposes matrices whose squares would overflow or vanish", function()
    for _, shape in ipairs({ { 3, 4, 4 }, { 3, 40, 40 }, { 1, 260, 260 } }) do
      local x = ty.randn(shape, { device = device })
      for _, scale in ipairs({ 1e25, 1e-25 }) do
        near(linalg.svdvals(x), linalg.svdvals(x * scale) / scale, "svdvals")
        near(linalg.eigvalsh(x), linalg.eigvalsh(x * scale) / scale, "eigvalsh")
        near(linalg.eigvals(x):abs():sum(-1), linalg.eigvals(x * scale):abs():sum(-1) / scale, "eigvals")
        near(x, ty.matmul(linalg.qr(x * scale)) / scale, "qr")
      end
    end
  end)

  it("gives orthonormal vectors for a matrix of low rank", function()
    for _, n in ipairs({ 4, 40, 370 }) do
      for _, value in ipairs({ 0, 1 }) do
        local x = ty.full({ 3, n + 1, n }, value, { device = device })
        local u, s, vh = linalg.svd(x, false)
        orthonormal(u, "U")
        orthonormal(vh, "Vh")
        near(x + n, (u * s:unsqueeze(2)):matmul(vh) + n, "svd") -- errors go with the norm, which is n
        orthonormal((linalg.qr(x)), "Q")
        assert.same({ value, value, value }, linalg.matrix_rank(x):totable())
        assert.same({ 0, 0, 0 }, x:narrow(2, 1, n):det():totable())
      end
    end
  end)

  it("has the cofactors as the gradient of a singular matrix's determinant", function()
    local x = tensor({ { 1, 2 }, { 2, 4 } }):requires_grad_()
    expect.close({ { 4, -2 }, { -2, 1 } }, ty.grad(x:det(), { x })[1])
  end)

  it("takes more matrices than a library does in one call", function()
    local x = ty.range(1, 70000, { device = device }):view(-1, 1, 1) * tensor({ { 2, 1 }, { 1, 2 } })
    local lower = linalg.cholesky(x)
    near(x, lower:matmul(lower:adjoint()), "cholesky")
    near(identity(x), x:inverse():matmul(x), "inverse")
    local values = x:select(2, 1):select(2, 2):unsqueeze(2) * tensor({ 1, 3 })
    near(values, linalg.eigvalsh(x), "eigvalsh")
    near(values:flip(2), linalg.svdvals(x), "svdvals")
  end)

  it("keeps its precision under TF32 and autocast", function()
    local x = ty.randn({ 64, 64 }, { device = device })
    ty.set_tf32(true)
    local q, r = ty.autocast("bfloat16", linalg.qr, x)
    ty.set_tf32(false)
    near(x, q:matmul(r), "qr")
  end)

  it("refuses pivots that no factorisation gives", function()
    local x, b = tensor({ { 1, 2 }, { 2, 1 } }), tensor({ { 1 }, { 1 } })
    for _, pivots in ipairs({ { 0, 2 }, { 1, 3 }, { 1, -2 } }) do
      fails("where no factorisation would", linalg.lu_solve, x, tensor(pivots, "int32"), b)
      fails("where no factorisation would", linalg.ldl_solve, x, tensor(pivots, "int32"), b)
    end
  end)

  it("refuses a gradient that depends on an arbitrary phase", function()
    local x = ty.randn({ 3, 3 }, { dtype = "complex64", device = device, requires_grad = true })
    fails("depends on the phase", ty.grad, select(2, linalg.eigh(x)).imag:sum(), { x })
  end)

  it("says what is wrong with its arguments", function()
    local wide = ty.ones({ 2, 3 }, { device = device })
    fails("A must be square, got float32[2, 3]", linalg.inv, wide)
    fails("A must be a matrix or a batch of them", linalg.svd, wide[1])
    fails("convert it with :float()", linalg.qr, wide:half())
    fails("convert it with :float()", linalg.pinv, wide:long())
    fails("B must have as many rows as", linalg.solve, identity(wide), wide)
    fails("do not broadcast", linalg.solve, identity(wide):expand(2, 3, 3), identity(wide):expand(4, 3, 3))
    fails("a matrix norm is", linalg.matrix_norm, wide, 3)
  end)

  it("learns a Gaussian process's noise in a compiled step", function()
    ty.manual_seed(1)
    local x = ty.linspace(0, 6, 80, { device = device }):unsqueeze(2)
    local y, gaps = x:sin() + 0.2 * ty.randn_like(x), (x - x:t()):square()
    local logs = ty.parameter(tensor({ 0, 0 }))
    local optimiser = ty.optim.Adam({ logs }, { lr = 0.1 })
    local step = ty.compile(function()
      local lower = linalg.cholesky((-gaps * logs[1]:exp()):exp() + logs[2]:exp() * identity(gaps))
      optimiser:zero_grad();
      (0.5 * (y * y:cholesky_solve(lower)):sum() + lower:diagonal():log():sum()):backward()
      optimiser:step()
    end)
    for _ = 1, 100 do
      step()
    end
    expect.close((y - x:sin()):std():item(), math.exp(logs[2]:item() / 2), 0.02)
  end)
end)
