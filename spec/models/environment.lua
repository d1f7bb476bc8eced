-- Sets environment variables in this process until the running spec ends.
local busted = require("busted")
local ffi = require("ffi")

pcall(ffi.cdef, "int setenv(const char *, const char *, int); int unsetenv(const char *);")

local function assign(name, value)
  assert((value and ffi.C.setenv(name, value, 1) or ffi.C.unsetenv(name)) == 0)
end

-- Call it in a `describe`. The function it returns takes values by name; false unsets.
return function()
  local earlier = {}
  busted.after_each(function()
    for name, value in pairs(earlier) do
      assign(name, value)
    end
  end)
  return function(values)
    for name, value in pairs(values) do
      if earlier[name] == nil then
        earlier[name] = os.getenv(name) or false
      end
      assign(name, value)
    end
  end
end
