---Catches an error for the sake of clean-up, and raises it again with its traceback.
---
---A caught error has lost its frames. So the user's are noted as it is raised, and it is raised again from inside
---empty functions with the same files, lines and names, which any host's handler then finds on the stack.
local check = require("tycho.check")

local errors = {}

local MOST_FRAMES = 20

---An error's value, and as a list the user's frames that it has left, innermost first.
---@class tycho.Caught
---@field value any
---@field [integer] { source: string, linedefined: integer, currentline: integer, name: string? }

---The metatable of a `tycho.Caught` that `carry` has raised.
local Carried = {}

local function note_frames(value)
  local caught = getmetatable(value) == Carried and setmetatable(value, nil) or { value = value }
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "Slnf")
    if not frame or frame.func == xpcall or #caught >= MOST_FRAMES then
      return caught
    elseif frame.currentline > 0 and not check.is_own_source(frame.source) then
      caught[#caught + 1], frame.func = frame, nil
    end
  end
end

local function results(ok, ...)
  if ok or type((...)) == "table" then
    return ok, ...
  end
  return false, { value = ... } -- Lua calls no handler when it is out of memory
end

---As `pcall`, but an error comes as a `tycho.Caught`.
---@param fn any
---@param ... any
---@return boolean ok
---@return any ...
function errors.catch(fn, ...)
  return results(xpcall(fn, note_frames, ...))
end

---A function that looks like `frame` while it passes its arguments to `callee`, which it calls by `name`.
local function imitate(frame, callee, name)
  local first = math.max(frame.linedefined, 1)
  local variable = name and name:match("^[%a_][%w_]*$")
  local source = ("local %s = ... %sreturn function(...) %s%s(...) end"):format(
    variable or "callee",
    ("\n"):rep(first - 1),
    ("\n"):rep(frame.currentline - first),
    variable or "({ callee })[1]"
  )
  local make = loadstring(source, frame.source)
  return make and make(callee) or imitate(frame, callee, nil) -- a field's name can be a keyword
end

---@param caught tycho.Caught
---@return any never
function errors.rethrow(caught)
  local raise, name = { error }, "error"
  for _, frame in ipairs(caught) do
    raise[1], name = imitate(frame, raise[1], name), frame.name
  end
  raise[1](caught.value, 0) -- under no name
end

---What followed `ok` in the results of `catch`, unless that is an error, which goes on.
---@param ok boolean
---@param ... any
---@return any ...
function errors.pass(ok, ...)
  if not ok then
    errors.rethrow((...))
  end
  return ...
end

Carried.__rethrow = errors.rethrow

local function raise_carried(ok, ...)
  if not ok then
    error(setmetatable((...), Carried))
  end
  return ...
end

---Calls `fn` from under a protected call of the binding's, which would lose an error's frames. The error is raised
---with them inside, and `catch` or the binding unpacks it.
---@param fn any
---@param ... any
---@return any ...
function errors.carry(fn, ...)
  return raise_carried(errors.catch(fn, ...))
end

return errors
