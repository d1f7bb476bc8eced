-- Writes down what is said in recordings of any length, with Whisper. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local parser = argparse("transcribe.lua", "Prints what is said in each recording, as it is recognised.")
parser:argument("recordings", "WAV, FLAC, Ogg or MP3 files."):args("+")
parser:option("--model", "A Whisper model on the Hugging Face hub, or a folder.", "openai/whisper-base")
parser:option("--language", "A code such as fr, or a name. Detected if absent.")
parser:flag("--translate", "Write English, whatever is spoken.")
parser:flag("--timestamps", "Start each line with its times.")
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

---@param seconds number
---@return string
local function clock(seconds)
  local hundredths = math.floor(seconds * 100 + 0.5)
  return ("%d:%05.2f"):format(math.floor(hundredths / 6000), hundredths % 6000 / 100)
end

---@param chunk tycho.models.Chunk
local function show(chunk)
  local times = ("[%s - %s] "):format(clock(chunk.timestamp[1]), clock(chunk.timestamp[2]))
  print((options.timestamps and times or "") .. chunk.text:gsub("^ +", ""))
  io.stdout:flush()
end

local function main()
  local device = options.device or ty.best_device()
  local model = ty.models.from_pretrained(
    options.model,
    { device = device, dtype = device == "cpu" and "float32" or "float16" }
  )
  for _, path in ipairs(options.recordings) do
    local samples = ty.audio.load(path, { sample_rate = 16000, channels = 1 })
    if #options.recordings > 1 then
      print(path)
    end
    model:transcribe(samples, {
      language = options.language,
      task = options.translate and "translate" or nil,
      return_timestamps = true,
      on_chunk = show,
      -- Silence is passed over, and text that is unsure or repeats itself is drawn again.
      no_speech_threshold = 0.6,
      logprob_threshold = -1,
      compression_ratio_threshold = 1.35,
      temperature = { 0, 0.2, 0.4, 0.6, 0.8, 1 },
    })
  end
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
