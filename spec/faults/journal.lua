-- Notes each call before it is made, so that after a crash the file names the one at fault.
local ffi = require("ffi")

ffi.cdef([[
int open(const char *, int, ...);
long pwrite(int, const void *, size_t, long);
]])

local WRITE_ONLY = 1

return function(path)
  assert(io.open(path, "w")):close()
  local descriptor = ffi.C.open(path, WRITE_ONLY)
  return function(text)
    ffi.C.pwrite(descriptor, text .. "\n", #text + 1, 0)
  end
end
