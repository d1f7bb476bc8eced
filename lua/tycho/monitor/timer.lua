---Stopwatches that wait for the GPU, so that queued work is counted.
---
---    local timer = ty.timer()
---    model(x)
---    print(timer:elapsed())
local check = require("tycho.check")
local devices = require("tycho.devices")
local methods = require("tycho.support.methods")
local native = require("tycho.native")

---@class tycho.Timer
---@field private total number Seconds before the last start.
---@field private started? number
local Timer = methods.of("timer")
Timer.__index = Timer

---@return number
local function synchronized_now()
  devices.synchronize()
  return native.now()
end

---Seconds that the timer has run for.
---@return number
function Timer:elapsed(...)
  check.no_more("elapsed", ...)
  return self.total + (self.started and synchronized_now() - self.started or 0)
end

---Pauses the timer.
---@return number seconds
function Timer:stop(...)
  check.no_more("stop", ...)
  self.total, self.started = self:elapsed(), nil
  return self.total
end

---Goes on after `stop`.
function Timer:start(...)
  check.no_more("start", ...)
  self.started = self.started or synchronized_now()
end

---Starts again from zero.
---@return number seconds What the timer had reached.
function Timer:reset(...)
  check.no_more("reset", ...)
  local seconds = self:stop()
  self.total = 0
  self:start()
  return seconds
end

---@class tycho.timer
---@overload fun(): tycho.Timer
local timer = {}

---Seconds on a monotonic clock. It does not wait for the GPU.
---
---    local start = ty.timer.now()
---@type fun(): number
timer.now = native.now

---A duration in the unit that suits it: "12.5 ms", "3:07".
---
---    ty.timer.format(3725)
---@param seconds number
---@return string
function timer.format(seconds)
  check.type("ty.timer.format: seconds", seconds, "number")
  local whole = math.floor(seconds + 0.5)
  if whole >= 3600 then
    return ("%d:%02d:%02d"):format(whole / 3600, whole / 60 % 60, whole % 60)
  elseif whole >= 60 then
    return ("%d:%02d"):format(whole / 60, whole % 60)
  end
  for _, unit in ipairs({ "s", "ms", "us" }) do
    if seconds >= 0.9995 or seconds == 0 then
      return ("%.3g %s"):format(seconds, unit)
    end
    seconds = seconds * 1000
  end
  return ("%.3g ns"):format(seconds)
end

---@return string
function Timer:__tostring()
  return timer.format(self:elapsed())
end

---Makes a running timer.
---
---    local timer = ty.timer.new()
---@return tycho.Timer
function timer.new(...)
  check.no_more("ty.timer", ...)
  return setmetatable({ total = 0, started = synchronized_now() }, Timer)
end

return setmetatable(timer --[[@as table]], {
  __call = function(_, ...)
    return timer.new(...)
  end,
}) --[[@as tycho.timer]]
