---The main thread's side of relay.lua.
local buffer = require("string.buffer")
local json = require("tycho.notebook.json")
local ty = require("tycho")
local zmq = require("tycho.notebook.zmq")

local ADDRESS = "inproc://link"

local link = {}

local context, socket, worker, relay
local asked = 0

---@param connection tycho.notebook.Connection
function link.open(connection)
  context = zmq.new_context()
  socket = zmq.socket(context, "pair", { linger = 0 })
  socket:connect(ADDRESS) -- which queues messages until the relay has started
  worker = ty.Worker(function(...)
    require("tycho.notebook.relay")(...)
  end)
  relay = worker:submit(context, ADDRESS, connection)
end

function link.close()
  worker:close()
  socket:close()
  zmq.end_context(context)
end

---An interrupt can end this anywhere. So a question is a single frame, and a stale answer is known by its number.
---@param kind "next"|"begin"|"publish"|"input"|"reply"
---@param ... any
---@return any ...
function link.ask(kind, ...)
  asked = asked + 1
  socket:send({ buffer.encode({ asked, kind, ... }) })
  while true do
    local frames = zmq.poll({ socket }, 0.05)[socket] and socket:receive()
    local answer = frames and buffer.decode(frames[1]) --[[@as table?]]
    if answer and answer[1] == asked then
      return answer[2], answer[3]
    elseif not frames and relay:done() then
      relay:wait() -- raises its error
    end
  end
end

---Sends a message to all clients, after what has been printed.
---@param kind string
---@param content table
function link.publish(kind, content)
  link.ask("publish", kind, json.encode(content))
end

return link
