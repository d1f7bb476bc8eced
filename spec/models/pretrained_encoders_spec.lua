-- Published models against transformers. TYCHO_TEST_MODELS lists their names, since they must be downloaded.
local devices = require("spec.support.devices")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local transformers = require("spec.models.transformers")
local ty = require("tycho")

local OPEN = [[
import transformers
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)
model = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0]).from_pretrained(name)
]]

local texts =
  { "My name is Wolfgang, and I eat cr\195\168me br\195\187l\195\169e in Berlin.", "A short one." }

local function assert_near(wanted, got)
  assert.same(wanted.shape, got.shape)
  assert.near(0, (got:cpu() - wanted):abs():amax():item(), 1e-3)
end

local function once(code, variables)
  local results
  return function()
    results = results or { torch.eval(code, variables) }
    return unpack(results)
  end
end

local checks = {}

function checks.text(name)
  local code =
    "model(**transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors='pt'))[0]"
  local reference = once(OPEN .. code, { name = name, texts = texts })
  devices.each(name, function(device)
    it("has the results of transformers", function()
      local model, tokenizer = ty.models.from_pretrained(name, { device = device })
      assert_near(reference(), (model(tokenizer:batch(texts, { device = device }))))
    end)
    if name:find("^sentence%-transformers/") and transformers.has("sentence_transformers") then
      it("has the vectors of sentence-transformers", function()
        local list = { ("word "):rep(700), unpack(texts) }
        local wanted = torch.eval(
          "import sentence_transformers as s\ns.SentenceTransformer(name).encode(list, convert_to_tensor=True).cpu()",
          { name = name, list = list }
        )
        assert_near(wanted, ty.models.embedder(name, { device = device }):encode(list))
      end)
    end
  end)
end

function checks.image(name)
  ty.manual_seed(1)
  local image = ty.image.transforms.Resize({ 479, 641 })(ty.randint(0, 255, { 3, 30, 40 }):byte())
  local code = "model(**transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors='pt'))[0]"
  local reference = once(OPEN .. code, { name = name, image = image })
  devices.each(name, function(device)
    it("has the results of transformers, from the image on", function()
      local model, about = ty.models.from_pretrained(name, { device = device })
      assert_near(reference(), model(about.preprocess({ image }):to(device)))
    end)
  end)
end

function checks.speech(name)
  local path = shell.folder() .. "/speech.wav"
  local words = "The quick brown fox jumps over the lazy dog. Ask not what your country can do for you."
  if select(2, shell.run(("espeak-ng -v en-us -s 140 -w %s '%s'"):format(path, words))) ~= 0 then
    return pending(name .. ": no espeak-ng to make speech with")
  end
  local short = ty.audio.load(path, { sample_rate = 16000 })[1]
  local long = ty.cat({ short, ty.zeros(20 * 16000), short })
  local code = [[
processor = transformers.AutoProcessor.from_pretrained(name)
mels = processor(short.numpy(), sampling_rate=16000, return_tensors="pt").input_features
whole = processor(long.numpy(), sampling_rate=16000, return_tensors="pt", truncation=False, padding="longest")
ids, more = model.generate(mels), model.generate(whole.input_features, return_timestamps=True)
texts = [processor.decode(row[0], skip_special_tokens=True) for row in (ids, more)]
*texts, ids + 1, model(mels, decoder_input_ids=ids).logits
]]
  local reference = once(OPEN .. code, { name = name, short = short, long = long })
  devices.each(name, function(device)
    it("has the text and the logits of transformers", function()
      local model, short_text, long_text, ids, logits =
        ty.models.from_pretrained(name, { device = device }), reference()
      local text, details = model:transcribe(short)
      assert.same({ short_text, "en", long_text }, { text, details.language, (model:transcribe(long)) })
      assert.matches("what your country can do for you", text)
      assert_near(logits, ty.no_grad(model, model:log_mels(short), ids:to(device)))
    end)
  end)
end

local found = false
for name in (os.getenv("TYCHO_TEST_MODELS") or ""):gmatch("[^,]+") do
  local kind = name:find("whisper") and "speech"
    or (name:find("/vit") or name:find("dinov2")) and "image"
    or (name:find("bert") or name:find("MiniLM") or name:find("/e5"))
      and not (name:find("gpt2") or name:find("^Xenova"))
      and "text"
  if kind and transformers.has("transformers") then
    found = true
    checks[kind](name)
  end
end
if not found then
  pending("pretrained encoders: set TYCHO_TEST_MODELS, as to openai/whisper-tiny, and TYCHO_PYTHON")
end
