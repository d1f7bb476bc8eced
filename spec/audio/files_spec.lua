local expect = require("spec.support.expect")
local native = require("tycho.native")
local shell = require("spec.support.shell")
local ty = require("tycho")

local audio, bytes_of = ty.audio, require("tycho.files.output").unsigned

local function tone(hertz, rate, count)
  return (ty.arange(0, count):double() * (2 * math.pi * hertz / rate)):sin():float() / 2
end

local function distance(a, b)
  assert.same(a.shape, b.shape)
  return (a - b):abs():max():item()
end

-- One channel of 16 bits.
local function wav(sound, claimed, rate)
  local layout = "\1\0\1\0" .. bytes_of(rate or 8000, 4) .. bytes_of(2 * (rate or 8000), 4) .. "\2\0\16\0"
  return ("RIFF%sWAVEfmt \16\0\0\0%sdata%s%s"):format(
    bytes_of(36 + #sound, 4),
    layout,
    bytes_of(claimed or #sound, 4),
    sound
  )
end

describe("sound files", function()
  ty.manual_seed(1)
  local folder = shell.folder()
  local stereo = ty.stack({ tone(440, 48000, 96000), tone(1000, 48000, 96000) })

  it("scales whole numbers so that -32768 is -1", function()
    local bytes = wav("\0\128\0\64\255\127")
    local samples, rate = audio.decode(bytes)
    assert.same(
      { { { -1, 0.5, 32767 / 32768 } }, 8000, "float32" },
      { samples:totable(), rate, samples.dtype }
    )
    assert.equal(bytes, audio.encode(ty.tensor({ -3, 0.5, 1 }), 8000))
    assert.same(samples:totable(), audio.decode(ty.tensor({ bytes:byte(1, -1) }):byte()):totable())
    assert.same({ 1, 0 }, audio.decode(wav(""), { sample_rate = 16000 }).shape)
  end)

  for _, case in ipairs({
    { "wav", nil, 2 ^ -16 },
    { "wav", 24, 2 ^ -24 },
    { "wav", 32, 0 },
    { "flac", nil, 2 ^ -16 },
    { "flac", 24, 2 ^ -24 },
    { "ogg", nil, 0.05 },
    { "opus", nil, 0.05 },
    { "mp3", nil, 0.05 },
  }) do
    local format, bits, tolerance = unpack(case, 1, 3)
    it(("reads back its own %s of %s bits, whatever the name"):format(format, bits or "the usual"), function()
      audio.save(folder .. "/sound." .. format, stereo, 48000, { bits_per_sample = bits })
      assert(os.rename(folder .. "/sound." .. format, folder .. "/sound.txt"))
      local samples, rate = audio.load(folder .. "/sound.txt")
      assert.same({ stereo.shape, 48000 }, { samples.shape, rate })
      assert.near(0, distance(stereo:narrow(2, 2000, 92000), samples:narrow(2, 2000, 92000)), tolerance)
    end)
  end

  it("mixes and resamples as it reads", function()
    local bytes = audio.encode(stereo, 48000, { bits_per_sample = 32 })
    local mono, rate = audio.decode(bytes, { sample_rate = 16000, channels = 1 })
    local wanted = (tone(440, 16000, 32000) + tone(1000, 16000, 32000)):unsqueeze(1) / 2
    assert.same({ { 1, 32000 }, 16000 }, { mono.shape, rate })
    assert.near(0, distance(wanted:narrow(2, 500, 31000), mono:narrow(2, 500, 31000)), 1e-5)
    assert.equal(
      0,
      distance(audio.resample(stereo, 48000, 22050), audio.decode(bytes, { sample_rate = 22050 }))
    )
    assert.same({ { 0.5 }, { 0.5 } }, audio.decode(wav("\0\64"), { channels = 2 }):totable())
    expect.error(function()
      audio.decode(bytes, { channels = 3 })
    end, "cannot make 3 channels of its 2")
  end)

  local function refuses(bytes, cause, options)
    local path = shell.write(folder .. "/bad", bytes)
    expect.error(function()
      audio.load(path, options)
    end, path .. ": ", cause)
  end

  it("refuses a file that was cut or damaged, and keeps no descriptor", function()
    local noise = ty.rand(1, 200000) - 0.5
    local open = #native.list_folder("/proc/self/fd")
    for format, cause in pairs({ wav = "truncated", flac = "damaged", ogg = "truncated", mp3 = "truncated" }) do
      local bytes = audio.encode(noise, 48000, format)
      local half = math.floor(#bytes / 2)
      refuses(bytes:sub(1, half), cause)
      refuses(bytes:sub(1, 30), "damaged")
      if format ~= "wav" then
        refuses(bytes:sub(1, half) .. ("x"):rep(2000) .. bytes:sub(half + 2001), "damaged")
      end
    end
    assert.equal(open, #native.list_folder("/proc/self/fd"))
  end)

  it("refuses a header that lies", function()
    refuses(wav("\0\0", 1e9), "promises 1000000000 bytes of sound, and it has 2")
    refuses(wav(("\1\0"):rep(9000), 0), "never finished")
    refuses(wav("\0\0", nil, 1), "the limit is a ratio of 1000", { sample_rate = 16000 })
    local flac = audio.encode(ty.zeros(100), 8000, "flac")
    refuses(flac:sub(1, 22) .. "\255\255\255\255" .. flac:sub(27), "too long")
    refuses(flac:sub(1, 22) .. "\0\1\0\0" .. flac:sub(27), "promises 65536 samples, and it has 100")
  end)

  it("says what else a file is", function()
    refuses("", "the file is empty")
    refuses("<html><body>Not found</body></html>", 'not a WAV, FLAC, Ogg or MP3 file: it starts with "<html>')
    refuses("\0\0\0\32ftypM4A " .. ("\0"):rep(40), "ffmpeg")
    refuses(audio.encode(stereo, 48000, "ogg") .. audio.encode(stereo, 48000, "ogg"), "a chain of several")
    expect.error(function()
      audio.load(folder)
    end, "it is a folder")
    expect.error(function()
      audio.load(folder .. "/absent.wav")
    end, "absent.wav: No such file")
  end)

  it("reads to the end a WAV that was written to a pipe, and MP3s that were joined", function()
    for _, claimed in ipairs({ 2 ^ 32 - 1, 2 ^ 31 - 1, 0x7FFFF000 }) do
      assert.same({ { 0.5, 0.5 } }, audio.decode(wav("\0\64\0\64", claimed)):totable())
    end
    assert.is_true(audio.decode(audio.encode(stereo, 48000, "mp3"):rep(2)):size(2) >= 2 * 96000)
  end)

  it("leaves the old file when it cannot save", function()
    local path = shell.write(folder .. "/kept.opus", "old")
    for cause, arguments in pairs({
      ["44100 Hz"] = { stereo, 44100 },
      ["NaN"] = { stereo / 0, 48000 },
      ["[channels, samples]"] = { stereo:t(), 48000 },
      ["floats"] = { stereo:short(), 48000 },
      ["absent for opus"] = { stereo, 48000, { bits_per_sample = 16 } },
    }) do
      expect.error(function()
        audio.save(path, unpack(arguments))
      end, cause)
    end
    expect.error(function()
      audio.encode(stereo, 4410, "mp3")
    end, "MP3 cannot hold 4410 Hz")
    assert.equal("old", shell.read(path))
  end)

  local with_sox = select(2, shell.run("sox -h | grep -w mp3")) == 0 and it or pending
  with_sox("agrees with SoX on the files that it writes", function()
    local sound = ty.cat({ ty.rand(2, 9600) - 0.5, stereo / 100 }, 2) -- so that a varying bit rate starts high
    audio.save(folder .. "/source.wav", sound, 48000, { bits_per_sample = 32 })
    local convert = "cd %s && sox source.wav -t %s - | cat >made && sox -t %s made -e float -b 32 back.wav"
    for _, format in ipairs({
      "wav -b 8",
      "wav -b 24",
      "wav -e u-law",
      "flac",
      "ogg",
      "mp3 -C 128",
      "mp3 -C -2.2",
    }) do
      local output, status = shell.run(convert:format(folder, format, format:match("%w+")))
      assert.equal(0, status, output)
      local wanted, got = audio.load(folder .. "/back.wav"), audio.load(folder .. "/made")
      assert.near(wanted:size(2), got:size(2), format:find("mp3") and 1152 or 0, format) -- it drops the last frame
      assert.near(0, distance(wanted, got:narrow(2, 1, wanted:size(2)):clamp(-1, 1)), 1e-4, format) -- SoX clips
    end
  end)
end)
