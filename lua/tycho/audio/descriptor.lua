---File descriptors, which the audio libraries read and write. Bytes in memory get one too.
local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")
local ty = require("tycho")

local C = assert(require("tycho.support.foreign").open(
  { "libc.so.6" },
  [[
  int open(const char *, int, ...);
  int memfd_create(const char *, unsigned);
  int dup(int);
  int close(int);
  int64_t lseek(int, int64_t, int);
  ssize_t pread(int, void *, size_t, int64_t);
  ssize_t pwrite(int, const void *, size_t, int64_t);
  const char *strerror(int);
]]
))

local O_CLOEXEC, MFD_CLOEXEC, SEEK_SET, SEEK_CUR, SEEK_END = 0x80000, 1, 0, 1, 2

---@class tycho.audio.Descriptor
---@field name string Starts each message.
---@field number integer
local Descriptor = {}
Descriptor.__index = Descriptor

local function checked(name, result)
  if result < 0 then
    check.fail("cannot read %s: %s", name, ffi.string(C.strerror(ffi.errno())))
  end
  return assert(tonumber(result))
end

---@param path string
---@return tycho.audio.Descriptor
function Descriptor.open(path)
  local kind = native.describe_path(path)
  if kind and kind ~= "file" then
    check.fail(
      "cannot read %s: it is %s, not a file",
      path,
      kind == "folder" and "a folder" or "a pipe or device"
    )
  end
  return setmetatable({ name = path, number = checked(path, C.open(path, O_CLOEXEC)) }, Descriptor)
end

---An empty file in memory.
---@param name string
---@return tycho.audio.Descriptor
function Descriptor.in_memory(name)
  return setmetatable(
    { name = name, number = checked(name, C.memfd_create("audio", MFD_CLOEXEC)) },
    Descriptor
  )
end

---@param format string
---@param ... any
function Descriptor:fail(format, ...)
  check.fail("%s: %s", self.name, format:format(...))
end

---@return integer
function Descriptor:size()
  local position = C.lseek(self.number, 0, SEEK_CUR)
  local size = checked(self.name, C.lseek(self.number, 0, SEEK_END))
  C.lseek(self.number, position, SEEK_SET)
  return size
end

---@return boolean
function Descriptor:is_at_end()
  return C.lseek(self.number, 0, SEEK_CUR) == self:size()
end

---Goes back to the start.
---@return integer number
function Descriptor:rewind()
  checked(self.name, C.lseek(self.number, 0, SEEK_SET))
  return self.number
end

---A second descriptor, at the start, for a library that closes what it is given.
---@return integer
function Descriptor:duplicate()
  return checked(self.name, C.dup(self:rewind()))
end

local function transfer(self, move, bytes, length)
  local done, step = 0, 1
  while done < length and step > 0 do
    step = checked(self.name, move(self.number, bytes + done, length - done, done))
    done = done + step
  end
  return done
end

---@param length integer
---@return string bytes The first `length`, or all that there are.
function Descriptor:read(length)
  local room = ty.empty({ length }, { dtype = "uint8" })
  local done = transfer(self, C.pread, ffi.cast("char *", room:data_ptr()), length)
  return done > 0 and ffi.string(room:data_ptr(), done) or ""
end

---@param bytes string|tycho.Tensor A string, or contiguous uint8 on the CPU.
function Descriptor:write(bytes)
  transfer(
    self,
    C.pwrite,
    ffi.cast("const char *", type(bytes) == "string" and bytes or bytes:data_ptr()),
    #bytes
  )
end

---Calls `fn` with the file, and closes it whatever happens.
---@param fn fun(file: tycho.audio.Descriptor): any, any
---@return any, any
function Descriptor:use(fn)
  local ok, first, second = pcall(fn, self)
  C.close(self.number)
  if not ok then
    error(first, 0)
  end
  return first, second
end

return Descriptor
