---The binary format of record files, which docs/data.md describes.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local native = require("tycho.native")
local output = require("tycho.files.output")

local layout = {}

local MAGIC, VERSION = "\137TYREC\r\n", 1
local MARKER = "\243R\138C"
local HEADER_BYTES = 24
local BYTES, SAFETENSORS = 0, 1

layout.FILE_HEADER = MAGIC .. output.unsigned(VERSION, 8)
layout.MAX_RECORD = 2 ^ 30

---@param source tycho.files.Source
---@return boolean
function layout.is_binary(source)
  return source.size > 0 and source:has(0, MAGIC:sub(1, math.min(source.size, #MAGIC)))
end

---A binary record, header and all.
---@param value any
---@return string
function layout.encode(value)
  -- Records within a record could pass for the file's last, so they take the form that escapes them.
  local is_bytes = type(value) == "string" and not (#value < 2 ^ 24 and value:find(MARKER, 1, true))
  local content = value
  if not is_bytes then
    local pieces, length = require("tycho.files.safetensors").record_pieces(value), 0
    for _, piece in ipairs(pieces) do
      length = length + output.length(piece)
      check.that(length <= layout.MAX_RECORD, "a record", "at most 1 GiB", piece)
    end
    content = output.string(pieces)
  end
  check.that(#content <= layout.MAX_RECORD, "a record", "at most 1 GiB", #content)
  local header = MARKER
    .. output.unsigned(is_bytes and BYTES or SAFETENSORS, 4)
    .. output.unsigned(#content, 8)
    .. output.unsigned(native.crc32(content), 4)
  return header .. output.unsigned(native.crc32(header), 4) .. content
end

---Where the record that starts at `at` ends, and the checksum of its header; nothing if no header is there.
local function read_header(source, at)
  if at + HEADER_BYTES <= source.size and source:has(at, MARKER) then
    local crc = source:unsigned(at + HEADER_BYTES - 4, 4)
    if native.crc32(source:string(at, HEADER_BYTES - 4)) == crc then
      return at + HEADER_BYTES + source:unsigned(at + 8, 8), crc
    end
  end
end

local function is_whole(source, first, limit)
  return source:crc32(first + HEADER_BYTES, limit - first - HEADER_BYTES) == source:unsigned(first + 16, 4)
end

---The value of a record, or nil if it is not the one that `index` found. Its tensors are copies.
---@param source tycho.files.Source
---@param first integer
---@param limit integer
---@param crc integer
---@param number integer For messages.
---@return any
function layout.decode(source, first, limit, crc, number)
  source:pointer(first, limit - first) -- one read for all of it
  if select(2, read_header(source, first)) ~= crc then
    return nil
  end
  local content, kind =
    source:string(first + HEADER_BYTES, limit - first - HEADER_BYTES), source:unsigned(first + 4, 4)
  source:expect(
    native.crc32(content) == source:unsigned(first + 16, 4),
    "the checksum of record %d is wrong",
    number
  )
  if kind == BYTES then
    return content
  end
  local record = Source.from_string(("%s, record %d"):format(source.name, number), content)
  local safetensors = require("tycho.files.safetensors")
  record:expect(kind == SAFETENSORS and safetensors.recognises(record), "it is of an unknown kind")
  return safetensors.read(record)
end

---What follows the last whole record is a torn one, unless a record comes after it.
local function check_tail(source, at, count)
  local found = source:find(MARKER, at + 1)
  while found do
    local text = "the header of record %d, at byte %.0f, is wrong"
    source:expect(not read_header(source, found), text, count + 1, at)
    found = source:find(MARKER, found + 1)
  end
end

local function check_version(source)
  local version = source:unsigned(#MAGIC, 8)
  if version ~= VERSION then
    source:fail("it has record format version %.0f, and this Tycho reads %d; upgrade Tycho", version, VERSION)
  end
end

---Calls `add(offset, crc)` for each record, and returns where the last ends. A torn last record is left out.
---@param source tycho.files.Source
---@param add fun(offset: integer, crc: integer)
---@return integer
function layout.index(source, add)
  check_version(source)
  local at, count = #layout.FILE_HEADER, 0
  local limit, crc = read_header(source, at)
  while limit do
    local fits = limit - at - HEADER_BYTES <= layout.MAX_RECORD
    source:expect(fits, "record %d is too large: the limit is 1 GiB", count + 1)
    local next_limit, next_crc = read_header(source, limit)
    if limit > source.size or not next_limit and not is_whole(source, at, limit) then
      check_tail(source, limit - 1, count)
      return at
    end
    add(at, crc)
    at, count, limit, crc = limit, count + 1, next_limit, next_crc
  end
  check_tail(source, at, count)
  return at
end

---Where the last whole record ends. Unless one is torn, that takes reading only the last.
---@param source tycho.files.Source
---@return integer
function layout.whole_length(source)
  check_version(source)
  local span, searched = 4096, source.size
  while searched > 0 and span <= 4 * layout.MAX_RECORD do
    local from = math.max(source.size - span, 0)
    local at = source:find(MARKER, from)
    while at and at < searched do
      local limit = read_header(source, at)
      if limit == source.size and is_whole(source, at, limit) then
        return limit
      end
      at = source:find(MARKER, at + 1)
    end
    span, searched = 2 * span, from
  end
  return layout.index(source, function() end)
end

return layout
