-- two_states.lua SCRIPT: runs the script with the arguments 1 to 4, two at a time, each in a Lua state and a thread
-- of its own, and prints what it returns.
local ffi = require("ffi")
local C = ffi.C

ffi.cdef([[
  void *luaL_newstate(void);
  void luaL_openlibs(void *L);
  int luaL_loadstring(void *L, const char *source);
  int lua_pcall(void *L, int arguments, int results, int handler);
  double lua_tonumber(void *L, int index);
  void lua_getfield(void *L, int index, const char *key);
  const char *lua_tolstring(void *L, int index, size_t *length);
  void lua_close(void *L);
  int pthread_create(unsigned long *thread, void *attributes, void *(*start)(void *), void *argument);
  int pthread_join(unsigned long thread, void **result);
]])

local GLOBALS = -10002

-- The new state returns the address of a callback of its own, with which the thread starts.
local STARTER = [[
  local ffi = require("ffi")
  local start = ffi.cast("void *(*)(void *)", function() result = select(2, pcall(loadfile(%q), %d)) end)
  return tonumber(ffi.cast("uintptr_t", start))]]

local function start(number)
  local L, thread = C.luaL_newstate(), ffi.new("unsigned long[1]")
  C.luaL_openlibs(L)
  assert(C.luaL_loadstring(L, STARTER:format(arg[1], number)) == 0 and C.lua_pcall(L, 0, 1, 0) == 0)
  assert(
    C.pthread_create(thread, nil, ffi.cast("void *", ffi.cast("uintptr_t", C.lua_tonumber(L, -1))), nil) == 0
  )
  return { L = L, thread = thread[0] }
end

for first = 1, 3, 2 do
  for _, job in ipairs({ start(first), start(first + 1) }) do
    C.pthread_join(job.thread, nil)
    C.lua_getfield(job.L, GLOBALS, "result")
    print(ffi.string(C.lua_tolstring(job.L, -1, nil)))
    C.lua_close(job.L)
  end
end
