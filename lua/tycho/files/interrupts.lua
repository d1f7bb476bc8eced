---Lets a training loop finish its step, and save, before Ctrl-C ends it.
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local native = require("tycho.native")

local interrupts = {}

-- The coroutine of each open deferral. Only that coroutine's stack holds the deferral, which so ends with it.
local owners = setmetatable({}, { __mode = "kv" })

local function finish(deferral, ...)
  owners[deferral] = nil
  deferral:close()
  return errors.pass(...)
end

---Calls `fn` and returns its results. Meanwhile Ctrl-C or SIGTERM only makes `ty.interrupted()` true; a second
---one ends the process.
---
---    ty.defer_interrupts(ty.save, "model.safetensors", model:state_dict())
---@param fn function
---@param ... any Arguments for `fn`.
---@return any ...
function interrupts.defer_interrupts(fn, ...)
  check.callable("ty.defer_interrupts: fn", fn)
  local deferral = native.defer_interrupts()
  owners[deferral] = coroutine.running() or "main"
  return finish(deferral, errors.catch(fn, ...))
end

---Whether Ctrl-C or SIGTERM has come during the enclosing `ty.defer_interrupts`; on a worker's thread,
---whether the worker is being closed.
---
---    if ty.interrupted() then ty.save("model.safetensors", model:state_dict()) end
---@return boolean
function interrupts.interrupted(...)
  check.no_more("ty.interrupted", ...)
  for _, owner in pairs(owners) do
    local status = owner == "main" and "normal" or coroutine.status(owner)
    if status == "running" or status == "normal" then
      return native.interrupted()
    end
  end
  return native.worker_is_stopping()
end

return interrupts
