---The state of `math.random`, so that it can be saved and put back.
local ffi = require("ffi")

local math_random = {}

-- Lua has no call that reads the state of math.random. LuaJIT keeps it, four words, in an upvalue.
local _, random_state = debug.getupvalue(math.randomseed, 1)
local STATE_BYTES = 32

---@return string
function math_random.state()
  return ffi.string(random_state, STATE_BYTES)
end

---@param state string
function math_random.set_state(state)
  ffi.copy(random_state, state, math.min(#state, STATE_BYTES))
end

return math_random
