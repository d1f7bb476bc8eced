---Random numbers that depend on a seed, an epoch and a place in it, and leave the program's own alone.
local ffi = require("ffi")
local native = require("tycho.native")
local ty = require("tycho")

local sampling = {}

local randomseed = math.randomseed

-- Lua has no call that reads the state of math.random. LuaJIT keeps it, four words, in an upvalue.
local _, random_state = debug.getupvalue(randomseed, 1)
local STATE_BYTES = 32

---@return string
function sampling.math_random_state()
  return ffi.string(random_state, STATE_BYTES)
end

---@param state string
function sampling.set_math_random_state(state)
  ffi.copy(random_state, state, math.min(#state, STATE_BYTES))
end

---Seeds Tycho's default generator and `math.random`. Call it inside `apart`.
---@param seed integer
---@param epoch integer
---@param place integer
function sampling.seed(seed, epoch, place)
  randomseed(native.seed_sample(seed, epoch, place))
end

---A seed from the default generator.
---@return integer
function sampling.new_seed()
  return math.floor(ty.rand({ 1 }, { dtype = "float64" }):item() * 2 ^ 53)
end

local function restore(outer, outer_random, ok, ...)
  native.leave_sampling(outer)
  sampling.set_math_random_state(outer_random)
  if not ok then
    error((...), 0)
  end
  return ...
end

---Calls `fn` as a worker would, on one core and outside every mode, then puts both generators back.
---@param fn function
---@param ... any
---@return any ...
function sampling.apart(fn, ...)
  return restore(
    native.enter_sampling(),
    sampling.math_random_state(),
    pcall(ty.scope, false, ty.autocast, false, ty.no_grad, fn, ...)
  )
end

return sampling
