---Values that last for one call of a function, and belong to the calling coroutine. A mode is any key.
local check = require("tycho.check")
local native = require("tycho.native")

---The binding reads those that are numbered; see state.h.
local modes = { GRAD = 1, AUTOCAST = 2, SCOPE = 3, ANOMALY = 4, PROFILE = 5, CHECKPOINT = 6 }

local defaults = { true }

local function changed(values, mode, value)
  local copy = { true, nil, nil } -- with room for the commonest
  for key, item in pairs(values) do
    copy[key] = item
  end
  copy[mode] = value
  return copy
end

---@param mode any
---@return any
function modes.current(mode)
  return (native.get_modes() or defaults)[mode]
end

local function restore(outer, inner, mode, ok, ...)
  local now = native.get_modes()
  native.set_modes(now ~= inner and changed(now, mode, (outer or defaults)[mode]) or outer)
  if not ok then
    error((...), 0)
  end
  return ...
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
  return restore(outer, inner, mode, pcall(fn, ...))
end

---Sets the mode until the enclosing `with` of that mode ends, or else for the rest of the coroutine.
---@param mode any
---@param value any
function modes.set(mode, value)
  native.set_modes(changed(native.get_modes() or defaults, mode, value))
end

return modes
