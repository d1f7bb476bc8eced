---The ranges of parameters and of values. A tensor is checked on its device, so nothing waits, and NaN passes. Its
---range includes the ends, which rounding can reach.
local check = require("tycho.check")
local check_range = require("tycho.native").operators.check_range
local ty = require("tycho")

---@class tycho.distributions.Range
---@field low number|tycho.Tensor
---@field high number|tycho.Tensor
---@field wanted string Completes "must be".
---@field whole? boolean
---@field sums_to? number Along the last dimension.

local ranges = {
  real = { low = -math.huge, high = math.huge, wanted = "a number" },
  positive = { low = 0, high = math.huge, wanted = "positive" },
  nonnegative = { low = 0, high = math.huge, wanted = "0 or more" },
  count = { low = 0, high = math.huge, whole = true, wanted = "a whole number of 0 or more" },
  unit = { low = 0, high = 1, wanted = "from 0 to 1" },
  binary = { low = 0, high = 1, whole = true, wanted = "0 or 1" },
  simplex = { low = 0, high = 1, sums_to = 1, wanted = "shares of 0 or more that sum to 1" },
  one_hot = { low = 0, high = 1, whole = true, sums_to = 1, wanted = "one 1 among zeros" },
}

---@param name string
---@param x number|tycho.Tensor A number needs a range between numbers.
---@param range tycho.distributions.Range
function ranges.check(name, x, range)
  if type(x) == "number" then
    local is_inside = x >= range.low and x <= range.high and not (range.whole and x % 1 ~= 0)
    return check.that(is_inside and (x > 0 or range ~= ranges.positive), name, range.wanted, x)
  elseif range == ranges.real then
    return
  end
  local message = ("%s must be %s"):format(name, range.wanted)
  x = x:detach()
  check_range(x, range.low, range.high, range.whole or false, message)
  if range.sums_to then
    local slack = range.sums_to
      * (range.whole and ty.finfo(x.dtype).eps or math.max(4 * ty.finfo(x.dtype).eps, 1e-5))
    check_range(x:sum(-1), range.sums_to - slack, range.sums_to + slack, false, message)
  end
end

return ranges
