-- Transcription by a small random model, whose odd tokens reach more of the rules than real speech does.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_encoders")
local torch = require("spec.support.torch")
local transformers = require("spec.models.transformers")
local ty = require("tycho")

local folder = tiny.whisper(shell.folder(), 0.4)
local with_transformers = transformers.has("transformers") and it or pending

local function warble(seconds)
  local time = ty.arange(0, seconds * 16000):double() / 16000
  return ((time * 12000 + (time * 3):sin() * 3500):sin() * (time * 5):cos()):float() / 2
    + ty.randn(#time) / 100
end

local short, long = warble(0.6), warble(9.3)

local GENERATE = [[
import transformers
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
extract = transformers.AutoFeatureExtractor.from_pretrained(folder)
options, is_long = dict(options), len(samples) > 16000
whole = dict(truncation=False, padding="longest") if is_long else {}
mels = extract(samples.numpy(), sampling_rate=16000, return_tensors="pt", **whole).input_features
if options.pop("prompt", None):
    options["prompt_ids"] = torch.tensor([23, 1, 3])
options.update(return_timestamps=is_long or options.get("return_timestamps", False), temperature=0.0)
chunks = model.generate(mels, return_segments=True, **options)["segments"][0]
times = [(float(chunk["start"]), float(chunk["end"])) for chunk in chunks]
[(chunk["tokens"] + 1).tolist() for chunk in chunks], times
]]

local function column(chunks, key)
  local list = {}
  for i, chunk in ipairs(chunks) do
    list[i] = chunk[key]
  end
  return list
end

devices.each("Whisper", function(device)
  local model = ty.models.from_pretrained(folder, { device = device })

  for name, case in pairs({
    ["a short recording"] = { short, {} },
    ["a translation"] = { short, { language = "French", task = "translate" } },
    ["a task alone"] = { short, { task = "translate", return_timestamps = true } },
    ["a long recording"] = { long, {} },
    ["a limit on the tokens"] = { long, { language = "en", max_new_tokens = 7 } },
    ["a prompt"] = { long, { prompt = "the cat" } },
    ["earlier text"] = { long, { prompt = "the cat", condition_on_prev_tokens = true } },
    ["windows without speech"] = { long, { no_speech_threshold = 0, logprob_threshold = -0.9 } },
  }) do
    with_transformers("has the tokens and times of transformers for " .. name, function()
      local ids, times = torch.eval(GENERATE, { folder = folder, samples = case[1], options = case[2] })
      local _, details = model:transcribe(case[1], case[2])
      assert.same(ids, column(details.chunks, "ids"))
      expect.close(times, column(details.chunks, "timestamp"))
      assert.is_true(#details.ids > 0)
    end)
  end

  with_transformers("has its spectrogram and its loss", function()
    local labels = ty.tensor({ { 20, 3, 5, 18 }, { 21, 18, -100, -100 } }):long()
    local mels, loss = torch.eval(
      [[
      import transformers
      extract = transformers.AutoFeatureExtractor.from_pretrained(folder)
      mels = extract([x.numpy() for x in samples], sampling_rate=16000, return_tensors="pt").input_features
      model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
      mels, model(mels, labels=torch.where(labels > 0, labels - 1, labels)).loss
      ]],
      { folder = folder, samples = { short, long:narrow(1, 1, 16000) }, labels = labels }
    )
    local got = model:log_mels({ short, long:narrow(1, 1, 16000):unsqueeze(1) })
    expect.close(mels, got, 1e-4)
    expect.close(loss, model:loss(got, labels:to(device)), 1e-4)
  end)

  it("compiles its step once, and writes the same without", function()
    local own = ty.models.from_pretrained(folder, { device = device }):train()
    own.model.encoder:eval()
    local text = ty.scope(own.transcribe, own, long)
    assert.equal(text, (own:transcribe(long)))
    assert.equal(text, (own:transcribe(long, { compile = false })))
    assert.same(
      { 1, true, false },
      { own.session.compiled:recording_count(), own.training, own.model.encoder.training }
    )
    assert.equal(text, (own:clone():double():transcribe(long)))
    own.proj_out = ty.nn.Linear(32, own.config.vocab_size, { device = device })
    assert.same({ own:clone():transcribe(short) }, { own:transcribe(short) })
    assert.is_string((own:half():transcribe(short)))
    assert.is_string((ty.autocast("bfloat16", own.transcribe, own:float(), short)))
  end)

  it("mixes channels, resamples, and stops when told", function()
    local text, details = model:transcribe(long)
    assert.equal(text, (model:transcribe(ty.stack({ long * 0.5, long * 1.5 }))))
    local faster = ty.audio.resample(short, 16000, 44100)
    assert.equal(model:transcribe(ty.audio.resample(faster, 44100, 16000)), (model:transcribe(faster, 44100)))
    local _, first = model:transcribe(long, {
      on_chunk = function()
        return false
      end,
    })
    assert.same({ details.chunks[1] }, first.chunks)
    assert.equal("", (model:transcribe(ty.zeros(1, 0))))
  end)

  it("draws again at a higher temperature only if the text fails a threshold", function()
    local function ids(options)
      ty.manual_seed(1)
      return select(2, model:transcribe(short, options)).ids
    end
    local greedy, drawn = ids({}), ids({ temperature = 5 })
    assert.are_not.same(greedy, drawn)
    assert.same(
      greedy,
      ids({ temperature = { 0, 5 }, compression_ratio_threshold = 99, logprob_threshold = -99 })
    )
    assert.same(drawn, ids({ temperature = { 0, 5 }, compression_ratio_threshold = 0.1 }))
    assert.same(drawn, ids({ temperature = { 0, 5 }, logprob_threshold = 0 }))
  end)
end)

describe("Whisper", function()
  it("refuses what it cannot do", function()
    local model = ty.models.from_pretrained(folder)
    for cause, arguments in pairs({
      ["language must be one in the model's"] = { short, { language = "de" } },
      ["task must be"] = { short, { task = "summarise" } },
      ["[channels, samples]"] = { ty.zeros(16000, 2) },
      ["as ty.audio.load gives"] = { "talk.wav" },
      ["NaN"] = { short / 0 },
      ["return_timestamps must be true"] = { long, { return_timestamps = false } },
      ["needs logprob_threshold"] = { short, { no_speech_threshold = 0.5 } },
    }) do
      expect.error(function()
        model:transcribe(unpack(arguments))
      end, cause)
    end
    expect.error(function()
      model:log_mels(long)
    end, "up to 16000")
    model.generation_config.num_beams = 5
    expect.error(function()
      model:transcribe(short)
    end, "num_beams is 5")
    model = ty.models.from_pretrained(folder, { config = { apply_spec_augment = true } })
    expect.error(function()
      model:train():loss(model:log_mels(short), ty.ones(1, 2):long())
    end, "apply_spec_augment is true")
  end)

  it("transcribes alike after save_pretrained", function()
    local copy, model, tokenizer = shell.folder(), ty.models.from_pretrained(folder)
    model:save_pretrained(copy)
    expect.error(function()
      ty.models.from_pretrained(copy):transcribe(short)
    end, "without a tokenizer")
    tokenizer:save_pretrained(copy)
    assert.same({ model:transcribe(long) }, { ty.models.from_pretrained(copy):transcribe(long) })
  end)
end)
