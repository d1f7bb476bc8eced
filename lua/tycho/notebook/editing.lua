---Answers what an editor asks about code that has not run: completions, help, and whether it is whole.
local complete = require("tycho.repl.complete")
local statements = require("tycho.repl.statements")
local text = require("tycho.support.text")

---@type table<string, fun(session: tycho.repl.Session, request: table): table>
local editing = {}

---The code before the cursor, which counts characters, and after it.
local function split_at_cursor(request)
  local left = tonumber(request.cursor_pos) or math.huge
  for at in request.code:gmatch("()[^\128-\191]") do
    if left <= 0 then
      return request.code:sub(1, at - 1), request.code:sub(at)
    end
    left = left - 1
  end
  return request.code, ""
end

local function last_line(code)
  return code:sub(#code - #code:reverse():match("[^\n]*") + 1)
end

function editing.complete_request(session, request)
  local before = split_at_cursor(request)
  local found, choices, typed = pcall(complete, last_line(before), session.scope:variables())
  local cursor = text.width(before)
  return {
    matches = found and choices or {},
    cursor_start = cursor - (found and text.width(typed) or 0),
    cursor_end = cursor,
    metadata = {},
  }
end

---What `?name` prints, if that is help for a function, a class or a module.
local function help_text(session, name)
  local lines, print = {}, print
  rawset(_G, "print", function(line)
    lines[#lines + 1] = line
  end)
  local ok = pcall(session:compile("?" .. name, "help"))
  rawset(_G, "print", print)
  return ok and lines[1] and not lines[1]:find("^There is no") and table.concat(lines, "\n") or nil
end

---For the name at the cursor or, failing that, for the function whose arguments the cursor is among.
function editing.inspect_request(session, request)
  local before, after = split_at_cursor(request)
  local backwards = before:reverse()
  local name = backwards:match("^[%w_.:]*"):reverse() .. after:match("^[%w_]*")
  local callee = (backwards:gsub("%b)(", ""):match("^[^(]*%(([%w_.:]*)") or ""):reverse()
  local help = name:find("^[%a_:]") and help_text(session, name)
    or callee ~= "" and help_text(session, callee)
    or nil
  return { found = help ~= nil, data = { ["text/plain"] = help }, metadata = {} }
end

function editing.is_complete_request(session, request)
  local chunk, _, is_unfinished = session:compile(statements.returning(request.code), "cell")
  local status = chunk and "complete" or is_unfinished and "incomplete" or "invalid"
  return { status = status, indent = status == "incomplete" and "  " or nil }
end

return editing
