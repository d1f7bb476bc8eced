---What `ty.compile` knows of Lua's standard libraries and of Tycho's own tables.
local native = require("tycho.native")
local ty = require("tycho")

local libraries = {}

---The standard C functions. One whose result or effect a replay would miss has its name; the others have false.
---@type table<function, string|false>
libraries.standard = {}

---The tables that hold a library's functions. They are large, and read by name alone.
---@type table<table, true>
libraries.namespaces = {}

---Namespaces that Tycho's layers and tensors read without the user's code naming them.
---@type table<table, string>
libraries.ever_present = { [ty] = "ty", [native.functional] = "F", [native.tensor_methods] = "Tensor" }
libraries.ever_present[string] = "string"

local function words(text)
  return text:gmatch("%S+")
end

for name in words("bit coroutine debug ffi io jit math os package string table") do
  local is_impure = name == "debug" or name == "ffi" or name == "io" or name == "jit" or name == "os"
  libraries.namespaces[require(name)] = true
  for key, fn in pairs(require(name)) do
    libraries.standard[fn] = is_impure and name .. "." .. key
  end
end
for name in words("dofile getfenv load loadfile loadstring setfenv") do
  libraries.standard[_G[name]] = name
end
for name in
  words([[assert collectgarbage error getmetatable ipairs newproxy next pairs pcall print rawequal rawget
  rawset require select setmetatable tonumber tostring type unpack xpcall]])
do
  libraries.standard[_G[name]] = false
end
libraries.standard[math.random], libraries.standard[math.randomseed] = "math.random", "math.randomseed"
-- Output, like that of `print`, changes no result.
for _, fn in ipairs({ io.write, io.flush, io.stdout.write, io.stdout.flush }) do
  libraries.standard[fn] = false
end
libraries.standard[require("table.new")], libraries.standard[require("table.clear")] = false, false
for t in pairs(libraries.ever_present) do
  libraries.namespaces[t] = true
end
for _, t in pairs(native.namespaces) do
  libraries.namespaces[t] = true
end
libraries.namespaces[native.namespaces.signal.windows] = true

---Tycho's functions that read or change what no guard covers.
---@type table<function, string>
libraries.volatile = { [ty.Generator(0).initial_seed] = "initial_seed" }
for name in words("get_num_threads initial_seed memory_stats set_deterministic set_num_threads set_tf32") do
  libraries.volatile[ty[name]] = "ty." .. name
end

---Whether a C function is one of Tycho's.
---@param fn function
---@return boolean
function libraries.is_native(fn)
  local _, upvalue = debug.getupvalue(fn, 2)
  return rawequal(upvalue, native.tensor_metatable)
end

return libraries
