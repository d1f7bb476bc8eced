---As much of ZeroMQ as a kernel needs.
local check = require("tycho.check")
local ffi = require("ffi")

local C = require("tycho.support.foreign").open(
  { "libzmq.so.5" },
  [[
  void *zmq_ctx_new(void);
  int zmq_ctx_term(void *);
  void *zmq_socket(void *, int);
  int zmq_close(void *);
  int zmq_setsockopt(void *, int, const void *, size_t);
  int zmq_bind(void *, const char *);
  int zmq_connect(void *, const char *);
  int zmq_send(void *, const char *, size_t, int);
  int zmq_msg_init(void *);
  int zmq_msg_recv(void *, void *, int);
  void *zmq_msg_data(void *);
  size_t zmq_msg_size(void *);
  int zmq_msg_more(void *);
  int zmq_msg_close(void *);
  int zmq_poll(void *, int, long);
  const char *zmq_strerror(int);
]]
) or check.fail("the Jupyter kernel needs ZeroMQ; install libzmq.so.5 (Debian: libzmq5)")
---@cast C -?

local KINDS = { pair = 0, pub = 1, router = 6 }
local OPTIONS =
  { linger = 17, send_limit = 23, ipv6 = 42, curve_server = 47, curve_secret_key = 49, handover = 56 }
local DONT_WAIT, SEND_MORE, READABLE = 1, 2, 1
local Frame = ffi.typeof("uint64_t[8]")
local PollItems = ffi.typeof("struct { void *socket; int fd; short events, revents; }[?]")

local zmq = {}

local function must(succeeded, what)
  if not succeeded then
    error(("%s: %s"):format(what, ffi.string(C.zmq_strerror(ffi.errno()))), 0)
  end
end

---@class tycho.notebook.Socket
---@field handle ffi.cdata*
local Socket = {}
Socket.__index = Socket

---@return integer context Its address, which can go to another thread.
function zmq.new_context()
  return tonumber(ffi.cast("uintptr_t", C.zmq_ctx_new())) --[[@as integer]]
end

---Waits until the context's sockets, which must be closed, have sent what they may.
---@param context integer
function zmq.end_context(context)
  C.zmq_ctx_term(ffi.cast("void *", context))
end

---@param context integer
---@param kind "pair"|"pub"|"router"
---@param options? table<string, integer|string>
---@return tycho.notebook.Socket
function zmq.socket(context, kind, options)
  local handle = C.zmq_socket(ffi.cast("void *", context), KINDS[kind])
  must(handle ~= nil, "cannot open a socket")
  for name, value in pairs(options or {}) do
    local is_text = type(value) == "string"
    local bytes = is_text and value or ffi.new("int[1]", value)
    must(C.zmq_setsockopt(handle, OPTIONS[name], bytes, is_text and #value or 4) == 0, "cannot set " .. name)
  end
  return setmetatable({ handle = handle }, Socket)
end

---@param address string
function Socket:bind(address)
  must(C.zmq_bind(self.handle, address) == 0, "cannot listen on " .. address)
end

---@param address string
function Socket:connect(address)
  must(C.zmq_connect(self.handle, address) == 0, "cannot connect to " .. address)
end

function Socket:close()
  C.zmq_close(self.handle)
end

---@param frames string[]
function Socket:send(frames)
  local EINTR = 4
  for i, frame in ipairs(frames) do
    while C.zmq_send(self.handle, frame, #frame, i < #frames and SEND_MORE or 0) < 0 do
      must(ffi.errno() == EINTR, "cannot send")
    end
  end
end

---@return string[]? frames Nothing if no message is waiting.
function Socket:receive()
  local frame, frames = Frame(), {}
  C.zmq_msg_init(frame)
  while C.zmq_msg_recv(frame, self.handle, DONT_WAIT) >= 0 do
    frames[#frames + 1] = ffi.string(C.zmq_msg_data(frame), C.zmq_msg_size(frame))
    if C.zmq_msg_more(frame) == 0 then
      break
    end
  end
  C.zmq_msg_close(frame)
  return frames[1] and frames
end

---Waits until one of the sockets or file descriptors can be read.
---@param sources (tycho.notebook.Socket|integer)[]
---@param seconds number
---@return table<tycho.notebook.Socket|integer, true> readable
function zmq.poll(sources, seconds)
  local items, readable = PollItems(#sources), {}
  for i, source in ipairs(sources) do
    local item = items[i - 1]
    item.events = READABLE
    if type(source) == "number" then
      item.fd = source
    else
      item.socket = source.handle
    end
  end
  C.zmq_poll(items, #sources, seconds * 1000)
  for i, source in ipairs(sources) do
    readable[source] = items[i - 1].revents ~= 0 or nil
  end
  return readable
end

return zmq
