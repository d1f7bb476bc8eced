local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")
local ty = require("tycho")

---The bytes of a file, or of a part of one, for a reader to pick through. Offsets count from 0. Every access is
---checked, and every error names the file.
---@class tycho.files.Source
---@field name string
---@field bytes tycho.Tensor
---@field size integer
---@field private first ffi.cdata*
local Source = {}
Source.__index = Source

Source.MAX_RANK = 8
Source.MAX_DEPTH = 100

---Bytes an element, for Tycho's dtypes and for the unsigned ones that a reader widens.
---@type table<string, integer>
Source.widths = {
  bool = 1,
  uint8 = 1,
  int8 = 1,
  int16 = 2,
  uint16 = 2,
  int32 = 4,
  uint32 = 4,
  int64 = 8,
  uint64 = 8,
  float16 = 2,
  bfloat16 = 2,
  float32 = 4,
  float64 = 8,
}

---@param name string
---@param bytes tycho.Tensor
---@return tycho.files.Source
function Source.new(name, bytes)
  local first = ffi.cast("uint8_t *", bytes:data_ptr())
  return setmetatable({ name = name, bytes = bytes, size = bytes:numel(), first = first }, Source)
end

---@param name string
---@param content string
---@return tycho.files.Source
function Source.from_string(name, content)
  local source = Source.new(name, ty.empty({ #content }, { dtype = "uint8" }))
  ffi.copy(source.first, content, #content)
  return source
end

---Maps a file, which must not be empty.
---@param path string
---@return tycho.files.Source
function Source.open(path)
  local source = Source.new(path, native.map_file(path))
  if source.size == 0 then
    source:fail("the file is empty")
  elseif source:has(0, "version https://git-lfs") then
    source:fail("it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
  end
  return source
end

---@param format string
---@param ... any
function Source:fail(format, ...)
  check.fail("%s: %s", self.name, format:format(...))
end

---Fails, calling the file damaged, unless `ok`.
---@param ok any
---@param format string
---@param ... any
function Source:expect(ok, format, ...)
  if not ok then
    self:fail("damaged: " .. format, ...)
  end
end

---@param value any
---@return boolean
function Source.is_count(value)
  return type(value) == "number" and 1 / value > 0 and value <= 2 ^ 53 and value % 1 == 0 -- and so not -0
end

---The address of `length` bytes at `offset`, valid while the source lives.
---@param offset integer
---@param length integer
---@return ffi.cdata*
function Source:pointer(offset, length)
  self:expect(offset >= 0 and length >= 0, "it states a negative size or offset")
  if offset + length > self.size then
    self:fail("truncated: it has %.0f bytes, and needs at least %.0f", self.size, offset + length)
  end
  return self.first + offset
end

---@param offset integer
---@param length integer
---@return string
function Source:string(offset, length)
  return ffi.string(self:pointer(offset, length), length)
end

---@param offset integer
---@param text string
---@return boolean
function Source:has(offset, text)
  return offset >= 0 and offset + #text <= self.size and self:string(offset, #text) == text
end

---@param offset integer
---@param width integer In bytes.
---@param big_endian? boolean
---@return integer
function Source:unsigned(offset, width, big_endian)
  local digits, value = self:pointer(offset, width), 0
  for i = 0, width - 1 do
    value = value * 256 + digits[big_endian and i or width - 1 - i]
  end
  return value
end

local cell = ffi.new("union { int64_t whole; uint64_t bits; double real; uint8_t bytes[8]; }") --[[@as any]]

---A little-endian integer of up to 8 bytes; cdata beyond 2^53.
---@param offset integer
---@param width integer
---@return any
function Source:signed(offset, width)
  local digits = self:pointer(offset, width)
  cell.whole = width > 0 and digits[width - 1] >= 128 and -1 or 0
  ffi.copy(cell.bytes, digits, width)
  return (cell.whole > 2 ^ 53 or cell.whole < -2 ^ 53) and cell.whole or tonumber(cell.whole)
end

---@param offset integer
---@param big_endian? boolean
---@return number
function Source:double(offset, big_endian)
  local digits = self:pointer(offset, 8)
  for i = 0, 7 do
    cell.bytes[i] = digits[big_endian and 7 - i or i]
  end
  -- LuaJIT keeps its other types in the spare bits of NaNs, so a file's NaN must never become a Lua value.
  return cell.bits * 2 > 0xffe0000000000000ULL and 0 / 0 or cell.real
end

---The number of elements in a shape that the file states.
---@param shape any
---@return integer
function Source:count(shape)
  self:expect(type(shape) == "table" and (shape[1] or not next(shape)), "a shape is not a list")
  if #shape > Source.MAX_RANK then
    self:fail("a tensor has %d dimensions, and the limit is %d", #shape, Source.MAX_RANK)
  end
  local count, extent = 1, 1
  for d = 1, #shape do
    local size = shape[d]
    self:expect(Source.is_count(size), "a shape has the size %s", check.describe(size))
    count, extent = count * size, extent * math.max(size, 1)
  end
  if extent > 2 ^ 53 then
    self:expect(false, "the shape [%s] is too large", table.concat(shape, ", "))
  end
  return count
end

local function widen(source, signed, dtype)
  if dtype == "uint16" then
    return signed:to("int32") % 2 ^ 16
  elseif dtype == "uint32" then
    return signed:to("int64") % 2 ^ 32
  elseif signed:lt(0):sum():item() > 0 then
    source:fail("a uint64 tensor holds numbers of 2^63 or more, which no dtype of Tycho's can")
  end
  return signed
end

---A row-major tensor over the file's own bytes. Unsigned types that Tycho lacks become wider signed ones.
---@param offset integer
---@param dtype string
---@param shape integer[]
---@param big_endian? boolean
---@return tycho.Tensor
function Source:tensor(offset, dtype, shape, big_endian)
  local count, width = self:count(shape), Source.widths[dtype]
  self:pointer(offset, count * width)
  if dtype == "bool" then -- kernels rely on true being 1
    return native.tensor_in_bytes(self.bytes, offset, "uint8", shape):ne(0)
  elseif dtype:find("^uint") and width > 1 then
    return widen(self, self:tensor(offset, dtype:sub(2), shape, big_endian), dtype)
  elseif big_endian and width > 1 then
    local swapped = native.tensor_in_bytes(self.bytes, offset, "uint8", { count, width }):flip(2)
    return native.tensor_in_bytes(swapped:contiguous(), 0, dtype, shape)
  end
  return native.tensor_in_bytes(self.bytes, offset, dtype, shape)
end

---A view, as the file describes it, of the elements of `flat`.
---@param flat tycho.Tensor
---@param offset any
---@param shape any
---@param strides any
---@return tycho.Tensor
function Source:view(flat, offset, shape, strides)
  if self:count(shape) == 0 then
    return ty.empty(shape, { dtype = flat.dtype })
  end
  local fits = Source.is_count(offset) and type(strides) == "table" and #strides == #shape
  local last, steps = offset, {}
  for d, size in ipairs(shape) do
    steps[d] = fits and (size == 1 and not Source.is_count(strides[d]) and 1 or strides[d])
    fits = fits and Source.is_count(steps[d])
    last = fits and last + (size - 1) * steps[d]
  end
  self:expect(fits and last < #flat, "a tensor reaches outside its storage of %.0f elements", #flat)
  return flat:as_strided({ unpack(shape) }, steps, flat:storage_offset() + offset)
end

---@param offset integer
---@param length integer
---@param name? string
---@return tycho.files.Source
function Source:part(offset, length, name)
  return Source.new(name or self.name, self:tensor(offset, "uint8", { length }))
end

---What a gzip file holds, or any other source as it is.
---@return tycho.files.Source
function Source:unpacked()
  if not self:has(0, "\31\139") then
    return self
  end
  self:pointer(0, 18)
  return Source.new(self.name, native.inflate(self.name, self.bytes, true, self:unsigned(self.size - 4, 4)))
end

return Source
