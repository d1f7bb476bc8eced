---An axis: its range, its ticks, and where a value lies along it.

---@class tycho.plot.Axis
---@field low number
---@field high number
---@field log boolean
local Axis = {}
Axis.__index = Axis

---@param low number
---@param high number
---@param log? boolean
---@return tycho.plot.Axis
function Axis.new(low, high, log)
  if low > high then -- nothing to show
    low, high = 1, 1
  end
  if math.abs(high - low) <= 1e-12 * math.abs(high) then
    local margin = low == 0 and 1 or math.abs(low) / 2
    low, high = low - margin, high + margin
  end
  return setmetatable({ low = low, high = high, log = log or false }, Axis)
end

---Whether a value has a place on such an axis.
---@param value number
---@param log? boolean
---@return boolean
function Axis.holds(value, log)
  return math.abs(value) < math.huge and (not log or value > 0)
end

---@param value number
---@return number share 0 at the low end and 1 at the high end.
function Axis:share(value)
  if self.log then
    return (math.log(value) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
  end
  return (value / 2 - self.low / 2) / (self.high / 2 - self.low / 2) -- halves cannot overflow
end

---The least of 1, 2 and 5 times a power of ten that is no smaller than `rough`.
---@param rough number
---@return number
local function round_step(rough)
  local power = 10 ^ math.floor(math.log10(rough))
  local digit = rough / power
  return power * (digit <= 1 and 1 or digit <= 2 and 2 or digit <= 5 and 5 or 10)
end

---Ticks at 1, 2 and 5 times the powers of ten, or as many of those as fit.
---@private
---@param most integer
---@return { share: number, label: string }[]
function Axis:ticks_within_decades(most)
  local decades, ticks = math.log10(self.high / self.low), {}
  local digits = 3 * decades <= most + 1 and { 1, 2, 5 } or 2 * decades <= most + 1 and { 1, 3 } or { 1 }
  for power = math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) do
    for _, digit in ipairs(digits) do
      local share = self:share(digit * 10 ^ power)
      local inside = share > -1e-9 and share < 1 + 1e-9
      ticks[#ticks + 1] = inside and { share = share, label = ("%g"):format(digit * 10 ^ power) } or nil
    end
  end
  return ticks
end

---At most about `most` round values within the range.
---@param most integer
---@param least_step? number
---@return { share: number, label: string }[]
function Axis:ticks(most, least_step)
  local decades = self.log and self.high >= 1000 * self.low
  if self.log and not decades and self.high >= 8 * self.low then
    return self:ticks_within_decades(most)
  end
  local low, high = self.low, self.high
  if decades then
    low, high, least_step = math.log10(low), math.log10(high), 1
  end
  local step = math.max(round_step(high / most - low / most), least_step or 0)
  local largest = math.max(math.abs(low), math.abs(high))
  local format = ("%%.%dg"):format(math.min(15, math.max(6, math.ceil(math.log10(largest / step)) + 1)))
  local ticks = {}
  for i = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) do
    local value = decades and 10 ^ (i * step) or i == 0 and 0 or i * step
    ticks[#ticks + 1] = { share = self:share(value), label = format:format(value) }
  end
  return ticks
end

return Axis
