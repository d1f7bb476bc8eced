---Reading, writing and analysing sound. A recording is float32 [channels, samples], with full scale at 1.
local Descriptor = require("tycho.audio.descriptor")
local check = require("tycho.check")
local ty = require("tycho")

---@class tycho.audio
local audio = {}

local MAX_SAMPLES, MAX_RATE, MAX_CHANNELS, BLOCK_SAMPLES = 2 ^ 31, 2 ^ 31 - 1, 1024, 2 ^ 17

local function check_count(name, value, limit)
  check.positive_integer(name, value)
  check.range(name, value, 1, limit)
end

local function check_samples(owner, x)
  local fits = check.is_tensor(x) and x:dim() > 0 and x:is_floating_point()
  check.that(fits, owner .. ": samples", "a tensor of floats, with time as its last dimension", x)
end

local function check_length(owner, count)
  if count > MAX_SAMPLES then
    check.fail("%s: too long: it comes to %.0f samples, and the limit is %.0f", owner, count, MAX_SAMPLES)
  end
end

local function unchanged(block)
  return block or ty.empty({ 0 })
end

---Reads block by block, so that memory holds only what is wanted, and no length in a header is trusted.
---@param file tycho.audio.Descriptor
---@param reader tycho.audio.Reader
local function read_samples(file, reader, args)
  local rate, channels = args.sample_rate or reader.rate, args.channels or reader.channels
  if channels ~= reader.channels and channels ~= 1 and reader.channels ~= 1 then
    file:fail("cannot make %d channels of its %d; ask for 1, or for all", channels, reader.channels)
  end
  local growth, kept, tracks, frames =
    channels * rate / reader.rate, math.min(channels, reader.channels), {}, 0
  check_length(file.name, (reader.frames or 0) * growth)
  for c = 1, kept do
    tracks[c] = {
      convert = rate == reader.rate and unchanged
        or require("tycho.audio.resampler")(file.name, reader.rate, rate),
    }
  end
  repeat
    local block = ty.empty({ math.ceil(BLOCK_SAMPLES / reader.channels), reader.channels })
    local count = reader.read(block)
    frames, block = frames + count, block:narrow(1, 1, count)
    check_length(file.name, frames * growth)
    block = kept < reader.channels and block:mean(2, true) or block
    for c, track in ipairs(tracks) do
      track[#track + 1] = track.convert(count > 0 and block:select(2, c) or nil)
    end
  until count == 0
  if frames < (reader.frames or 0) then
    file:fail(
      "truncated or damaged: its header promises %.0f samples, and it has %.0f",
      reader.frames,
      frames
    )
  end
  local pieces = {}
  for c = 1, channels do
    for _, piece in ipairs(tracks[math.min(c, kept)]) do
      pieces[#pieces + 1] = piece
    end
  end
  local samples = ty.cat(pieces)
  return samples:reshape(channels, #samples / channels), rate
end

local function decoder(owner, source)
  local read = check.signature(owner, source .. " * sample_rate? channels?")
  return function(...)
    local args = read(...)
    check_count(owner .. ": sample_rate", args.sample_rate == nil and 1 or args.sample_rate, MAX_RATE)
    check_count(owner .. ": channels", args.channels == nil and 1 or args.channels, MAX_CHANNELS)
    local bytes = args.bytes
    if source == "bytes" and type(bytes) ~= "string" then
      local fits = check.is_tensor(bytes) and bytes.dtype == "uint8" and bytes:dim() == 1
      check.that(fits, owner .. ": bytes", "a string, or a uint8 tensor of one dimension", bytes)
      bytes = bytes:cpu():contiguous()
    end
    return (bytes and Descriptor.in_memory(owner) or Descriptor.open(args.path)):use(function(file)
      if bytes then
        file:write(bytes)
      end
      if file:size() == 0 then
        file:fail("the file is empty")
      end
      local reader = require("tycho.audio.sndfile").reader(file)
      local ok, samples, rate = pcall(read_samples, file, reader, args)
      reader.close()
      if not ok and not tostring(samples):find(file.name, 1, true) then -- a small file can hold a long sound
        file:fail("%s", (tostring(samples):gsub("^%S+:%d+: ", "")))
      end
      return ok and samples or error(samples, 0), rate
    end)
  end
end

---@class tycho.audio.ReadOptions
---@field sample_rate? integer Resamples to this rate. Default: as in the file.
---@field channels? integer 1 averages the file's channels, and more repeat its only one. Default: as in the file.

---Reads a WAV, FLAC, Ogg or MP3 file, whatever its name. Gives float32 [channels, samples] and the rate.
---
---    local samples, rate = ty.audio.load("talk.mp3", { sample_rate = 16000, channels = 1 })
---@type fun(path: string, options?: tycho.audio.ReadOptions): tycho.Tensor, integer
audio.load = decoder("ty.audio.load", "path")

---As `load`, from the content of a file.
---
---    local samples, rate = ty.audio.decode(ty.audio.encode(ty.zeros(1, 800), 8000))
---@type fun(bytes: string|tycho.Tensor, options?: tycho.audio.ReadOptions): tycho.Tensor, integer
audio.decode = decoder("ty.audio.decode", "bytes")

local function encode(owner, args)
  local sndfile, x, bits = require("tycho.audio.sndfile"), args.samples, args.bits_per_sample
  check_samples(owner, x)
  x = x:dim() == 1 and x:unsqueeze(1) or x
  local fits = x:dim() == 2 and #x >= 1 and #x <= MAX_CHANNELS and x:size(2) > 0
  check.that(fits, owner .. ": samples", "[samples] or [channels, samples], and not empty", args.samples)
  check_count(owner .. ": sample_rate", args.sample_rate, MAX_RATE)
  local codes = sndfile.formats[args.format]
  local wanted = codes.lossy and "absent" or codes[32] and "16, 24 or 32" or "16 or 24"
  local fits_bits = bits == nil or type(bits) == "number" and codes[bits]
  check.that(fits_bits, owner .. ": bits_per_sample", wanted .. " for " .. args.format, bits)
  bits = bits or (codes.lossy and "lossy" or 16)
  x = x:detach():to("cpu"):to("float32")
  if not x:isfinite():all():item() then
    check.fail("%s: the samples hold NaN or infinity", owner)
  end
  x = bits == 32 and x or x:clamp(-1, 1)
  x = (bits == 16 or bits == 24) and (x * 2 ^ (bits - 1)):round() / 2 ^ (bits - 1) or x -- libsndfile would round down
  return (
    Descriptor.in_memory(owner):use(function(file)
      sndfile.write(file, x:t():contiguous(), args.sample_rate, codes[bits])
      return file:read(file:size())
    end)
  )
end

local FORMATS = { "wav", "flac", "ogg", "opus", "mp3" }
local read_encode =
  check.signature("ty.audio.encode", "samples sample_rate format? * bits_per_sample?", { format = "wav" })

---The content of a sound file: "wav", "flac", "ogg" (Vorbis), "opus" or "mp3". See `save`.
---
---    local bytes = ty.audio.encode(ty.zeros(1, 800), 8000, "flac")
---@overload fun(samples: tycho.Tensor, sample_rate: integer, format?: string, options?: { bits_per_sample?: integer }): string
function audio.encode(...)
  local args = read_encode(...)
  check.one_of("ty.audio.encode: format", args.format, FORMATS)
  return encode("ty.audio.encode", args)
end

local read_save = check.signature("ty.audio.save", "path samples sample_rate * bits_per_sample?")

---Saves [channels, samples] or [samples], atomically, in the format that the path's ending names. WAV and FLAC get
---16 bits a sample, or 24 if asked. Values are clamped to -1..1, except in a WAV of 32 bits, which holds floats.
---
---    ty.audio.save("tone.wav", (ty.arange(0, 8000) * (2 * math.pi * 440 / 8000)):sin() / 2, 8000)
---@overload fun(path: string, samples: tycho.Tensor, sample_rate: integer, options?: { bits_per_sample?: integer })
function audio.save(...)
  local args = read_save(...)
  check.type("ty.audio.save: the path", args.path, "string")
  args.format = args.path:lower():match("%.(%w+)$")
  local known = require("tycho.audio.sndfile").formats[args.format]
  check.that(
    known,
    "ty.audio.save: the path",
    "a name that ends in ." .. table.concat(FORMATS, ", ."),
    args.path
  )
  require("tycho.files.output").write(args.path, { encode("ty.audio.save", args) })
end

local read_resample = check.signature("ty.audio.resample", "samples orig_freq new_freq")

---Changes the rate of [..., samples] on the CPU, with soxr. It has no gradient.
---
---    local slower = ty.audio.resample(ty.randn(2, 44100), 44100, 16000) -- [2, 16000]
---@overload fun(samples: tycho.Tensor, orig_freq: number, new_freq: number): tycho.Tensor
function audio.resample(...)
  local owner, args = "ty.audio.resample", read_resample(...)
  local x, from, to = args.samples, args.orig_freq, args.new_freq
  check_samples(owner, x)
  check.range(owner .. ": orig_freq", from, 1, MAX_RATE)
  check.range(owner .. ": new_freq", to, 1, MAX_RATE)
  if from == to then
    return x
  elseif x.device ~= "cpu" then
    check.fail(
      "%s: the samples are on %s; resample them on the CPU, and move them afterwards",
      owner,
      x.device
    )
  elseif x.requires_grad and ty.is_grad_enabled() then
    check.fail("%s: it has no gradient; detach the samples first", owner)
  end
  check_length(owner, x:numel() * to / from)
  local shape, pieces = { unpack(x.shape) }, {}
  if x:numel() == 0 then
    shape[#shape] = math.floor(x:size(-1) * to / from + 0.5)
    return x:new_zeros(shape)
  end
  for _, row in ipairs(x:detach():float():reshape(-1, x:size(-1)):unbind()) do
    local convert = require("tycho.audio.resampler")(owner, from, to)
    for _, block in ipairs(row:split(BLOCK_SAMPLES)) do
      pieces[#pieces + 1] = convert(block)
    end
    pieces[#pieces + 1] = convert()
  end
  local joined = ty.cat(pieces)
  shape[#shape] = #joined * x:size(-1) / x:numel()
  return joined:reshape(shape):to(x.dtype)
end

local read_mel = check.signature(
  "ty.audio.mel_spectrogram",
  "samples sample_rate? * n_fft? win_length? hop_length? f_min? f_max? n_mels? "
    .. "power? center? pad_mode? norm? mel_scale?",
  {
    sample_rate = 16000,
    n_fft = 400,
    f_min = 0,
    n_mels = 128,
    power = 2,
    center = true,
    pad_mode = "reflect",
    mel_scale = "htk",
  }
)

---The power in mel bands over time: [..., n_mels, frames] for [..., samples], on either device. The options and
---their defaults are those of torchaudio's `MelSpectrogram`.
---
---    local log_mels = (ty.audio.mel_spectrogram(ty.randn(1, 16000), { n_mels = 40, hop_length = 160 }) + 1e-6):log()
---@overload fun(samples: tycho.Tensor, sample_rate?: number|table, options?: table): tycho.Tensor
function audio.mel_spectrogram(...)
  local owner, args = "ty.audio.mel_spectrogram", read_mel(...)
  local x = args.samples
  check_samples(owner, x)
  check.range(owner .. ": sample_rate", args.sample_rate, 1, MAX_RATE)
  check_count(owner .. ": n_fft", args.n_fft, 65536)
  check_count(owner .. ": n_mels", args.n_mels, 16384)
  args.win_length, args.f_max = args.win_length or args.n_fft, args.f_max or args.sample_rate / 2
  check_count(owner .. ": win_length", args.win_length, args.n_fft)
  args.hop_length = args.hop_length or math.max(math.floor(args.win_length / 2), 1)
  check_count(owner .. ": hop_length", args.hop_length, MAX_SAMPLES)
  check.range(owner .. ": f_max", args.f_max, 0, MAX_RATE)
  check.range(owner .. ": f_min", args.f_min, 0)
  check.that(args.f_min < args.f_max, owner .. ": f_min", "below f_max, " .. args.f_max, args.f_min)
  check.that(type(args.power) == "number" and args.power > 0, owner .. ": power", "above 0", args.power)
  check.type(owner .. ": center", args.center, "boolean")
  check.one_of(owner .. ": pad_mode", args.pad_mode, { "reflect", "constant", "replicate", "circular" })
  check.one_of(owner .. ": norm", args.norm or "slaney", { "slaney" })
  check.one_of(owner .. ": mel_scale", args.mel_scale, { "htk", "slaney" })
  local least = not args.center and args.n_fft
    or args.pad_mode == "constant" and 1
    or math.floor(args.n_fft / 2) + 1
  check.that(x:size(-1) >= least, owner .. ": samples", ("at least %d long"):format(least), x)

  local rows = x:reshape(x:numel() / x:size(-1), x:size(-1))
    :to(x.dtype == "float64" and "float64" or "float32")
  local powers, shape = ty.autocast(false, require("tycho.audio.mel"), rows, args), { unpack(x.shape) }
  shape[#shape], shape[#shape + 1] = args.n_mels, powers:size(3)
  return powers:reshape(shape)
end

return audio
