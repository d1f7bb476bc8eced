---Compiles and runs what a user types, at the prompt or in a notebook.
local check = require("tycho.check")
local native = require("tycho.native")
local Scope = require("tycho.repl.scope")
local show = require("tycho.repl.show")

local MOST_FRAMES = 12

---@class tycho.repl.Session
---@field scope tycho.repl.Scope
local Session = {}
Session.__index = Session

---Also sets the globals that a session starts with.
---@return tycho.repl.Session
function Session.new()
  local session = setmetatable({ scope = Scope.new() }, Session)
  require("tycho.repl.globals")(session.scope)
  return session
end

---Lua's message for a misspelt function does not say what was meant.
---@param message string
---@return string
local function suggestion(message)
  local kind, name = message:match("attempt to call (%a+) '([%w_]+)' %(a nil value%)$")
  local close = {}
  for _, entry in ipairs(kind and kind ~= "local" and require("tycho.help.members").public() or {}) do
    local key = entry.name:match("[%w_]+$")
    local alike = key:sub(1, 2) == name:sub(1, 2) and (key:sub(-1) == "_") == (name:sub(-1) == "_")
    if alike and (kind == "method") == (entry.name:find(":") ~= nil) then
      close[#close + 1], close[key] = key, close[key] or entry.name
    end
  end
  local nearest = name and native.nearest_name(name, close)
  return nearest and math.abs(#nearest - #name) <= 2 and ("; did you mean %s?"):format(close[nearest]) or ""
end

---Adds the frames of the user's own code to an error.
---@param message any
---@return string
local function with_frames(message)
  native.catch_interrupts(false)
  local lines = { type(message) == "string" and message or "error: " .. select(2, pcall(show, message)) }
  lines[1] = lines[1] .. suggestion(lines[1])
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "Slnf")
    if not frame or frame.func == xpcall then
      break
    elseif #lines > MOST_FRAMES then
      lines[#lines + 1] = "  ..."
      break
    elseif frame.currentline > 0 and not check.is_own_source(frame.source) then
      local name = frame.name and frame.name ~= "chunk" and " in " .. frame.name or ""
      lines[#lines + 1] = ("  at %s:%d%s"):format(frame.short_src, frame.currentline, name)
    end
  end
  local says_where = #lines == 2 and lines[1]:find(lines[2]:match("at (.-:%d+)") .. ":", 1, true)
  return says_where and lines[1] or table.concat(lines, "\n")
end

local function keep_first(...)
  if select("#", ...) > 0 then
    rawset(_G, "_", (...))
  end
  return ...
end

---Runs a chunk and passes its results to `present`. Either can be interrupted.
---@param present fun(...: any)
---@param chunk function
---@param ... any
---@return boolean ok
---@return string? message
function Session.evaluate(present, chunk, ...)
  return xpcall(function(...)
    native.catch_interrupts(true)
    present(keep_first(chunk(...)))
    native.catch_interrupts(false)
  end, with_frames, ...)
end

---Results on one line, or each on its own if any has several.
---@param ... any
---@return string
function Session.format(...)
  local shown = {}
  for i = 1, select("#", ...) do
    shown[i] = show((select(i, ...)))
  end
  local line = table.concat(shown, "\t")
  return line:find("\n") and table.concat(shown, "\n") or line
end

---Compiles an input as an expression or else as statements.
---@param input string
---@param name string What errors call it.
---@return function? chunk
---@return string? message
---@return boolean? unfinished
function Session:compile(input, name)
  local topic = input:match("^%s*%?%s*(.-)%s*$")
  if topic then
    local path = topic:find("^[%w_.:%[%]]+$") and topic:gsub(":", ".") -- which can be looked up without a call
    local template =
      "require('tycho.help')((select(2, xpcall(function() return %s end, function() end))), %q)"
    input = template:format(path and load("return " .. path) and path or "nil", topic)
  end
  name = "=" .. name
  local chunk, as_expression = self.scope:load("return " .. input, name)
  local message
  if chunk then -- a tail call would leave errors without the input's line
    chunk = self.scope:load(("return (function(...) return ... end)(%s\n)"):format(input), name) or chunk
  else
    chunk, message = self.scope:load(input, name)
  end
  if chunk then
    jit.off(chunk, true) -- compiled loops cannot be interrupted
    return chunk
  end
  local function unfinished(text)
    return text:find("'<eof>'$") ~= nil
  end
  return nil, message, unfinished(message) or unfinished(as_expression)
end

return Session
