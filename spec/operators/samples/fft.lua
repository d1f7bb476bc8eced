local T = require("spec.support.sample")

local Z, wide = T.complex, { "float32", "float64" }

local samples = {
  ["fft.fftfreq"] = { { 5 }, { 8, 0.25, dtype = "float64" }, { 1 } },
  ["fft.rfftfreq"] = { { 5 }, { 8, 0.25, dtype = "float64" } },
  ["fft.fftshift"] = { { T(3, 4) }, { Z(2, 5), 2 }, { T(2, 3, 4), { 1, -1 } }, dtypes = wide },
  ["fft.ifftshift"] = { { T(3, 4) }, { Z(2, 5), 2 }, dtypes = wide },
  fourier = {
    { Z(2, 3), "to_reals", 1, 4, 1, 0.5 },
    torch = "torch.fft.irfft(a * torch.tensor([1, 0.5, 1]), d, norm='forward')",
    dtypes = wide,
    empty = false,
  },
}

-- The input of each takes no symmetry for granted.
for name, X in pairs({ fft = Z, ifft = Z, rfft = T, irfft = Z, hfft = Z, ihfft = T }) do
  samples["fft." .. name] = {
    { X(3, 6) },
    { T(5, 2), 7, 1, "ortho" },
    { X(2, 5), n = 3, norm = "forward" },
    dtypes = wide,
    tolerance = 4,
  }
  samples["fft." .. name .. "2"] =
    { { X(2, 3, 4) }, { X(4, 2, 3), { 2, 5 }, { 3, 1 } }, dtypes = wide, tolerance = 4 }
  samples["fft." .. name .. "n"] = {
    { X(3, 2, 4), norm = "ortho" },
    { X(2, 3, 2, 3), s = { -1, 2, 3, 3 } },
    dtypes = wide,
    tolerance = 4,
  }
end

return samples
