---Optional C libraries, called through the FFI.
local ffi = require("ffi")

local foreign = {}

ffi.cdef('void *tycho_dlopen(const char *, int) __asm__("dlopen");')
local RTLD_LAZY = 1

---Opens the first of the libraries that is installed. The functions are declared under names of Tycho's own,
---so that they cannot clash with a user's declarations of the same library.
---@param names string[]
---@param prototypes string One function a line.
---@return table<string, any>? functions Nothing if no library is found.
function foreign.open(names, prototypes)
  for _, name in ipairs(names) do
    local found, library = pcall(ffi.load, name)
    if found then
      ffi.C.tycho_dlopen(name, RTLD_LAZY) -- for good: finalizers may call it while the Lua state closes
      local functions = { library = library }
      for result, symbol, parameters in prototypes:gmatch("([^;]-)([%w_]+)(%b());") do
        ffi.cdef(('%s tycho_%s%s __asm__("%s");'):format(result, symbol, parameters, symbol))
        functions[symbol] = library["tycho_" .. symbol]
      end
      return functions
    end
  end
end

return foreign
