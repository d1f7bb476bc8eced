local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")
local ty = require("tycho")

---The bytes of a file, or of a part of one, for a reader to pick through. Offsets count from 0. Every access is
---checked, and every error names the file. The bytes are in memory, or on disk and read as they are asked for.
---@class tycho.files.Source
---@field name string
---@field size integer
---@field bytes tycho.Tensor Only in memory.
---@field file? tycho.Tensor On disk, the handle of the open file.
---@field device? string Where `tensor` puts its results. Default: the CPU.
---@field is_mapped? boolean
---@field private base integer Where it starts in the file.
---@field private stamp? string How the file was when it was opened.
---@field private window tycho.files.Window
local Source = {}
Source.__index = Source

---The bytes from `first` to `limit` of a file, which `pointer` has at hand. The parts of a file share one.
---@alias tycho.files.Window { first: integer, limit: integer, address: ffi.cdata*?, memory: userdata? }

local BYTES = ffi.typeof("uint8_t *")
local WINDOW = 16 * 1024
local CHUNK = 2 ^ 22 -- elements that pass through the host's memory at a time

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
  complex64 = 8,
  complex128 = 16,
}

---@param name string
---@param bytes tycho.Tensor
---@return tycho.files.Source
function Source.new(name, bytes)
  local window = { first = 0, limit = bytes:numel(), address = ffi.cast(BYTES, bytes:data_ptr()) }
  return setmetatable({ name = name, bytes = bytes, size = window.limit, base = 0, window = window }, Source)
end

