-- The special functions' relative errors, on both sides of each change of method, against mpmath.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

local special = ty.special

local function by_shape(a, x)
  a = a:clone():requires_grad_()
  return ty.grad(ty.igamma(a, x):sum(), { a })[1]
end

-- Each shape, at so many standard deviations from the mean.
local shapes, limits = {}, {}
for _, a in ipairs({ 0.01, 0.5, 1, 3, 19, 21, 900, 1.1e5 }) do
  for _, away in ipairs({ -5, -0.6, 0, 0.4, 1.5, 9 }) do
    shapes[#shapes + 1], limits[#limits + 1] = a, math.max(a + away * math.sqrt(a), a / 100)
  end
end

local signed = { -85, -21, -19, -11.5, -1, 1e-12, 0.3, 10.5, 50 }
local upper = "gammainc(a, b, inf, regularized=True)"
local functions = {
  { "erfcx", "exp(a * a) * erfc(a)", { -9, -0.5, 0, 0.7, 9.9, 10.1, 19, 21, 1e4 } },
  { "log_ndtr", "log(ncdf(a))", { -1e4, -30, -1.1, -0.9, 0, 3, 7 } },
  { "ndtri", "sqrt(2) * erfinv(2 * a - 1)", { 1e-20, 1e-5, 0.24, 0.26, 0.49999, 0.6, 0.99999 } },
  { "digamma", "digamma(a)", { -1000.25, -2.25, -1e-9, 1e-9, 1, 3, 9.5, 10.5, 1e12 } },
  { "zeta", "zeta(a, b)", { 1.01, 2, 2.5, 17, 40, 3, 2, 4 }, { 1, 1e-3, 12, 0.9, 2, -2.25, 1e9, -7.5 } },
  { "i0", "besseli(0, a)", signed },
  { "i1e", "besseli(1, a) * exp(-abs(a))", signed },
  { "sinc", "sincpi(a)", { -1e-9, 0.3, 1000.25 } },
  { "gammainc", "1 - " .. upper, shapes, limits },
  { "gammaincc", upper, shapes, limits },
  {
    "gammainc's derivative by its shape",
    "-diff(lambda a: " .. upper .. ", a, h=mpf(1e-12))",
    shapes,
    limits,
    run = by_shape,
    tolerance = 1e-8,
  },
}

devices.each("a special function", function(device)
  for _, entry in ipairs(functions) do
    torch.it(entry[1] .. " is accurate in both precisions", function()
      local a, b =
        ty.tensor(entry[3], { dtype = "float32" }), ty.tensor(entry[4] or entry[3], { dtype = "float32" })
      local wanted = torch.eval(
        [[
        import mpmath
        mpmath.mp.dps = 45
        at = lambda a, b: float(eval(code, {**vars(mpmath), "a": mpmath.mpf(a), "b": mpmath.mpf(b)}).real)
        torch.tensor(list(map(at, a.tolist(), b.tolist())), dtype=torch.float64) ]],
        { code = entry[2], a = a, b = b }
      )
      for dtype, tolerance in pairs({ float32 = 1e-5, float64 = entry.tolerance or 1e-12 }) do
        local got = (entry.run or special[entry[1]])(a:to(device, dtype), entry[4] and b:to(device, dtype))
        local errors = (got:cpu():double() - wanted):abs()
          / wanted:abs():clamp_min(ty.finfo(dtype).tiny / tolerance)
        local worst, at = errors:max(1)
        assert(worst:item() < tolerance, ("%s: off by %g at point %d"):format(dtype, worst:item(), at:item()))
      end
    end)
  end

  it("refuses a derivative that it does not know", function()
    local s = ty.full({ 2 }, 2, { device = device, requires_grad = true })
    expect.error(function()
      special.zeta(s, 1):sum():backward()
      ty.synchronize(device)
    end, "no derivative by its exponent")
  end)
end)
