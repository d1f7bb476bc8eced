---Values that last for one call of a function, and belong to the calling coroutine. A mode is any string or object.
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local native = require("tycho.native")

---The binding reads those that are numbered; see state.h.
local modes =
  { GRAD = 1, AUTOCAST = 2, SCOPE = 3, ANOMALY = 4, PROFILE = 5, CHECKPOINT = 6, MAPPING = 7, ORDER = 8 }

local OTHERS = 9 -- a chain of { mode, value, next }, so that no call needs `pairs`, which is slow and can be miscompiled
local defaults = { true }

local function read(values, mode)
  if type(mode) == "number" then
    return values[mode]
  end
  local link = values[OTHERS]
  while link and not rawequal(link[1], mode) do
    link = link[3]
  end
  return link and link[2]
end

local function changed(values, mode, value)
  local copy =
    { values[1], values[2], values[3], values[4], values[5], values[6], values[7], values[8], values[OTHERS] }
  if type(mode) == "number" then
    copy[mode] = value
  else
    copy[OTHERS] = { mode, value, values[OTHERS] }
  end
  return copy
end

---@param mode any
---@return any
function modes.current(mode)
  return read(native.get_modes() or defaults, mode)
end

local function restore(outer, inner, mode, ...)
  local now = native.get_modes()
  native.set_modes(now ~= inner and changed(now, mode, read(outer or defaults, mode)) or outer)
  return errors.pass(...)
end

---Calls `fn` with the mode set to `value`, which must not lead to the coroutine: that would keep it alive.
---@param name string The caller's, for messages.
---@param mode any
---@param value any
---@param fn function
---@param ... any
---@return any ...
function modes.with(name, mode, value, fn, ...)
  if type(fn) ~= "function" then
    check.callable(name .. ": fn", fn)
  end
  local outer = native.get_modes()
  local inner = changed(outer or defaults, mode, value)
  native.set_modes(inner)
  return restore(outer, inner, mode, errors.catch(fn, ...))
end

---Sets the mode until the enclosing `with` of that mode ends, or else for the rest of the coroutine.
---@param mode any
---@param value any
function modes.set(mode, value)
  native.set_modes(changed(native.get_modes() or defaults, mode, value))
end

return modes
