---The numbers, strings and arrays of a Torch7 file, in its binary or its ASCII encoding.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local ffi = require("ffi")
local ty = require("tycho")

---@class tycho.t7.Stream
---@field source tycho.files.Source
---@field at integer
---@field int fun(self: tycho.t7.Stream): integer
---@field long fun(self: tycho.t7.Stream): any
---@field double fun(self: tycho.t7.Stream): number
---@field characters fun(self: tycho.t7.Stream, count: integer): string
---@field elements fun(self: tycho.t7.Stream, dtype: string, count: integer): tycho.Tensor

local function skip(stream, length)
  stream.source:check_range(stream.at, length)
  stream.at = stream.at + length
  return stream.at - length
end

local Binary = {}
Binary.__index = Binary

function Binary:int()
  return self.source:signed(skip(self, 4), 4)
end

function Binary:long()
  return self.source:signed(skip(self, self.long_bytes), self.long_bytes)
end

function Binary:double()
  return self.source:double(skip(self, 8))
end

function Binary:characters(count)
  return self.source:string(skip(self, count), count)
end

function Binary:elements(dtype, count)
  local stored = dtype == "int64" and self.long_bytes == 4 and "int32" or dtype
  return self.source:tensor(skip(self, count * Source.widths[stored]), stored, { count }):to(dtype)
end

local Ascii = {}
Ascii.__index = Ascii

local MAX_WORD = 64

local function end_line(stream)
  for _, ending in ipairs({ "\r", "\n" }) do
    stream.at = stream.at + (stream.source:has(stream.at, ending) and 1 or 0)
  end
end

function Ascii:word()
  local bytes, first, size = self.source:pointer(0, 0), self.at, self.source.size
  while first < size and bytes[first] <= 32 do
    first = first + 1
  end
  local last = first
  while last < size and bytes[last] > 32 and last - first <= MAX_WORD do
    last = last + 1
  end
  self.source:check_range(last, 1) -- without its ending, a number may have lost digits
  self.at = last + (bytes[last] == 13 and last + 1 < size and 2 or 1)
  return ffi.string(bytes + first, last - first)
end

function Ascii:double()
  local word = self:word()
  local value = #word <= MAX_WORD and tonumber(word)
  if not value then
    self.source:expect(
      false,
      "it has %s before byte %d, where a number belongs",
      check.describe(word),
      self.at
    )
  end
  return value
end

function Ascii:int()
  local value = self:double()
  self.source:expect(value % 1 == 0, "it has %s before byte %d, where a whole number belongs", value, self.at)
  return value
end

Ascii.long = Ascii.int

function Ascii:exact_long()
  local sign, digits = self:word():match("^(-?)(%d+)$")
  self.source:expect(digits, "it has no whole number before byte %d", self.at)
  local value = ffi.new("int64_t")
  for i = 1, #digits do
    value = value * 10 + (digits:byte(i) - 48)
  end
  return sign == "" and value or -value
end

function Ascii:characters(count)
  local text = Binary.characters(self, count)
  if count > 0 then
    end_line(self)
  end
  return text
end

function Ascii:elements(dtype, count)
  if Source.widths[dtype] == 1 then -- bytes are written as they are
    return Source.from_string(self.source.name, self:characters(count)):tensor(0, dtype, { count })
  end
  self.source:check_range(self.at, 2 * count)
  local is_float = dtype:find("float")
  local values = ty.empty({ count }, { dtype = is_float and "float64" or "int64" })
  local to, read = values:data_ptr(), is_float and self.double or self.exact_long
  for i = 0, count - 1 do
    to[i] = read(self)
  end
  return values:to(dtype)
end

local stream = {}

---@param source tycho.files.Source
---@param long_bytes 4|8 The size of a C long where the file was written.
---@return tycho.t7.Stream
function stream.binary(source, long_bytes)
  return setmetatable({ source = source, at = 0, long_bytes = long_bytes }, Binary)
end

---@param source tycho.files.Source
---@return tycho.t7.Stream
function stream.ascii(source)
  return setmetatable({ source = source:in_memory(), at = 0 }, Ascii)
end

return stream
