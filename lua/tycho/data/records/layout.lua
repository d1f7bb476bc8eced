---Where the records of a file lie. docs/data.md describes the binary format; a text file has one on each line.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local native = require("tycho.native")
local output = require("tycho.files.output")
local ty = require("tycho")

local layout = {}

local MAGIC, VERSION = "\137TYREC\r\n", 1
local MARKER = "\243R\138C"
local HEADER_BYTES = 24
local BYTES, SAFETENSORS = 0, 1

layout.FILE_HEADER = MAGIC .. output.unsigned(VERSION, 8)
layout.MAX_RECORD = 2 ^ 30

---@param bytes tycho.Tensor A whole file.
---@return boolean
function layout.is_binary(bytes)
  local source = Source.new("", bytes)
  return source.size > 0 and source:has(0, MAGIC:sub(1, math.min(source.size, #MAGIC)))
end

---A binary record, header and all.
---@param value any
---@return string
function layout.encode(value)
  local content = value
  if type(value) ~= "string" then
    local pieces, length = require("tycho.files.safetensors").record_pieces(value), 0
    for _, piece in ipairs(pieces) do
      length = length + output.length(piece)
      check.that(length <= layout.MAX_RECORD, "a record", "at most 1 GiB", piece)
    end
    content = output.string(pieces)
  end
  check.that(#content <= layout.MAX_RECORD, "a record", "at most 1 GiB", #content)
  local header = MARKER
    .. output.unsigned(type(value) == "string" and BYTES or SAFETENSORS, 4)
    .. output.unsigned(#content, 8)
    .. output.unsigned(native.crc32(content), 4)
  return header .. output.unsigned(native.crc32(header), 4) .. content
end

local function has_header(source, at)
  return at + HEADER_BYTES <= source.size
    and source:has(at, MARKER)
    and native.crc32(source:string(at, HEADER_BYTES - 4)) == source:unsigned(at + HEADER_BYTES - 4, 4)
end

---What the record between two offsets holds, or nil if its checksum is wrong.
local function content_of(source, first, limit)
  local content = source:string(first + HEADER_BYTES, limit - first - HEADER_BYTES)
  return native.crc32(content) == source:unsigned(first + 16, 4) and content or nil
end

---The value of a binary record. Its tensors are copies, so writing to them leaves the record whole.
---@param source tycho.files.Source
---@param first integer
---@param limit integer
---@param number integer For messages.
---@return any
function layout.decode(source, first, limit, number)
  local content, kind = content_of(source, first, limit), source:unsigned(first + 4, 4)
  source:expect(content, "the checksum of record %d is wrong", number)
  ---@cast content string
  if kind == BYTES then
    return content
  end
  local record = Source.from_string(("%s, record %d"):format(source.name, number), content)
  local safetensors = require("tycho.files.safetensors")
  record:expect(kind == SAFETENSORS and safetensors.recognises(record), "it is of an unknown kind")
  return safetensors.read(record)
end

---Collects offsets in a tensor, as there may be more than a list can hold.
local function offset_list()
  local offsets, count = ty.empty({ 1024 }, { dtype = "float64" }), 0
  local to, capacity = offsets:data_ptr(), #offsets
  return function(offset)
    if count == capacity then
      offsets = ty.cat({ offsets, ty.empty_like(offsets) })
      to, capacity = offsets:data_ptr(), #offsets
    end
    to[count], count = offset, count + 1
  end, function()
    return offsets:narrow(1, 1, count):clone()
  end
end

---What follows the last whole record is a torn one, unless a record comes after it.
local function check_tail(source, at, count)
  local found = native.find_bytes(source.bytes, MARKER, at + 1)
  while found do
    source:expect(
      not has_header(source, found),
      "the header of record %d, at byte %.0f, is wrong",
      count + 1,
      at
    )
    found = native.find_bytes(source.bytes, MARKER, found + 1)
  end
end

local function index_binary(source, add)
  local version, at, count = source:unsigned(#MAGIC, 8), #layout.FILE_HEADER, 0
  if version ~= VERSION then
    source:fail("it has record format version %.0f, and this Tycho reads %d; upgrade Tycho", version, VERSION)
  end
  add(at)
  while has_header(source, at) do
    local length = source:unsigned(at + 8, 8)
    local limit = at + HEADER_BYTES + length
    source:expect(length <= layout.MAX_RECORD, "record %d is too large: the limit is 1 GiB", count + 1)
    if limit > source.size or not has_header(source, limit) and not content_of(source, at, limit) then
      return limit < source.size and check_tail(source, limit - 1, count)
    end
    at, count = limit, count + 1
    add(at)
  end
  check_tail(source, at, count)
end

local function index_text(source, add)
  if native.find_bytes(source.bytes, "\0", 0) then
    source:fail("neither a record file nor UTF-8 text: it has zero bytes")
  end
  local at = source:has(0, "\239\187\191") and 3 or 0
  add(at)
  while at < source.size do
    at = (native.find_bytes(source.bytes, "\n", at) or source.size - 1) + 1
    add(at)
  end
end

---The offset of each record, and then of the end of the last. A torn last record is left out.
---@param source tycho.files.Source
---@return tycho.Tensor
function layout.index(source)
  local add, finish = offset_list()
  local index = layout.is_binary(source.bytes) and index_binary or index_text
  index(source, add)
  return finish()
end

return layout
