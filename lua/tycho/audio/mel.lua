---Mel spectrograms.
local ty = require("tycho")

local FRAMED_AT_ONCE = 2 ^ 22 -- samples, which bounds the temporaries of a long recording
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

---@param x tycho.Tensor Float32 or float64 [rows, samples].
---@param args table The checked options of `ty.audio.mel_spectrogram`.
---@return tycho.Tensor powers Shape [rows, n_mels, frames].
return function(x, args)
  local half, exact = math.floor(args.n_fft / 2), { dtype = "float64", device = x.device }
  local filters = filter_bank(args, half + 1, exact):to(x.dtype)
  x = args.center and x:pad({ half, half }, args.pad_mode) or x
  local window = ty.hann_window(args.win_length, { dtype = x.dtype, device = x.device })
  local parts, stride = {}, math.ceil(FRAMED_AT_ONCE / args.n_fft) * args.hop_length
  for first = 1, x:size(2) - args.n_fft + 1, stride do
    local samples = x:narrow(2, first, math.min(stride - args.hop_length + args.n_fft, x:size(2) - first + 1))
    local spectra = samples:stft(args.n_fft, args.hop_length, args.win_length, window, false).mT
    local power = args.power == 2 and spectra.real:square() + spectra.imag:square()
      or spectra:abs() ^ args.power
    parts[#parts + 1] = ty.nn.functional.linear(power, filters)
  end
  return ty.cat(parts, 2):transpose(2, 3)
end
