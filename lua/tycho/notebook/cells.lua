---Runs a notebook's cells.
local check = require("tycho.check")
local display = require("tycho.notebook.display")
local json = require("tycho.notebook.json")
local link = require("tycho.notebook.link")
local Session = require("tycho.repl.session")
local statements = require("tycho.repl.statements")

local cells = {}

local count, sources, allows_input = 0, {}, false
local read_file = io.read

local function read_line(format)
  local kind = type(format) == "string" and format:match("^%*?([lLna])")
  check.that(kind, "io.read: in a notebook, the format", '"*l", "*L", "*n" or "*a"', format)
  if not allows_input then
    check.fail("io.read: this notebook is being run by a program that cannot ask for input")
  end
  local reply = json.decode(link.ask("input", json.encode({ prompt = "", password = false }))) or {}
  local line = type(reply.value) == "string" and reply.value or ""
  if kind == "n" then
    return tonumber(line)
  end
  return line ~= "\4" and line .. (kind == "l" and "" or "\n") or nil -- a console sends Ctrl-D as text
end

---Lua's `io.read`, which asks the client for a line for each format.
---@param ... string|integer
---@return any ...
function cells.read(...)
  if io.input() ~= io.stdin then
    return read_file(...)
  end
  local values, wanted = {}, math.max(select("#", ...), 1)
  for i = 1, wanted do
    values[i] = read_line(select(i, ...) or "*l")
  end
  return unpack(values, 1, wanted)
end

---Cells show no line numbers, so each place in one is followed by its code.
local function quote_place(line)
  local cell, wanted = line:match("^%s*a?t? ?cell (%d+):(%d+)")
  local number = 0
  for code in (sources[tonumber(cell or "")] or ""):gmatch("[ \t]*([^\r\n]*)\r?\n?") do
    number = number + 1
    if number == tonumber(wanted) and code ~= "" then
      return line .. "\n      " .. code
    end
  end
  return line
end

local function failure(kind, message)
  local lines = {}
  for line in message:gmatch("[^\n]+") do
    lines[#lines + 1] = quote_place(line)
  end
  local value = message:gsub("\n  at .*", "")
  kind = value:find("interrupted$") and "Interrupted" or kind
  return { status = "error", ename = kind, evalue = value, traceback = lines }
end

---@return table? failure
local function run(session, code, name, start, present)
  local chunk, message = session:compile(statements.returning(code), name)
  local ok, raised = Session.evaluate(present, function()
    start()
    if chunk then
      return chunk()
    end
  end)
  return not ok and failure("Error", raised) or not chunk and failure("SyntaxError", message) or nil
end

local function nothing() end

local function evaluate_expressions(session, expressions)
  local results, last = {}, rawget(_G, "_")
  for name, code in pairs(type(expressions) == "table" and expressions or {}) do
    local forms
    results[name] = run(session, tostring(code), "expression", nothing, function(...)
      forms = display.forms(...)
    end) or { status = "ok", data = forms, metadata = {} }
  end
  rawset(_G, "_", last)
  return results
end

---@param session tycho.repl.Session
---@param request table
---@return table reply
---@return boolean? aborts_others
function cells.execute(session, request)
  local code, is_counted = request.code, not request.silent and request.store_history ~= false
  if is_counted then
    count = count + 1
    sources[count] = code
  end
  allows_input = request.allow_stdin == true
  display.start_cell()
  local function publish(kind, content)
    if not request.silent then
      link.publish(kind, content)
    end
  end
  local failed = run(session, code, is_counted and "cell " .. count or "input", function()
    link.ask("begin") -- only now, so that no interrupt is lost that a client sends on seeing it
    publish("execute_input", { code = code, execution_count = count })
  end, function(...)
    if select("#", ...) > 0 and not code:find(";%s*$") then
      publish("execute_result", { data = display.forms(...), metadata = {}, execution_count = count })
    end
  end)
  if failed then
    publish("error", { ename = failed.ename, evalue = failed.evalue, traceback = failed.traceback })
    failed.execution_count = count
    return failed, not request.silent and request.stop_on_error ~= false
  end
  local expressions = evaluate_expressions(session, request.user_expressions)
  return { execution_count = count, payload = {}, user_expressions = expressions }
end

return cells
