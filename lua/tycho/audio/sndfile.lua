---Sound files through libsndfile. Samples travel in blocks of float32 [frames, channels].
local check = require("tycho.check")
local ffi = require("ffi")

local sf = require("tycho.support.foreign").open(
  { "libsndfile.so.1" },
  [[
  void *sf_open_fd(int, int, void *, int);
  int sf_close(void *);
  int sf_error(void *);
  const char *sf_strerror(void *);
  int sf_command(void *, int, void *, int);
  int64_t sf_readf_float(void *, float *, int64_t);
  int64_t sf_writef_float(void *, const float *, int64_t);
]]
) --[[@as table]]

local Info = ffi.typeof("struct { int64_t frames; int rate, channels, format, sections, seekable; }")
local READ, WRITE, UNRECOGNISED, BAD_MPEG = 0x10, 0x20, 1, 7
local GET_LOG, ADD_PEAK_CHUNK, SET_CLIPPING = 0x1001, 0x1050, 0x10C0
local WAV, FLAC, OGG, RF64, MPEG = 0x010000, 0x170000, 0x200000, 0x220000, 0x230000
local PCM_16, PCM_24, FLOAT, VORBIS, OPUS, LAYER_III = 2, 3, 6, 0x60, 0x64, 0x82

local MP3_RATES = " 8000 11025 12000 16000 22050 24000 32000 44100 48000 "

local sndfile = {}

---The code of each format that can be written, by bits a sample or, if it is lossy, as `lossy`.
---@type table<string, table<integer|string, integer>>
sndfile.formats = {
  wav = { [16] = WAV + PCM_16, [24] = WAV + PCM_24, [32] = WAV + FLOAT },
  flac = { [16] = FLAC + PCM_16, [24] = FLAC + PCM_24 },
  ogg = { lossy = OGG + VORBIS },
  opus = { lossy = OGG + OPUS },
  mp3 = { lossy = MPEG + LAYER_III },
}

---@param file tycho.audio.Descriptor
---@return ffi.cdata*? handle
local function open(file, mode, info)
  if not sf then
    check.fail("%s: sound files need libsndfile (Debian's package libsndfile1)", file.name)
  end
  local handle = sf.sf_open_fd(file:duplicate(), mode, info, 1)
  return handle ~= nil and ffi.gc(handle, sf.sf_close) or nil
end

local function close(handle)
  return sf.sf_close(ffi.gc(handle, nil))
end

local function reason(handle)
  return (ffi.string(sf.sf_strerror(handle)):gsub("^Error ?:? *", ""):gsub("[%s.]+$", ""))
end

local function read_log(handle)
  local log = ffi.new("char[?]", 16384)
  sf.sf_command(handle, GET_LOG, log, 16384)
  return ffi.string(log)
end

---libsndfile reads what there is of a file that was cut, and says so only in its log.
local function find_damage(log)
  for chunk, claimed, held in log:gmatch("\n *(%a[%a ]-) +: (%d+) %(should be (%d+)%)") do
    -- A program that writes to a pipe cannot go back for the length, and puts a number near 2^31 or 2^32.
    local is_open_ended = tonumber(claimed) % 2 ^ 31 >= 0x7F000000 or tonumber(claimed) == 2 ^ 31
    local is_sound = chunk == "data" or chunk == "riff" or chunk == "SSND" or chunk == "Data Size"
    if is_sound and tonumber(claimed) > tonumber(held) and not is_open_ended then
      return ("truncated: its header promises %s bytes of sound, and it has %s"):format(claimed, held)
    end
  end
  if log:find("ended unexpectedly") or log:find("lacks an end%-of%-stream") then
    return "truncated: the Ogg stream has no end"
  elseif log:find("does not match value from 'ds64'") then
    return "truncated: it has less sound than its header promises"
  end
  return log:find("reports a hole") and "damaged: a part of the Ogg stream is missing"
end

---Sound that libsndfile would pass over without a word.
local function find_unread(file, container, frames)
  if container == WAV and frames == 0 and file:size() > 4096 then
    return "damaged: its header says that it has no sound, as if the recording was never finished"
  elseif container == OGG then
    local bytes = file:read(file:size())
    local last_page = bytes:find("OggS%z[\4\5]")
    local is_chain = last_page and bytes:find("OggS\0\2", last_page, true)
    return is_chain
      and "it is a chain of several Ogg streams, of which only one could be read; split it first"
  end
end

---@class tycho.audio.Reader
---@field rate integer
---@field channels integer
---@field frames? integer As the file claims, if it does.
---@field read fun(block: tycho.Tensor): integer Fills the block's first frames, and counts them. 0 is the end.
---@field close fun()

---@param file tycho.audio.Descriptor
---@return tycho.audio.Reader
function sndfile.reader(file)
  local info = Info() --[[@as any]]
  local handle = open(file, READ, info)
  if not handle and sf.sf_error(nil) == UNRECOGNISED then
    local start = file:read(16):gsub("[^ -~]", ".")
    local hint = start:sub(5, 8) == "ftyp" and "; it is MP4 or M4A, which ffmpeg can convert" or ""
    file:fail('not a WAV, FLAC, Ogg or MP3 file: it starts with "%s"%s', start, hint)
  elseif not handle then
    file:fail("damaged: %s", sf.sf_error(nil) == BAD_MPEG and "it has no whole MP3 frame" or reason(nil))
  end
  local container = info.format - info.format % 0x10000
  if container == MPEG then
    close(handle)
    return require("tycho.audio.mpeg")(file)
  end
  return {
    rate = info.rate,
    channels = info.channels,
    frames = info.frames < 2 ^ 62 and tonumber(info.frames) or nil,
    read = function(block)
      local count = tonumber(sf.sf_readf_float(handle, block:data_ptr(), #block))
      local damage = sf.sf_error(handle) ~= 0 and "damaged: " .. reason(handle)
        or count == 0 and (find_damage(read_log(handle)) or find_unread(file, container, info.frames))
      if damage then
        file:fail("%s", damage)
      end
      return count
    end,
    close = function()
      close(handle)
    end,
  }
end

---@param file tycho.audio.Descriptor
---@param frames tycho.Tensor Contiguous float32 [frames, channels] on the CPU.
---@param rate integer
---@param format integer From `sndfile.formats`.
function sndfile.write(file, frames, rate, format)
  if format < WAV + 0x10000 and frames:numel() * math.min(format - WAV, 4) >= 2 ^ 32 - 2 ^ 16 then
    format = format - WAV + RF64 -- WAV counts its bytes in 32 bits
  elseif format == MPEG + LAYER_III and not MP3_RATES:find(" " .. rate .. " ") then -- libsndfile would leak its encoder
    file:fail("MP3 cannot hold %d Hz; resample to one of%sHz", rate, MP3_RATES)
  end
  local handle = open(file, WRITE, Info(0, rate, frames:size(2), format))
  if not handle then
    file:fail("the format cannot hold %d channels at %d Hz: %s", frames:size(2), rate, reason(nil))
  end
  sf.sf_command(handle, ADD_PEAK_CHUNK, nil, 0) -- it holds the time, so equal sounds would differ
  sf.sf_command(handle, SET_CLIPPING, nil, 1)
  local failure
  for _, block in ipairs(#frames > 0 and frames:split(4096) or {}) do -- Vorbis puts a block on the stack
    if sf.sf_writef_float(handle, block:data_ptr(), #block) ~= #block then
      failure = reason(handle)
      break
    end
  end
  if close(handle) ~= 0 or failure then
    file:fail("cannot encode %d channels at %d Hz: %s", frames:size(2), rate, failure or "no room")
  end
end

return sndfile
