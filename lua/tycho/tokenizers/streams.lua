---Stages that text flows through in pieces. Each takes the function to pass pieces on to, and returns the one
---to feed. Nil marks the end. A stage holds back only what later pieces could still change.
local native = require("tycho.native")

local streams = {}

---@alias tycho.tokenizers.Sink fun(piece: string?)

streams.REPLACEMENT = "\239\191\189"

---Passes on one piece, at the end.
---@param emit tycho.tokenizers.Sink
---@return tycho.tokenizers.Sink
function streams.gathered(emit)
  local pieces, count = {}, 0
  return function(piece)
    if piece then
      count = count + 1
      pieces[count] = piece
    else
      emit(table.concat(pieces))
      emit(nil)
    end
  end
end

---@param emit tycho.tokenizers.Sink
---@param rewrite fun(text: string, is_last: boolean): string, string Gives what is final, and what to hold.
---@return tycho.tokenizers.Sink
function streams.holding(emit, rewrite)
  local held = ""
  return function(piece)
    local done
    done, held = rewrite(held .. (piece or ""), not piece)
    emit(done)
    if not piece then
      emit(held)
      emit(nil)
    end
  end
end

---@param text string
---@param old string Not empty.
---@param new string
---@return string replaced All up to the end of the last `old`.
---@return string rest
function streams.replace(text, old, new)
  local pieces, done, at = nil, 1, text:find(old, 1, true)
  while at do
    pieces = pieces or {}
    pieces[#pieces + 1] = text:sub(done, at - 1) .. new
    done = at + #old
    at = text:find(old, done, true)
  end
  return pieces and table.concat(pieces) or "", text:sub(done)
end

---@param emit tycho.tokenizers.Sink
---@param old string Not empty.
---@param new string
---@return tycho.tokenizers.Sink
function streams.replacing(emit, old, new)
  return streams.holding(emit, function(text)
    local replaced, rest = streams.replace(text, old, new)
    local at = math.max(#rest - #old + 2, 1)
    while at <= #rest and rest:sub(at) ~= old:sub(1, #rest - at + 1) do
      at = at + 1
    end
    return replaced .. rest:sub(1, at - 1), rest:sub(at)
  end)
end

local lowest_second = { [0xE0] = 0xA0, [0xF0] = 0x90 }
local highest_second = { [0xED] = 0x9F, [0xF4] = 0x8F }

---How many bytes from `at` could start one character, and how many that character needs.
---@param bytes string
---@param at integer
---@return integer valid
---@return integer needed
function streams.character_at(bytes, at)
  local first = bytes:byte(at)
  if first >= 0x80 and (first < 0xC2 or first > 0xF4) then
    return 0, 1
  end
  local needed = first < 0x80 and 1 or first < 0xE0 and 2 or first < 0xF0 and 3 or 4
  local valid, low, high = 1, lowest_second[first] or 0x80, highest_second[first] or 0xBF
  while valid < needed and at + valid <= #bytes do
    local byte = bytes:byte(at + valid)
    if byte < low or byte > high then
      break
    end
    valid, low, high = valid + 1, 0x80, 0xBF
  end
  return valid, needed
end

---Passes bytes on as whole characters.
---@param emit tycho.tokenizers.Sink
---@param keep? boolean Whether a broken character stays as it is, rather than becoming U+FFFD.
---@return tycho.tokenizers.Sink
function streams.characters(emit, keep)
  return streams.holding(emit, function(bytes, is_last)
    if native.is_utf8(bytes) then
      return bytes, ""
    end
    local pieces, done, at = {}, 1, 1
    while at <= #bytes do
      local valid, needed = streams.character_at(bytes, at)
      if valid < needed and at + valid > #bytes and not is_last then
        break
      elseif valid < needed and not keep then
        pieces[#pieces + 1] = bytes:sub(done, at - 1) .. streams.REPLACEMENT
        done = at + math.max(valid, 1)
      end
      at = at + math.max(valid, 1)
    end
    return table.concat(pieces) .. bytes:sub(done, at - 1), bytes:sub(at)
  end)
end

return streams
