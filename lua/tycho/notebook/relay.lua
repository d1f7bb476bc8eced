---The thread that owns a kernel's sockets. While a cell runs, it still answers heartbeats and the control channel,
---and sends what the cell prints. The main thread puts one question at a time to it, through link.lua.
local Streams = require("tycho.notebook.streams")
local Wire = require("tycho.notebook.wire")
local buffer = require("string.buffer")
local json = require("tycho.notebook.json")
local native = require("tycho.native")
local system = require("tycho.notebook.system")
local ty = require("tycho")
local zmq = require("tycho.notebook.zmq")

local POLL_SECONDS = 0.05
local GRACE_SECONDS = 5 -- for a cell to end, once the kernel has been told to
local SIGINT = 2

---@class tycho.notebook.Relay
---@field sockets table<string, tycho.notebook.Socket>
---@field wire tycho.notebook.Wire
---@field streams tycho.notebook.Streams
---@field queue tycho.notebook.Request[] From the shell channel.
---@field current? tycho.notebook.Request The last that the main thread took. Output counts as its.
---@field question? { id: integer, kind: string } What the main thread is waiting for.
---@field parent? integer The process with which the kernel ends.
---@field deadline? number When the process ends, at the latest.
local Relay = {}
Relay.__index = Relay

---@param kind string
---@param content string
---@param parent? tycho.notebook.Request
function Relay:publish(kind, content, parent)
  self.sockets.iopub:send(self.wire:pack({ kind }, kind, content, parent))
end

---@param state "starting"|"busy"|"idle"
---@param request? tycho.notebook.Request
function Relay:publish_state(state, request)
  self:publish("status", json.encode({ execution_state = state }), request)
end

---@param is_final? boolean
function Relay:publish_streams(is_final)
  for _, content in ipairs(self.streams:take(is_final)) do
    self:publish("stream", json.encode(content), self.current)
  end
end

---@param request tycho.notebook.Request
---@param content? string Nothing for a message that has no reply.
function Relay:finish(request, content)
  if content then
    request.socket:send(
      self.wire:pack(request.route, request.type:gsub("request$", "reply"), content, request)
    )
  end
  self:publish_state("idle", request)
end

---Calls `handle` with each genuine message that is waiting.
---@param channel string
---@param handle fun(self: tycho.notebook.Relay, request: tycho.notebook.Request)
function Relay:receive(channel, handle)
  local socket = self.sockets[channel]
  for frames in socket.receive, socket do
    local request, why = self.wire:unpack(frames)
    if request then
      request.socket = socket
      handle(self, request)
    else
      self.streams:log(("dropped a message on the %s channel: %s"):format(channel, why))
    end
  end
end

---@param ... any
function Relay:answer(...)
  self.sockets.link:send({ buffer.encode({ self.question.id, ... }) })
  self.question = nil
end

local function interrupt()
  local own = system.getpid()
  system.kill(system.getpgrp() == own and -own or own, SIGINT) -- with the programs that a cell has started
end

function Relay:stop()
  self.deadline = self.deadline or native.now() + GRACE_SECONDS
  interrupt()
end

-- ---- Requests that need no Lua state ----

---Each takes the relay and the request's content, and gives the reply's.
local own_requests = {}

function own_requests.kernel_info_request()
  return {
    status = "ok",
    protocol_version = Wire.PROTOCOL,
    implementation = "tycho",
    implementation_version = ty.version,
    language_info = { name = "lua", version = "5.1", mimetype = "text/x-lua", file_extension = ".lua" },
    banner = ("Tycho %s. ty, nn, optim, data and F are ready; ? gives help."):format(ty.version),
    help_links = {},
  }
end

function own_requests.interrupt_request()
  interrupt()
  return { status = "ok" }
end

function own_requests.shutdown_request(relay, content)
  relay:stop()
  return { status = "ok", restart = content.restart == true }
end

---@param request tycho.notebook.Request
function Relay:serve(request)
  local handle = own_requests[request.type]
  self:publish_state("busy", request)
  if request.is_aborted then
    self:finish(request, '{"status":"aborted"}')
  else
    self:finish(request, handle and json.encode(handle(self, json.decode(request.content) or {})))
  end
