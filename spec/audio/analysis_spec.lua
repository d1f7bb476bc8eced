local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

local audio = ty.audio

local function tone(hertz, rate, count)
  return (ty.arange(0, count):double() * (2 * math.pi * hertz / rate)):sin():float()
end

describe("ty.audio.resample", function()
  it("keeps a tone, and removes one that the new rate cannot hold", function()
    local both = ty.stack({ tone(440, 44100, 4 * 44100), tone(12000, 44100, 4 * 44100) }):unsqueeze(1)
    local slower = audio.resample(both, 44100, 16000)
    assert.same({ 1, 2, 64000 }, slower.shape)
    assert.near(0, (slower[1][1] - tone(440, 16000, 64000)):narrow(1, 500, 63000):abs():max():item(), 1e-5)
    assert.near(0, slower[1][2]:narrow(1, 500, 63000):abs():max():item(), 1e-5)
    local faster = audio.resample(tone(440, 8000, 800):double(), 8000, 48000)
    expect.close(tone(440, 48000, 4800):narrow(1, 1500, 1800), faster:narrow(1, 1500, 1800), 1e-4)
    assert.equal("float64", faster.dtype)
  end)

  it("rounds the length, down to none", function()
    for count = 0, 7 do
      assert.same({ 2, math.floor(count / 3 + 0.5) }, audio.resample(ty.ones(2, count), 48000, 16000).shape)
    end
  end)

  it("refuses to drop a gradient", function()
    expect.error(function()
      audio.resample(ty.ones(9):requires_grad_(), 2, 1)
    end, "no gradient")
  end)
end)

devices.each("ty.audio.mel_spectrogram", function(device)
  for i, options in ipairs({
    {},
    { n_mels = 80, hop_length = 160, norm = "slaney", mel_scale = "slaney" },
    { sample_rate = 22050, n_fft = 512, win_length = 301, f_min = 50, f_max = 7000, n_mels = 20, power = 1 },
    { n_fft = 64, hop_length = 1, n_mels = 4, center = false },
    { n_mels = 8, pad_mode = "constant" },
  }) do
    torch.it("agrees with torch.stft and the bands of transformers, case " .. i, function()
      local x = ty.randn(2, 1, 8500)
      local wanted = torch.eval(
        [[
        from transformers.audio_utils import mel_filter_bank
        get = dict(options).get
        rate, n = get("sample_rate", 16000), get("n_fft", 400)
        width = get("win_length", n)
        bands = mel_filter_bank(n // 2 + 1, get("n_mels", 128), get("f_min", 0), get("f_max", rate / 2), rate,
                                get("norm"), get("mel_scale", "htk"))
        window = torch.hann_window(width, dtype=torch.float64)
        spectrum = torch.stft(x[:, 0].double(), n, get("hop_length", width // 2), width, window,
                              get("center", True), get("pad_mode", "reflect"), return_complex=True)
        (torch.from_numpy(bands).T @ spectrum.abs() ** get("power", 2))[:, None]
        ]],
        { x = x, options = options }
      )
      local got = ty.autocast("bfloat16", audio.mel_spectrogram, x:to(device), options)
      assert.same({ "float32", device }, { got.dtype, got.device })
      expect.close(wanted, got, 1e-4)
    end)
  end

  it("has gradients, and compiles", function()
    local function mels(x)
      return audio.mel_spectrogram(x, { n_fft = 16, n_mels = 3 })
    end
    local x = ty.randn({ 40 }, { dtype = "float64", device = device })
    expect.gradients(mels, { x })
    expect.close(mels(x), ty.compile(mels)(x))
  end)

  it("says when a recording is too short", function()
    expect.error(function()
      audio.mel_spectrogram(ty.zeros({ 200 }, { device = device }))
    end, "at least 201 long")
  end)
end)
