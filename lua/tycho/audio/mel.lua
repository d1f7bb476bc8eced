---Mel spectrograms. The Fourier transform is a matrix product, so it runs on every device and has gradients.
local ty = require("tycho")

local FRAMES_AT_ONCE = 8192 -- bounds the temporaries of a long recording
local SLANEY_STEP = math.log(6.4) / 27

local scales = {
  htk = {
    to_mel = function(hertz)
      return 2595 * math.log10(1 + hertz / 700)
    end,
    to_hertz = function(mels)
      return ((mels * (math.log(10) / 2595)):exp() - 1) * 700
    end,
  },
  slaney = { -- linear up to 1000 Hz, which is 15 mels
    to_mel = function(hertz)
      return hertz < 1000 and hertz * 0.015 or 15 + math.log(hertz / 1000) / SLANEY_STEP
    end,
    to_hertz = function(mels)
      return ty.where(mels:lt(15), mels / 0.015, ((mels - 15) * SLANEY_STEP):exp() * 1000)
    end,
  },
}

---Triangles over the frequencies, [n_mels, bins], whose corners are evenly spaced in mels.
local function filter_bank(args, bins, exact)
  local scale = scales[args.mel_scale]
  local mels = ty.linspace(scale.to_mel(args.f_min), scale.to_mel(args.f_max), args.n_mels + 2, exact)
  local low, peak, high = unpack(scale.to_hertz(mels):unfold(1, 3, 1):split(1, 2))
  local hertz = ty.arange(0, bins, exact) * (args.sample_rate / args.n_fft)
  local filters = ty.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)):clamp(0)
  return args.norm and filters * 2 / (high - low) or filters
end

---Each bin's cosine and then each bin's sine, [2 * bins, n_fft], under a centred periodic Hann window.
local function fourier_basis(args, bins, exact)
  local n, spare = args.n_fft, args.n_fft - args.win_length
  local window = (ty.arange(0, args.win_length, exact) * (math.pi / args.win_length)):sin():square()
  local angles = ty.outer(ty.arange(0, bins, exact), ty.arange(0, n, exact)):remainder(n) * (2 * math.pi / n)
  return ty.cat({ angles:cos(), angles:sin() }) * window:pad({ math.floor(spare / 2), math.ceil(spare / 2) })
end

---@param x tycho.Tensor Float32 or float64 [rows, samples].
---@param args table The checked options of `ty.audio.mel_spectrogram`.
---@return tycho.Tensor powers Shape [rows, n_mels, frames].
return function(x, args)
  local half, exact = math.floor(args.n_fft / 2), { dtype = "float64", device = x.device }
  local basis = fourier_basis(args, half + 1, exact):to(x.dtype)
  local filters = filter_bank(args, half + 1, exact):to(x.dtype)
  x = args.center and x:pad({ half, half }, args.pad_mode) or x
  local parts = {}
  for i, frames in ipairs(x:unfold(2, args.n_fft, args.hop_length):split(FRAMES_AT_ONCE, 2)) do
    local spectrum = ty.nn.functional.linear(frames, basis):unflatten(3, { 2, half + 1 })
    local power = args.power == 2 and spectrum:square():sum(3) or spectrum:norm(2, 3) ^ args.power
    parts[i] = ty.nn.functional.linear(power, filters)
  end
  return ty.cat(parts, 2):transpose(2, 3)
end
