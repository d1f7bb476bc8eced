---The interactive prompt.
local native = require("tycho.native")
local Session = require("tycho.repl.session")
local ty = require("tycho")

---@class tycho.repl.Prompt
---@field session tycho.repl.Session
---@field failed boolean Whether any input has raised an error.
---@field private count integer
local Prompt = {}
Prompt.__index = Prompt

---@param ... any
local function print_results(...)
  if select("#", ...) > 0 then
    print(Session.format(...))
  end
end

---@param message? string
function Prompt:report(message)
  self.failed = true
  io.stdout:flush()
  io.stderr:write(tostring(message), "\n")
end

---Runs a chunk and prints its results or its error.
---@param chunk function
---@param ... any
---@return boolean ok
function Prompt:call(chunk, ...)
  local ok, message = Session.evaluate(print_results, chunk, ...)
  if not ok then
    self:report(message)
  end
  io.stdout:flush()
  return ok
end

---@param input string
---@return function? chunk
---@return string? message
---@return boolean? unfinished
function Prompt:compile(input)
  return self.session:compile(input, "input " .. self.count)
end

---Runs as much of the input as is complete.
---@param input string
---@return string? rest What needs more lines.
function Prompt:run(input)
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
function Prompt:run_script(path, ...)
  local file, message = io.open(path, "rb")
  local source, chunk
  if file then
    source, message = file:read("*a")
    file:close()
  end
  if source then
    chunk, message =
      self.session.scope:load(source:gsub("^\239\187\191", ""):gsub("^#[^\n]*", ""), "@" .. path)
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
function Prompt:asks_to_quit(line)
  local word = line and line:gsub("%(%)", ""):match("^%s*(%a+)%s*$")
  return (word == "exit" or word == "quit") and self.session.scope:variables()[word] == nil
end

---Reads and runs input until it ends.
---@param interactive boolean
function Prompt:loop(interactive)
  local editor = interactive
    and require("tycho.repl.editor").open(function(line)
      return require("tycho.repl.complete")(line, self.session.scope:variables())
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
  local prompt = setmetatable({ session = Session.new(), count = 1, failed = false }, Prompt)
  local interactive = native.terminal_size(io.stdin) ~= nil
  if script then
    prompt:run_script(script, ...)
  elseif interactive then
    print(("Tycho %s. ty, nn, optim, data and F are ready; ? gives help, Ctrl-D quits."):format(ty.version))
  end
  prompt:loop(interactive)
  return interactive or not prompt.failed
end
