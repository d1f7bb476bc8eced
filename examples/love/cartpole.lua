-- A pole on a cart, after Barto, Sutton and Anderson (1983). Each row of a state is one world: the cart's position and
-- speed, and the pole's angle and its rate.
local ty = require("tycho")

local cartpole = { TRACK = 2.4, STEP_SECONDS = 0.02 }

local GRAVITY, POLE_MASS, MASS, HALF_LENGTH, FORCE, MOST_ANGLE = 9.8, 0.1, 1.1, 0.5, 10, math.rad(12)

---@param worlds integer
---@return tycho.Tensor
function cartpole.start(worlds)
  return (ty.rand(worlds, 4) - 0.5) / 10
end

---@param state tycho.Tensor
---@param actions tycho.Tensor 1 pushes left, and 2 right.
---@return tycho.Tensor state
---@return tycho.Tensor is_up Whether the pole still stands, and the cart is on the track.
function cartpole.step(state, actions)
  local position, speed, angle, spin = unpack(state:unbind(2))
  local sin, cos = angle:sin(), angle:cos()
  local push = ((2 * actions - 3) * FORCE + POLE_MASS * HALF_LENGTH * spin ^ 2 * sin) / MASS
  local turn = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos ^ 2 / MASS))
  local rates = ty.stack({ speed, push - POLE_MASS * HALF_LENGTH * turn * cos / MASS, spin, turn }, 2)
  local is_up = position:abs():lt(cartpole.TRACK):logical_and(angle:abs():lt(MOST_ANGLE))
  return state + cartpole.STEP_SECONDS * rates, is_up
end

return cartpole
