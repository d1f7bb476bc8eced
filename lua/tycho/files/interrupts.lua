---Lets a training loop finish its step, and save, before Ctrl-C ends it.
local check = require("tycho.check")
local native = require("tycho.native")

local interrupts = {}

local function finish(ok, ...)
  native.defer_interrupts(false)
  if not ok then
    error((...), 0)
  end
  return ...
end

---Calls `fn` and returns its results. Meanwhile Ctrl-C or SIGTERM only makes `ty.interrupted()` true; a second
---one ends the process.
---@param fn function
---@param ... any Arguments for `fn`.
---@return any ...
function interrupts.defer_interrupts(fn, ...)
  check.callable("ty.defer_interrupts: fn", fn)
  native.defer_interrupts(true)
  return finish(pcall(fn, ...))
end

---Whether Ctrl-C or SIGTERM has come during the enclosing `ty.defer_interrupts`.
---@return boolean
function interrupts.interrupted(...)
  check.no_more("ty.interrupted", ...)
  return native.interrupted()
end

return interrupts
