---The lines of a UTF-8 file, as records. A line ends with LF, CRLF or CR.
local layout = require("tycho.data.records.layout")
local native = require("tycho.native")

local lines = {}

local PIECE = 2 ^ 18
local LF, CR = 10, 13

---Whether the file starts with the byte-order mark of UTF-16 or UTF-32.
---@param source tycho.files.Source
---@return boolean
function lines.is_wide(source)
  return source:has(0, "\255\254") or source:has(0, "\254\255") or source:has(0, "\0\0\254\255")
end

---A piece of the file, which does not end between a CR and its LF.
---@param source tycho.files.Source
---@param at integer
---@return string
function lines.piece(source, at)
  local length = math.min(PIECE, source.size - at)
  local text = source:string(at, source:has(at + length - 1, "\r\n") and length + 1 or length)
  if text:find("\0", 1, true) then
    source:fail(
      "neither a record file nor UTF-8 text: it has zero bytes; "
        .. "unpack a compressed file, and give other text the option `encoding`"
    )
  end
  return text
end

---Calls `add(offset, crc)` for each line, and returns where the last ends.
---@param source tycho.files.Source
---@param add fun(offset: integer, crc: integer)
---@return integer
function lines.index(source, add)
  local first = source:has(0, "\239\187\191") and 3 or 0
  local at, crc = first, 0
  while at < source.size do
    local text, done, lf, cr = lines.piece(source, at), 0, 0, 0
    while done < #text do
      lf = lf > done and lf or text:find("\n", done + 1, true) or math.huge
      cr = cr > done and cr or text:find("\r", done + 1, true) or math.huge
      local last = lf == cr + 1 and lf or math.min(lf, cr)
      crc, done = native.crc32(text, crc, done, math.min(last, #text) - done), last
      if last <= #text then
        add(first, crc)
        first, crc = at + last, 0
      end
    end
    at = at + #text
  end
  if first < at then
    add(first, crc)
  end
  return at
end

---A line without its end, or nil if it is not the one that `index` found.
---@param source tycho.files.Source
---@param first integer
---@param limit integer
---@param crc integer
---@param number integer For messages.
---@return string?
function lines.decode(source, first, limit, crc, number)
  if limit - first > layout.MAX_RECORD then
    source:fail("line %d is too large: the limit is 1 GiB", number)
  end
  local line = source:string(first, limit - first)
  local last = line:byte(-1) == LF and -2 or -1
  return native.crc32(line) == crc and line:sub(1, line:byte(last) == CR and last - 1 or last) or nil
end

return lines
