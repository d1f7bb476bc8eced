---A search for a step that meets the strong Wolfe conditions: algorithms 3.5 and 3.6 of Nocedal and Wright's
---"Numerical Optimization", with cubic interpolation.

---@class tycho.optim.Point
---@field t number How far along the line it lies.
---@field loss number
---@field slope number Along the line.
---@field gradient tycho.Tensor

local DECREASE, CURVATURE, NARROWEST = 1e-4, 0.9, 1e-9

---Where the cubic through two points is lowest, kept within `low` and `high`; their middle if it has no such place.
local function interpolate(a, b, low, high)
  if a.t > b.t then
    a, b = b, a
  end
  local bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
  local root = math.sqrt(bend * bend - a.slope * b.slope)
  local t = b.t - (b.t - a.t) * ((b.slope + root - bend) / (b.slope - a.slope + 2 * root))
  return t ~= t and (low + high) / 2 or math.min(math.max(t, low), high)
end

---@param evaluate fun(t: number): tycho.optim.Point
---@param start tycho.optim.Point At 0.
---@param t number The first step to try.
---@param reach number The most that a step of 1 changes any parameter.
---@param tries integer How many more it may try.
---@return tycho.optim.Point
return function(evaluate, start, t, reach, tries)
  local function is_too_high(point) -- or NaN
    return point.loss ~= point.loss or point.loss > start.loss + DECREASE * point.t * start.slope
  end
  local function is_flat(point)
    return math.abs(point.slope) <= -CURVATURE * start.slope
  end

  -- Further out, until an acceptable step lies between two points.
  local best, other, tried = start, evaluate(t), 0
  while tried < tries and not (is_too_high(other) or tried > 1 and other.loss >= best.loss) do
    if is_flat(other) then
      return other
    elseif other.slope >= 0 then
      break
    end
    t = interpolate(best, other, other.t + 0.01 * (other.t - best.t), 10 * other.t)
    best, other, tried = other, evaluate(t), tried + 1
  end
  best = tried < tries and best or start
  if other.loss < best.loss then
    best, other = other, best
  end

  -- Then inwards. A second step in a row near an end is moved away from it.
  local was_near_end = false
  for _ = tried + 1, tries do
    local low, high = math.min(best.t, other.t), math.max(best.t, other.t)
    if (high - low) * reach < NARROWEST then
      break
    end
    local margin = 0.1 * (high - low)
    t = interpolate(best, other, low, high)
    local is_near_end = math.min(high - t, t - low) < margin
    if is_near_end and (was_near_end or t >= high or t <= low) then
      t, is_near_end = high - t < t - low and high - margin or low + margin, false
    end
    was_near_end = is_near_end
    local point = evaluate(t)
    if is_too_high(point) or point.loss >= best.loss then
      other = point
      if other.loss < best.loss then
        best, other = other, best
      end
    elseif is_flat(point) then
      return point
    else
      best, other = point, point.slope * (other.t - best.t) >= 0 and best or other
    end
  end
  return best
end