end

-- ---- The main thread's questions ----

local questions = {}

function questions.next() end -- see `hand_over`

function questions.begin(relay)
  relay:publish_state("busy", relay.current)
  relay:answer()
end

function questions.publish(relay, kind, content)
  relay:publish_streams()
  relay:publish(kind, content, relay.current)
  relay:answer()
end

function questions.input(relay, content)
  relay:publish_streams()
  relay.sockets.stdin:send(relay.wire:pack(relay.current.route, "input_request", content, relay.current))
end

function questions.reply(relay, content, aborts_others)
  relay:publish_streams(true)
  relay:receive("shell", Relay.enqueue) -- before the reply, after which a client's requests are meant to run
  for _, request in ipairs(aborts_others and relay.queue or {}) do
    request.is_aborted = request.type == "execute_request"
  end
  relay:finish(relay.current, content)
  relay:answer()
end

---@param request tycho.notebook.Request
function Relay:enqueue(request)
  table.insert(self.queue, request)
end

---@param reply tycho.notebook.Request
function Relay:take_input(reply)
  if reply.type == "input_reply" and self.question and self.question.kind == "input" then
    self:answer(reply.content)
  end
end

function Relay:hand_over()
  while self.question and self.question.kind == "next" and (self.queue[1] or self.deadline) do
    local request = not self.deadline and table.remove(self.queue, 1)
    if not request then
      self:answer()
    elseif own_requests[request.type] or request.is_aborted then
      self:serve(request)
    else
      self:publish_streams()
      self.current = request
      self:answer(request.type, request.content)
    end
  end
end

function Relay:run()
  local sockets = self.sockets
  local sources = { unpack(self.streams.pipes) } ---@type (tycho.notebook.Socket|integer)[]
  for name, socket in pairs(sockets) do
    sources[#sources + 1] = name ~= "iopub" and socket or nil
  end
  self:publish_state("starting")
  while not ty.interrupted() do
    zmq.poll(sources, POLL_SECONDS)
    for frames in sockets.hb.receive, sockets.hb do
      sockets.hb:send(frames)
    end
    self:receive("control", Relay.serve)
    self:receive("shell", Relay.enqueue)
    self:receive("stdin", Relay.take_input)
    for frames in sockets.link.receive, sockets.link do
      local asked = buffer.decode(frames[1]) --[[@as table]]
      self.question = { id = asked[1], kind = asked[2] }
      questions[asked[2]](self, asked[3], asked[4])
    end
    if self.streams:gather() then
      self:publish_streams()
    end
    if self.parent and self.parent ~= system.getppid() and not self.deadline then
      self:stop()
    elseif native.now() > (self.deadline or math.huge) then
      system._exit(1)
    end
    self:hand_over()
  end
  self:publish_streams(true)
end

---@param context integer
---@param connection tycho.notebook.Connection
function Relay:listen(context, connection)
  for channel, address in pairs(connection.addresses) do
    local is_broadcast = channel == "iopub"
    local options = { linger = 500, send_limit = 0, handover = not is_broadcast and 1 or nil }
    for name, value in pairs(connection.options) do
      options[name] = value
    end
    self.sockets[channel] = zmq.socket(context, is_broadcast and "pub" or "router", options)
    self.sockets[channel]:bind(address)
  end
end

---Runs until its worker is closed.
---@param context integer
---@param link_address string
---@param connection tycho.notebook.Connection
return function(context, link_address, connection)
  local self = setmetatable({ sockets = { link = zmq.socket(context, "pair") }, queue = {} }, Relay)
  self.wire, self.parent =
    Wire.new(connection.key, connection.scheme), os.getenv("JPY_PARENT_PID") and system.getppid()
  self.sockets.link:bind(link_address)
  self:listen(context, connection)
  self.streams = Streams.capture()
  if connection.key == "" then
    self.streams:log("the connection file has an empty key, so whoever can reach the ports can run code")
  end
  local ok, message = pcall(self.run, self)
  self.streams:release()
  assert(ok, message) -- with the link still open, or the main thread would wait to send
  for _, socket in pairs(self.sockets) do
    socket:close()
  end
end
