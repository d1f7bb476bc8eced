---Transcribes a recording of any length by Whisper's sequential algorithm: each window of 30 seconds starts where the
---last whole sentence of the one before it ended.
local check = require("tycho.check")
local evaluating = require("tycho.nn.evaluating")
local ffi = require("ffi")
local options = require("tycho.models.whisper.options")
local prompt = require("tycho.models.whisper.prompt")
local Session = require("tycho.models.whisper.session")
local shards = require("tycho.support.shards")
local spectrogram = require("tycho.models.whisper.spectrogram")
local ty = require("tycho")

---@class tycho.models.Chunk
---@field text string
---@field timestamp number[] Its start and end, in seconds.
---@field ids integer[] With the timestamps' tokens.

---@class tycho.models.Transcript
---@field language? string A code such as "en".
---@field ids integer[]
---@field chunks tycho.models.Chunk[]

local function append(list, items, first, last)
  for i = math.max(first or 1, 1), last or #items do
    list[#list + 1] = items[i]
  end
  return list
end

local zlib

---How well the ids compress: text that repeats itself scores high.
local function compression_ratio(tokens, vocab_size)
  zlib = zlib
    or assert(
      require("tycho.support.foreign").open(
        { "libz.so.1" },
        "int compress(void *, size_t *, const void *, size_t);"
      )
    )
  local pieces, width = {}, math.floor(math.log(vocab_size, 2) / 8) + 1
  for i, id in ipairs(tokens) do
    pieces[i] = require("tycho.files.output").unsigned(id - 1, width)
  end
  local bytes = table.concat(pieces)
  local length = ffi.new("size_t[1]", 2 * #bytes + 64)
  assert(zlib.compress(ffi.new("char[?]", length[0]), length, bytes, #bytes) == 0)
  return #bytes / tonumber(length[0])
end

---Tries each temperature until the text looks sound. Gives no tokens for a window without speech.
---@param session tycho.models.WhisperSession
local function decode_window(session, tokens, start_place, limit, settings, rules)
  local logits, after_start = session:read(tokens, start_place)
  local written
  for _, temperature in ipairs(settings.temperatures) do
    local logprob
    rules.temperature = temperature
    written, logprob = session:write(tokens, logits, limit, rules)
    local is_unsure = logprob < (settings.logprob_threshold or -math.huge)
    local threshold = settings.compression_ratio_threshold
    if is_unsure and settings.no_speech_threshold then -- the token for no speech is the one before that for no timestamps
      if
        after_start:float():softmax(1)[settings.no_timestamps_token_id]:item() > settings.no_speech_threshold
      then
        return nil
      end
    end
    if not is_unsure and not (threshold and compression_ratio(written, #session.ids) > threshold) then
      break
    end
  end
  written[#written] = written[#written] ~= rules.end_of_text and written[#written] or nil
  return written
end

---Cuts a window's tokens between each two timestamps. What follows the last pair is dropped, to be heard again, unless
---a timestamp closes it. Times count the encoder's positions from the window's start.
---@return { ids: integer[], from: integer, to: integer }[] pieces
---@return integer? resume Where the next window starts, if before this one's end.
local function split(tokens, first_time, length)
  local pieces, from, count, latest = {}, 1, #tokens, first_time
  local function cut(last)
    pieces[#pieces + 1] = {
      ids = append({}, tokens, from, last),
      from = tokens[from] - first_time,
      to = tokens[last] - first_time,
    }
    from = last + 1
  end
  for i, id in ipairs(tokens) do
    latest = id >= first_time and id or latest
    if id >= first_time and i < count and tokens[i + 1] >= first_time then
      cut(i)
    end
  end
  if #pieces == 0 then
    return { { ids = tokens, from = 0, to = latest > first_time and latest - first_time or length } }
  elseif tokens[count] >= first_time and tokens[count - 1] < first_time then
    cut(count)
    return pieces
  end
  local last = pieces[#pieces]
  table.insert(last.ids, tokens[from])
  return pieces, last.to > 0 and last.to or nil
end

---The tokens that stand before a window's own: the user's prompt, or the end of what was written so far.
local function earlier_text(hint, chunks, conditions, room, rules)
  local ids = append({}, hint)
  for _, chunk in ipairs(conditions and chunks or {}) do
    local ends_in_pair = #chunk.ids > 2 and chunk.ids[#chunk.ids - 1] >= rules.first_time
    append(ids, chunk.ids, 1, #chunk.ids - (ends_in_pair and 1 or 0))
  end
  return append({}, ids, #ids - room + 1)
end

local function run(model, args)
  local settings, samples, tokenizer =
    options.merge(model, args), options.samples(model, args), model.tokenizer
  local mels, window = spectrogram.of(model, samples), 2 * model.config.max_source_positions
  local frames, room = mels:size(2), model.config.max_target_positions
  if frames > window then
    local wanted = "true or absent for a recording of more than one window"
    check.that(args.return_timestamps ~= false, "transcribe: return_timestamps", wanted, false)
    settings.return_timestamps = true
  end
  local compile = args.compile and not shards.any_in(model) -- ranks take different numbers of steps
  local make_prompt, rules = prompt.maker(settings), options.rules(model, settings, compile)
  local words = (args.prompt or ""):match("%S.*%S") or (args.prompt or ""):match("%S")
  local hint = words and tokenizer:encode(" " .. words, { add_special_tokens = false }) or {}
  local frame_seconds = model.preprocessor_config.hop_length / model.preprocessor_config.sampling_rate
  local details, start = { ids = {}, chunks = {} }, nil
  local seek, max_length, half = 0, settings.max_length or room, math.floor(room / 2) - 1

  while seek < frames and #samples > 0 do
    local length = math.min(window, frames - seek)
    local session = Session.hear(model, mels:narrow(2, seek + 1, length):pad({ 0, window - length }))
    if not start then
      start, details.language = make_prompt(function(first)
        return (session:read({ first }, 1))
      end)
    end
    local earlier = earlier_text(
      hint,
      details.chunks,
      settings.condition_on_prev_tokens and rules.temperature < 0.5,
      half,
      rules
    )
    local tokens = append(append({ earlier[1] and settings.prev_sot_token_id + 1 }, earlier), start)
    check.that(
      #tokens < room,
      "the setting max_target_positions",
      ("above the prompt's %d tokens"):format(#tokens),
      room
    )
    max_length = math.min(max_length + math.min(half, #tokens), room)
    local limit = math.min(settings.max_new_tokens or max_length - #tokens, room - #tokens)

    local written = decode_window(session, tokens, #tokens - #start + 1, limit, settings, rules)
    local pieces, resume = {}, nil
    if written then
      pieces, resume = split(written, rules.first_time, math.floor(length / 2))
    end
    for _, piece in ipairs(pieces) do
      local chunk = { ids = piece.ids, text = tokenizer:decode(piece.ids, { skip_special_tokens = true }) }
      chunk.timestamp = { (seek + 2 * piece.from) * frame_seconds, (seek + 2 * piece.to) * frame_seconds }
      details.chunks[#details.chunks + 1] = chunk
      append(details.ids, piece.ids)
      if args.on_chunk and args.on_chunk(chunk) == false then
        resume = math.huge
        break
      end
    end
    seek = seek + (resume and 2 * resume or length)
  end
  return tokenizer:decode(details.ids, { skip_special_tokens = true }), details
end

---@param model tycho.models.Whisper
---@param args table What `options.read` gave.
---@return string
---@return tycho.models.Transcript
return function(model, args)
  if not model.tokenizer then
    check.fail(
      "transcribe: the model came without a tokenizer; save one into its folder, or set model.tokenizer"
    )
  end
  return evaluating(model, function(on_chunk)
    args.on_chunk = on_chunk
    return ty.no_grad(run, model, args)
  end, args.on_chunk)
end
