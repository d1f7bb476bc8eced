---Lets a training loop finish its step, and save, before Ctrl-C ends it.
local check = require("tycho.check")
local native = require("tycho.native")

local interrupts = {}

-- The coroutine of each open deferral. Only that coroutine's stack holds the deferral, which so ends with it.
local owners = setmetatable({}, { __mode = "kv" })

local function finish(deferral, ok, ...)
  owners[deferral] = nil
  deferral:close()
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
  local deferral = native.defer_interrupts()
  owners[deferral] = coroutine.running() or "main"
  return finish(deferral, pcall(fn, ...))
end

---Whether Ctrl-C or SIGTERM has come during the enclosing `ty.defer_interrupts`.
---@return boolean
function interrupts.interrupted(...)
  check.no_more("ty.interrupted", ...)
  for _, owner in pairs(owners) do
    local status = owner == "main" and "normal" or coroutine.status(owner)
    if status == "running" or status == "normal" then
      return native.interrupted()
    end
  end
  return false
end

return interrupts
