---Reads a connection file, which says where a kernel listens and how messages are signed.
local Source = require("tycho.files.source")
local json = require("tycho.notebook.json")

---@class tycho.notebook.Connection
---@field addresses table<string, string> By channel.
---@field key string
---@field scheme string
---@field options table<string, integer|string> For each socket.

---No place has a default: ZeroMQ would take an empty one for all.
---@param path string
---@return tycho.notebook.Connection
return function(path)
  local source = Source.text(path)
  local fields = json.decode(source:string(0, source.size)) or source:fail("not a JSON object")
  ---@cast fields -?
  local transport, ip, scheme = fields.transport or "tcp", fields.ip, fields.signature_scheme or "hmac-sha256"
  source:expect(transport == "tcp" or transport == "ipc", 'transport must be "tcp" or "ipc"')
  source:expect(type(ip) == "string" and ip:find("^[^%z;]+$"), "ip must say where to listen")
  source:expect(
    type(fields.key) == "string" and type(scheme) == "string",
    "key must be the text that signs messages"
  )

  local connection = { addresses = {}, key = fields.key, scheme = scheme, options = {} }
  local form = transport == "ipc" and "ipc://%s-%d" or "tcp://%s:%d"
  if transport == "tcp" then
    ip = ip == "localhost" and "127.0.0.1" or ip:gsub("^[^[].-:.*", "[%0]")
    connection.options.ipv6 = ip:find(":") and 1 or nil
  end
  for _, channel in ipairs({ "shell", "control", "stdin", "iopub", "hb" }) do
    local port = fields[channel .. "_port"]
    source:expect(
      Source.is_count(port) and port > 0 and port < 65536,
      "%s_port must be from 1 to 65535",
      channel
    )
    connection.addresses[channel] = form:format(ip, port)
  end
  if fields.curve_secretkey then
    connection.options.curve_server, connection.options.curve_secret_key = 1, tostring(fields.curve_secretkey)
  end
  return connection
end
