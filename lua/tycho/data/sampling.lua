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

---What each running `apart` has to put back, oldest first. A `get` that yields lets them end in any order, or never.
---@type { thread: string, random: string }[]
local open = {}

local function leave(saved)
  for i = #open, 1, -1 do
    if open[i] == saved then
      local later = open[i + 1]
      table.remove(open, i)
      if later then
        later.thread, later.random = saved.thread, saved.random
      else
        native.leave_sampling(saved.thread)
        math_random.set_state(saved.random)
      end
    end
  end
end

---Only the caller's stack holds a guard, so it is collected with a coroutine that is dropped or reset.
local first_guard = newproxy(true)
getmetatable(first_guard).__gc = function(guard)
  leave(debug.getfenv(guard))
end

local function finish(guard, ...)
  leave(debug.getfenv(guard))
  return errors.pass(...)
end

---Calls `fn` as a worker would, on one core and outside every mode, then puts both generators back.
---@param fn function
---@param ... any
---@return any ...
function sampling.apart(fn, ...)
  local saved = { thread = native.enter_sampling(), random = math_random.state() }
  local guard = debug.setfenv(newproxy(first_guard), saved)
  open[#open + 1] = saved
  return finish(guard, errors.catch(ty.scope, false, ty.autocast, false, ty.no_grad, fn, ...))
end

return sampling
