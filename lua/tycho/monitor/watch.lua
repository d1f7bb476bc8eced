---The anomaly mode, and named ranges for NVIDIA's profilers.
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local modes = require("tycho.support.modes")
local native = require("tycho.native")

local watch = {}

local function close_range(...)
  native.mark_range()
  return errors.pass(...)
end

---Turns the anomaly mode on or off. While it is on, the first operator or gradient that gives a NaN raises an
---error that names it and its line. Every check waits for the device, so the program is much slower.
---Called in a coroutine it holds for that one; called in the main program, for all.
---
---    ty.set_detect_anomaly(true)
---@param enabled boolean
function watch.set_detect_anomaly(enabled)
  check.type("ty.set_detect_anomaly: enabled", enabled, "boolean")
  local thread, is_main = coroutine.running()
  if thread and not is_main or modes.current(modes.ANOMALY) ~= nil then
    modes.set(modes.ANOMALY, enabled)
  else
    native.find_anomalies(enabled)
  end
end

---Calls `fn` in the anomaly mode: the first operator or gradient that gives a NaN raises an error.
---
---    ty.detect_anomaly(function() model(x):sum():backward() end)
---@param fn function
---@param ... any
---@return any ...
function watch.detect_anomaly(fn, ...)
  return modes.with("ty.detect_anomaly", modes.ANOMALY, true, fn, ...)
end

---Calls `fn` inside an NVTX range, which Nsight Systems shows and `ncu --nvtx-include` selects.
---
---    ty.nvtx_range("forward", model, x)
---@param name string
---@param fn function
---@param ... any
---@return any ...
function watch.nvtx_range(name, fn, ...)
  check.type("ty.nvtx_range: name", name, "string")
  check.callable("ty.nvtx_range: fn", fn)
  native.mark_range(name)
  return close_range(errors.catch(fn, ...))
end

return watch
