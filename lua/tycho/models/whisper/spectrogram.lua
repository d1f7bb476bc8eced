---Whisper's input: the logarithm of a mel spectrogram, as preprocessor_config.json describes it.
local check = require("tycho.check")
local json = require("tycho.models.pretrained.json")
local output = require("tycho.files.output")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local spectrogram = {}

local FILE = "preprocessor_config.json"

local declared = {
  feature_extractor_type = S.one_of("WhisperFeatureExtractor"),
  feature_size = S.count(80),
  sampling_rate = S.count(16000),
  hop_length = S.count(160),
  n_fft = S.count(400),
  chunk_length = S.count(30),
  padding_value = S.only(0),
  padding_side = S.only("right"),
  dither = S.only(0),
}

---@param given table
---@param config table The model's.
---@return table
function spectrogram.settings(given, config)
  local settings = S.read(declared, given)
  local wanted = config.num_mel_bins .. ", as num_mel_bins in config.json"
  check.that(
    settings.feature_size == config.num_mel_bins,
    "the setting feature_size",
    wanted,
    settings.feature_size
  )
  settings.mel_filters = nil -- old files list what follows from the rest
  return settings
end

---Gives the model the settings of its folder. A processor of transformers saves them inside its own file.
---@param model tycho.models.Whisper
---@param source string
---@param revision? string
function spectrogram.read(model, source, revision)
  local options = { revision = revision, optional = true }
  local processor, _, path = json.read(source, "processor_config.json", options)
  local given = processor and processor.feature_extractor
  if type(given) ~= "table" then
    given, _, path = json.read(source, FILE, options)
  end
  if given then
    model.preprocessor_config = json.naming(path, spectrogram.settings, given, model.config)
  end
end

---@param model tycho.models.Whisper
---@param folder string
function spectrogram.write(model, folder)
  output.write(
    folder .. "/" .. FILE,
    { json.encode(model.preprocessor_config, nil, { padding_value = S.number() }) }
  )
end

---The samples that the encoder hears at once.
---@param model tycho.models.Whisper
---@return integer
function spectrogram.window_length(model)
  return 2 * model.config.max_source_positions * model.preprocessor_config.hop_length
end

---One recording of any length, padded to a window if it is shorter.
---@param model tycho.models.Whisper
---@param samples tycho.Tensor Shape [samples].
---@return tycho.Tensor log_mels Shape [mel bins, frames], on the model's device.
function spectrogram.of(model, samples)
  local settings = model.preprocessor_config
  samples = samples:to(model.proj_out.weight.device):float()
  samples = samples:pad({ 0, math.max(spectrogram.window_length(model) - #samples, 0) })
  local powers = ty.audio.mel_spectrogram(samples, settings.sampling_rate, {
    n_fft = settings.n_fft,
    hop_length = settings.hop_length,
    n_mels = settings.feature_size,
    f_max = 8000,
    norm = "slaney",
    mel_scale = "slaney",
  })
  local logs = powers:narrow(2, 1, powers:size(2) - 1):clamp(1e-10):log10()
  return (logs:maximum(logs:amax() - 8) + 4) / 4
end

---@param model tycho.models.Whisper
---@param recordings tycho.Tensor|tycho.Tensor[]
---@return tycho.Tensor
function spectrogram.batch(model, recordings)
  if check.is_tensor(recordings) and recordings:dim() > 0 then
    recordings = recordings:dim() == 1 and { recordings } or recordings:unbind()
  end
  check.that(
    type(recordings) == "table" and recordings[1],
    "log_mels: samples",
    "a tensor or a list of them",
    recordings
  )
  check.list("log_mels: samples", recordings)
  local rows, limit = {}, spectrogram.window_length(model)
  for i, x in ipairs(recordings) do
    local fits = check.is_tensor(x)
      and x:dim() > 0
      and x:is_floating_point()
      and x:numel() == x:size(-1)
      and x:numel() <= limit
    check.that(fits, "log_mels: each recording", ("one channel of up to %d floats"):format(limit), x)
    rows[i] = spectrogram.of(model, x:flatten())
  end
  return ty.stack(rows)
end

return spectrogram
