---A Jupyter kernel. Cells run on the main thread, as the REPL's input does; relay.lua talks to the clients.
local cells = require("tycho.notebook.cells")
local display = require("tycho.notebook.display")
local editing = require("tycho.notebook.editing")
local json = require("tycho.notebook.json")
local link = require("tycho.notebook.link")
local native = require("tycho.native")
local read_connection = require("tycho.notebook.connection")
local Session = require("tycho.repl.session")

---For the features that this kernel lacks.
local EMPTY_REPLIES = { history_request = { history = {} }, comm_info_request = { comms = {} } }

local function refusal(why)
  return { status = "error", ename = "BadRequest", evalue = why, traceback = {} }
end

---@param session tycho.repl.Session
---@param kind string
---@param request? table
---@return table? reply
---@return boolean? aborts_others
local function answer(session, kind, request)
  local has_code = request and type(request.code) == "string"
  if kind == "execute_request" and has_code then
    return cells.execute(session, request --[[@as table]])
  end
  link.ask("begin")
  if editing[kind] or kind == "execute_request" then
    return has_code and editing[kind](session, request --[[@as table]]) or refusal("the request has no code")
  elseif kind == "comm_open" and request then
    link.publish("comm_close", { comm_id = request.comm_id, data = {} })
  end
  return EMPTY_REPLIES[kind] or kind:find("_request$") and refusal("this kernel has no " .. kind) or nil
end

---Serves clients until one shuts the kernel down.
---@param path string Of the connection file.
return function(path)
  native.catch_interrupts(false)
  link.open(read_connection(path))
  io.stdout:setvbuf("no")
  local session = Session.new()
  rawset(_G, "display", display.show)
  rawset(_G, "print", display.print)
  rawset(io, "read", cells.read)
  for kind, content in link.ask, "next" do
    local reply, aborts_others = answer(session, kind, json.decode(content))
    if reply then
      reply.status = reply.status or "ok"
    end
    link.ask("reply", reply and json.encode(reply) or false, aborts_others)
  end
  link.close()
end
