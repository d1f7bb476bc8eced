local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local fft = ty.fft

-- The transform of the last dimension, as a product with the matrix of its definition.
local function by_definition(x)
  local n = x:size(-1)
  local steps = ty.arange(0, n, { dtype = "float64" })
  local angles = ty.outer(steps, steps):remainder(n) * (-2 * math.pi / n)
  return x:cpu():cdouble():matmul(ty.polar(ty.ones_like(angles), angles))
end

local function relative_error(wanted, got)
  return ((got:cpu():to(wanted.dtype) - wanted:cpu()):norm() / wanted:norm():cpu()):item()
end

devices.each("Fourier transforms", function(device)
  local emulated = device ~= "cpu" and os.getenv("TYCHO_EMULATED")
  local function random(shape, dtype)
    return ty.randn(shape, { dtype = dtype, device = device })
  end

  before_each(function()
    ty.manual_seed(1)
  end)

  for complex, limit in pairs({ complex64 = 2e-6, complex128 = 1e-14 }) do
    it("follow the definition at any length in " .. complex, function()
      for _, n in ipairs(emulated and { 1, 2, 7, 12 } or { 1, 2, 3, 7, 16, 30, 97, 400, 509 }) do
        local z, bins = random({ 19, n }, complex), math.floor(n / 2) + 1
        assert.is_true(relative_error(by_definition(z), fft.fft(z)) < limit, "fft of " .. n)
        assert.is_true(relative_error(z, fft.ifft(fft.fft(z))) < limit, "ifft of " .. n)
        local half = fft.rfft(z.real)
        assert.is_true(relative_error(by_definition(z.real):narrow(2, 1, bins), half) < limit, "rfft of " .. n)
        assert.is_true(relative_error(z.real, fft.irfft(half, n)) < limit, "irfft of " .. n)
      end
    end)
  end

  it("put a long tone of prime length into its one bin", function()
    local n = emulated and 101 or 100003
    local turns = (ty.arange(0, n, { dtype = "float64", device = device }) * 77):remainder(n) / n
    local spectrum = fft.fft((2i * math.pi * turns):exp(), { norm = "forward" })
    spectrum[78] = spectrum[78] - 1
    assert.is_true(spectrum:abs():amax():item() < 1e-13)
  end)

  it("are one transform after another over several dimensions, of any sizes", function()
    for _, shape in ipairs({ { 2, 3, 5, 4 }, { 2, 1, 4, 1 }, { 1, 4, 1, 3 }, { 1, 1, 1, 1 }, { 2, 3, 4, 2 } }) do
      local z = random(shape, "complex128")
      expect.close(fft.fft(fft.fft(fft.fft(z), nil, 2), nil, 3), fft.fftn(z, { dim = { 2, 3, 4 } }), 1e-12)
      expect.close(fft.fft(fft.rfft(z.real), nil, 3), fft.rfft2(z.real), 1e-12)
      for _, n in ipairs({ 1, 2, 5, 6 }) do -- z is the spectrum of no real signal
        local stepwise = fft.irfft(fft.ifft2(z, { dim = { 2, 3 } }), n)
        expect.close(stepwise, fft.irfftn(z, { -1, -1, n }), 1e-12)
      end
    end
  end)

  it("leave their input alone, wherever it starts", function()
    local x = random({ 17 }):narrow(1, 2, 16)
    local spectrum = fft.rfft(x)
    local kept = spectrum:clone()
    expect.close(x, fft.irfft(spectrum, { norm = "forward" }) / 16)
    assert.is_true(spectrum:equal(kept))
    local step = ty.compile(function(signal)
      return fft.irfft(fft.rfft(signal) * 2) + 1
    end)
    for start = 1, 4 do
      x = random({ 20 }):narrow(1, start, 16)
      expect.close(x * 2 + 1, step(x))
    end
  end)

  it("compute half precision and integers in float32, also under autocast", function()
    local wanted = ty.tensor({ 6, -2 + 2i, -2 })
    for _, dtype in ipairs({ "bfloat16", "float16", "int64", "uint8" }) do
      local y = ty.autocast("bfloat16", fft.rfft, ty.arange(0, 4, { device = device }):to(dtype))
      assert.equal("complex64", y.dtype)
      expect.close(wanted, y)
    end
  end)

  it("keep a compiled step working while many other shapes come and go", function()
    local step = ty.compile(function(x)
      return fft.irfft(fft.rfft(x * 2) * 3, 6) + 1
    end)
    local x = random({ 2, 6 })
    step(x)
    for rows = 1, 270 do
      fft.rfft(ty.empty({ rows, 2 }, { device = device }))
    end
    expect.close(x * 6 + 1, step(x))
  end)

  it("say what is wrong with a call", function()
    local x = random({ 2, 4 })
    for message, call in pairs({
      ["must be 1 or more, got 0"] = { fft.fft, x, 0 },
      ["must be 1 or more, got -1"] = { fft.fft, x, -1 },
      ["length along dimension 2"] = { fft.irfft, x:narrow(2, 1, 1) },
      ["x must be real"] = { fft.rfft, x:cfloat() },
      ["cannot transform 2 dimensions"] = { fft.fft2, x[1] },
      ["cannot transform 1 dimension"] = { fft.fft, x[1][1] },
      ["s has 1 sizes for 2 dimensions"] = { fft.fft2, x, { 3 } },
      ["named twice"] = { fft.fftn, x, { dim = { 1, -2 } } },
      ["backward|ortho|forward"] = { fft.fft, x, { norm = "none" } },
      ["shorter than one frame"] = { ty.stft, x, 8, { center = false } },
      ["window must be a vector of win_length, 4"] = { ty.stft, x, 4, { window = x } },
      ["x must be complex"] = { ty.istft, x, 2 },
      ["makes 5 bins"] = { ty.istft, x:cfloat(), 8 },
    }) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, message)
    end
  end)

  it("restore a signal from its short-time spectra", function()
    local x = random({ 2, 3, 50 })
    for _, hop in ipairs({ 1, 3, 6 }) do
      local window = ty.hann_window(10, { device = device })
      local spectra = x:stft(12, hop, 10, window)
      assert.same({ 2, 3, 7, math.floor(50 / hop) + 1 }, spectra.shape)
      expect.close(x, spectra:istft(12, hop, 10, window, { length = 50 }), 2e-5)
    end
  end)

  it("refuse to restore a sample that no window covers", function()
    local options = { window = ty.hann_window(8, { device = device }), center = false }
    expect.error(function()
      random({ 32 }):stft(8, options):istft(8, options)
      ty.synchronize(device)
    end, "every window is zero at sample 1")
  end)
end)

describe("Fourier transforms on the CPU", function()
  it("give the same bits on any number of threads", function()
    local z, threads = ty.randn({ 3, 37, 600 }, { dtype = "complex64" }), ty.get_num_threads()
    ty.set_num_threads(1)
    local alone = fft.irfft2(fft.fft2(z))
    ty.set_num_threads(5)
    local shared = fft.irfft2(fft.fft2(z))
    ty.set_num_threads(threads)
    assert.is_true(alone:equal(shared))
  end)
end)
