local T = require("spec.support.sample")

local Z, wide = T.complex, { "float32", "float64" }

return {
  complex = { { T(3, 4), T(4) }, dtypes = wide },
  polar = { { T.positive(3, 4), T(3, 1) }, dtypes = wide },
  real = { { Z(3, 4) }, { T(3) }, dtypes = wide },
  imag = { { Z(3, 4) }, { Z() }, dtypes = wide },
  view_as_real = { { Z(3, 4) }, { Z() }, dtypes = wide },
  view_as_complex = { { T(3, 4, 2) }, { T(2) }, dtypes = wide, strided = false },
  conj = { { Z(3, 4) }, { T(3) }, dtypes = wide },
  conj_physical = { { T(3) }, { Z(3, 4) }, dtypes = wide },
  resolve_conj = { { Z(3, 4) }, dtypes = wide },
  adjoint = { { Z(2, 3, 4) }, { T(3, 4) }, dtypes = wide },
  angle = { { Z(3, 4) }, { T(3, 4) }, dtypes = wide },
  sgn = { { T(3, 4), torch = "a.sign()" }, { Z(3, 4) }, dtypes = wide },
  isreal = { { Z(3, 4) }, { T(3) }, dtypes = wide },
  vdot = { { Z(5), Z(5) }, { T(5), T(5) }, dtypes = wide },
  cfloat = { { T(3, 4) }, { Z(3) }, dtypes = { "float32" }, gradcheck = false },
  cdouble = { { T(3, 4) }, { Z(3) } },
}
