---Random numbers that depend on a seed, an epoch and a place in it, and leave the program's own alone.
local errors = require("tycho.support.errors")
local math_random = require("tycho.support.math_random")
local native = require("tycho.native")
local ty = require("tycho")

local sampling = {}

local randomseed = math.randomseed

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

local function restore(outer, outer_random, ...)
  native.leave_sampling(outer)
  math_random.set_state(outer_random)
  return errors.pass(...)
end

---Calls `fn` as a worker would, on one core and outside every mode, then puts both generators back.
---@param fn function
---@param ... any
---@return any ...
function sampling.apart(fn, ...)
  return restore(
    native.enter_sampling(),
    math_random.state(),
    errors.catch(ty.scope, false, ty.autocast, false, ty.no_grad, fn, ...)
  )
end

return sampling
