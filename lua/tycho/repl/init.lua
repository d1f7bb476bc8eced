---The interactive prompt.
local check = require("tycho.check")
local native = require("tycho.native")
local Scope = require("tycho.repl.scope")
local show = require("tycho.repl.show")
local ty = require("tycho")

local MOST_FRAMES = 12

---@class tycho.repl.Session
---@field scope tycho.repl.Scope
---@field failed boolean Whether any input has raised an error.
---@field private count integer
local Session = {}
Session.__index = Session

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
    if not frame or frame.func == Session.call then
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

---@param ... any
local function print_results(...)
  local count, shown = select("#", ...), {}
  for i = 1, count do
    shown[i] = show((select(i, ...)))
  end
  if count > 0 then
    rawset(_G, "_", (...))
    local line = table.concat(shown, "\t")
    print(line:find("\n") and table.concat(shown, "\n") or line)
  end
end

---@param message? string
function Session:report(message)
  self.failed = true
  io.stdout:flush()
  io.stderr:write(tostring(message), "\n")
end

---Runs a chunk and prints its results or its error.
---@param chunk function
---@param ... any
---@return boolean ok
function Session:call(chunk, ...)
  local ok, message = xpcall(function(...)
    native.catch_interrupts(true)
    print_results(chunk(...))
    native.catch_interrupts(false)
  end, with_frames, ...)
  if not ok then
    self:report(message)
  end
  io.stdout:flush()
  return ok
end

---Compiles an input as an expression or else as statements.
---@private
---@param input string
---@return function? chunk
---@return string? message
---@return boolean? unfinished
function Session:compile(input)
  local topic = input:match("^%s*%?%s*(.-)%s*$")
  if topic then
    local path = topic:find("^[%w_.:%[%]]+$") and topic:gsub(":", ".") -- which can be looked up without a call
    local template =
      "require('tycho.help')((select(2, xpcall(function() return %s end, function() end))), %q)"
    input = template:format(path and load("return " .. path) and path or "nil", topic)
  end
  local name = ("=input %d"):format(self.count)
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

---Runs as much of the input as is complete.
---@param input string
---@return string? rest What needs more lines.
function Session:run(input)
  local chunk, message, unfinished = self:compile(input)
  -- A paste may mix statements and expressions: then its longest valid start runs first.
  local head = input
  while not chunk and head:find("\n") do
    head = head:match("^(.*)\n")
    chunk = self:compile(head)
  end
  if chunk then
    self.count = self.count + 1
    local rest = input:sub(#head + 2)
    return self:call(chunk) and rest:find("%S") and self:run(rest) or nil
  elseif unfinished then
    return input
  end
  self:report(message)
end

---Runs a script so that its top-level locals stay in reach.
---@param path string
---@param ... string
function Session:run_script(path, ...)
  local file, message = io.open(path, "rb")
  local source, chunk
  if file then
    source, message = file:read("*a")
    file:close()
  end
  if source then
    chunk, message = self.scope:load(source:gsub("^\239\187\191", ""):gsub("^#[^\n]*", ""), "@" .. path)
  end
  if chunk then
    self:call(chunk, ...)
  else
    self:report(message)
  end
end

---@return string?
local function history_path()
  local home = os.getenv("HOME")
  return os.getenv("TYCHO_HISTORY") or home and home .. "/.tycho_history"
end

---@private
---@param line string|false
---@return boolean
function Session:asks_to_quit(line)
  local word = line and line:gsub("%(%)", ""):match("^%s*(%a+)%s*$")
  return (word == "exit" or word == "quit") and self.scope:variables()[word] == nil
end

---Reads and runs input until it ends.
---@param interactive boolean
function Session:loop(interactive)
  local editor = interactive
    and require("tycho.repl.editor").open(function(line)
      return require("tycho.repl.complete")(line, self.scope:variables())
    end, history_path())
  local pending
  while true do
    local prompt = pending and "  ...> " or "tycho> "
    local line
    if editor then
      line = editor:read(prompt)
    else
      io.stdout:write(interactive and prompt or "")
      io.stdout:flush()
      line = io.stdin:read()
    end
    if line == nil or not pending and self:asks_to_quit(line) then
      break
    elseif line == false then
      pending = nil
    elseif pending or line:find("%S") then
      if editor and line:find("%S") then
        editor:remember(line)
      end
      pending = self:run(pending and pending .. "\n" .. line or line)
    end
  end
  if editor then
    editor:close()
  end
  io.stdout:write(interactive and "\n" or "")
  if pending then
    self:report(select(2, self:compile(pending)))
  end
end

---Runs the REPL, after a script if one is given.
---@param script? string
---@param ... string The script's arguments.
---@return boolean ok False if piped input raised an error.
return function(script, ...)
  local session = setmetatable({ scope = Scope.new(), count = 1, failed = false }, Session)
  require("tycho.repl.globals")(session.scope)
  local interactive = native.terminal_size(io.stdin) ~= nil
  if script then
    session:run_script(script, ...)
  elseif interactive then
    print(("Tycho %s. ty, nn, optim, data and F are ready; ? gives help, Ctrl-D quits."):format(ty.version))
  end
  session:loop(interactive)
  return interactive or not session.failed
end