---@param name string
---@param content string
---@return tycho.files.Source
function Source.from_string(name, content)
  local source = Source.new(name, ty.empty({ #content }, { dtype = "uint8" }))
  ffi.copy(source.window.address, content, #content)
  return source
end

---A file that stays on disk until `close`, or until the source is collected.
---@param path string
---@param file? tycho.Tensor Its handle, if it is open already.
---@return tycho.files.Source
function Source.on_disk(path, file)
  local source = { name = path, file = file or native.open_file(path), base = 0, window = { first = 0, limit = -1 } }
  source.size, source.stamp = native.describe_file(source.file)
  return setmetatable(source, Source)
end

---A whole file, which must not be empty, read into memory.
---@param path string
---@return tycho.files.Source
function Source.open(path)
  return Source.new(path, native.read_file(path)):check_content()
end

---A text file as UTF-8, in memory and without a byte-order mark.
---@param path string
---@param encoding? string One of iconv's names. Default: what a byte-order mark declares, or else UTF-8.
---@return tycho.files.Source
function Source.text(path, encoding)
  Source.check_encoding(encoding)
  return Source.new(path, native.decode_file(path, encoding))
end

---Keeps out iconv's suffixes, such as //IGNORE, which would drop characters.
---@param encoding any
function Source.check_encoding(encoding)
  local fits = rawequal(encoding, nil) or type(encoding) == "string" and encoding:find("^[%w._:-]+$")
  check.that(fits, "the option encoding", 'a name such as "UTF-8"', encoding)
end

---Refuses an empty file, and what Git leaves in a large file's place.
---@return tycho.files.Source self
function Source:check_content()
  if self.size == 0 then
    self:fail("the file is empty")
  elseif self:has(0, "version https://git-lfs") then
    self:fail("it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
  end
  return self
end

---Fails if the file has been written to since it was opened: what was read may be a mix of old and new.
function Source:check_unchanged()
  if self.file and select(2, native.describe_file(self.file)) ~= self.stamp then
    self:fail("another program changed it while it was being read")
  end
end

function Source:close()
  if self.file then
    self.file:free()
  end
end

---Calls `read(source)`, and closes the file if that fails.
---@param read fun(source: tycho.files.Source): any, any
---@return any, any
function Source:attempt(read)
  local ok, value, second = pcall(read, self)
  if not ok then
    self:close()
    error(value, 0)
  end
  return value, second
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

---Fails unless there are `length` bytes at `offset`.
---@param offset integer
---@param length integer
function Source:check_range(offset, length)
  self:expect(offset >= 0 and length >= 0, "it states a negative size or offset")
  if offset + length > self.size then
    self:fail("truncated: it has %.0f bytes, and needs at least %.0f", self.size, offset + length)
  end
end

---The address of `length` bytes at `offset`. It is valid while the source lives or, on disk, until the next access.
---@param offset integer
---@param length integer
---@return ffi.cdata*
function Source:pointer(offset, length)
  self:check_range(offset, length)
  local window, at = self.window, self.base + offset
  if at < window.first or at + length > window.limit then
    local first = at - at % WINDOW
    local limit = math.min(at + length - (at + length) % WINDOW + WINDOW, self.base + self.size)
    window.memory = native.read_bytes(self.file, first, limit - first)
    window.first, window.limit, window.address = first, limit, ffi.cast(BYTES, window.memory)
  end
  return window.address + (at - window.first)
end

---Continues the CRC-32 `so_far` over a range.
---@param offset integer
---@param length integer
---@param so_far? integer
---@return integer
function Source:crc32(offset, length, so_far)
  self:check_range(offset, length)
  return native.crc32(self.file or self.bytes, so_far, self.base + offset, length)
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

---Elements as they lie, on the CPU: read from disk into a tensor of their own, or a view of the memory.
local function raw(source, offset, dtype, shape, destination)
  if source.file then
    return native.read_tensor(source.file, source.base + offset, dtype, shape, destination)
  end
  return native.tensor_in_bytes(source.bytes, offset, dtype, shape)
end

local function decode(source, offset, dtype, shape, big_endian)
  local width = Source.widths[dtype]
  if dtype == "bool" then -- kernels rely on true being 1
    return raw(source, offset, "uint8", shape):ne(0)
  elseif dtype:find("^uint") and width > 1 then
    return widen(source, decode(source, offset, dtype:sub(2), shape, big_endian), dtype)
  elseif big_endian and width > 1 then
    local parts = dtype:find("^complex") and 2 or 1
    local swapped = raw(source, offset, "uint8", { source:count(shape) * parts, width / parts }):flip(2)
    return native.tensor_in_bytes(swapped:contiguous(), 0, dtype, shape)
  end
  return raw(source, offset, dtype, shape)
end

local widened = { uint16 = "int32", uint32 = "int64", uint64 = "int64" }

---Reading one chunk overlaps the upload of the one before.
local function fill(x, source, offset, dtype)
  local flat, count, width = x:view(x:numel()), x:numel(), Source.widths[dtype]
  for done = 0, count - 1, CHUNK do
    local length = math.min(CHUNK, count - done)
    local read = raw(source, offset + done * width, dtype, { length }, x.device)
    local chunk, part = native.start_upload(read, x.device), flat:narrow(1, done + 1, length)
    native.finish_uploads(x.device)
    part:copy_(chunk)
    part:free()
    chunk:free()
    read:free()
  end
  flat:free()
  return x
end

---A row-major tensor of the elements at `offset`. Unsigned types that Tycho lacks become wider signed ones. A
---change of device or dtype takes only a few megabytes of the host's memory besides.
---@param offset integer
---@param dtype string As stored.
---@param shape integer[]
---@param options? { big_endian?: boolean, device?: string, dtype?: string }
---@return tycho.Tensor
function Source:tensor(offset, dtype, shape, options)
  options = options or {}
  self:check_range(offset, self:count(shape) * Source.widths[dtype])
  local device, wanted = options.device or self.device or "cpu", options.dtype or widened[dtype] or dtype
  if device == "cpu" and wanted == (widened[dtype] or dtype) then
    return decode(self, offset, dtype, shape, options.big_endian)
  elseif options.big_endian or widened[dtype] or dtype == "bool" then
    return decode(self, offset, dtype, shape, options.big_endian):to(device):to(wanted)
  end
  return fill(ty.empty(shape, { dtype = wanted, device = device }), self, offset, dtype)
end

---A view, as the file describes it, of the elements of `flat`.
---@param flat tycho.Tensor
---@param offset any
---@param shape any
---@param strides any
---@return tycho.Tensor
function Source:view(flat, offset, shape, strides)
  if self:count(shape) == 0 then
    return ty.empty(shape, { dtype = flat.dtype, device = flat.device })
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
  self:check_range(offset, length)
  local part = self.file and { file = self.file, stamp = self.stamp, base = self.base + offset, window = self.window }
    or Source.new(self.name, raw(self, offset, "uint8", { length }))
  part.name, part.size, part.device = name or self.name, length, self.device
  return setmetatable(part, Source)
end

---The same bytes, all in memory.
---@return tycho.files.Source
function Source:in_memory()
  return self.file and Source.new(self.name, raw(self, 0, "uint8", { self.size })) or self
end

---A file on disk, mapped. Its tensors are then the file's own pages, and change when another program writes to it.
---@return tycho.files.Source
function Source:mapped()
  local source = Source.new(self.name, native.map_file(self:check_content().file))
  source.device, source.is_mapped = self.device, true
  return source
end

---The offset of the first `text` at or after `from`.
---@param text string
---@param from integer
---@return integer?
function Source:find(text, from)
  for at = from, self.size - 1, WINDOW do
    local found = self:string(at, math.min(WINDOW + #text - 1, self.size - at)):find(text, 1, true)
    if found then
      return at + found - 1
    end
  end
end

---What a gzip file holds, or any other source as it is.
---@return tycho.files.Source
function Source:unpacked()
  if not self:has(0, "\31\139") then
    return self
  end
  self:check_range(0, 18)
  local size = self:unsigned(self.size - 4, 4)
  return Source.new(self.name, native.inflate(self.name, self:in_memory().bytes, true, size))
end

return Source
