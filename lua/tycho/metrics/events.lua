---TensorBoard's event files: TFRecord frames around protocol buffer messages of the type Event.
local bit = require("bit")
local ffi = require("ffi")

local events = {}

local crc_table = {}
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do
    crc = bit.bxor(bit.rshift(crc, 1), bit.band(crc, 1) * 0x82F63B78)
  end
  crc_table[byte] = crc
end

---The bytes of a number in memory, which on the supported processors is little-endian.
---@param ctype string
---@param value number
---@return string
local function bytes_of(ctype, value)
  local cell = ffi.new(ctype, value)
  return ffi.string(cell, ffi.sizeof(cell))
end

---CRC-32C, rotated and offset as TFRecord asks.
---@param data string
---@return string
local function checksum(data)
  local crc = -1
  for i = 1, #data do
    crc = bit.bxor(bit.rshift(crc, 8), crc_table[bit.band(bit.bxor(crc, data:byte(i)), 255)])
  end
  return bytes_of("int32_t[1]", bit.tobit(bit.ror(bit.bnot(crc), 15) + 0xA282EAD8))
end

---@param number integer
---@return string
local function varint(number)
  if number < 128 then
    return string.char(number)
  end
  return string.char(128 + number % 128) .. varint(math.floor(number / 128))
end

local VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

---@param number integer
---@param wire_type integer
---@param data string
---@return string
local function field(number, wire_type, data)
  return varint(number * 8 + wire_type) .. (wire_type == DELIMITED and varint(#data) or "") .. data
end

---@param time number Seconds since 1970.
---@param fields string
---@return string
local function record(time, fields)
  local event = field(1, FIXED64, bytes_of("double[1]", time)) .. fields
  local length = bytes_of("uint64_t[1]", #event)
  return length .. checksum(length) .. event .. checksum(event)
end

---The record that starts a file. In version 1 an event whose step is below the last one's replaces its own names'
---values from there on. Version 2 could only drop those of all names, whose steps may count different things.
---@param time number
---@return string
function events.header(time)
  return record(time, field(3, DELIMITED, "brain.Event:1"))
end

---@param time number
---@param step integer
---@param names string[]
---@param values table<string, number>
---@return string
function events.scalars(time, step, names, values)
  local entries = {}
  for i, name in ipairs(names) do
    local entry = field(1, DELIMITED, name) .. field(2, FIXED32, bytes_of("float[1]", values[name]))
    entries[i] = field(1, DELIMITED, entry)
  end
  return record(time, field(2, VARINT, varint(step)) .. field(5, DELIMITED, table.concat(entries)))
end

---An empty event, after which the one at `step` replaces what an earlier run wrote for that step and later ones.
---@param time number
---@param step integer
---@return string
function events.rewind(time, step)
  return events.scalars(time, step + 1, {}, {})
end

return events
