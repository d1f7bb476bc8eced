-- A hub with faults, on two loopback ports: the hub itself and the store that it redirects to.
-- luajit hub_server.lua FILE LOG serves FILE under any name, prints its ports, and logs each request.
-- The model's name chooses the fault. It ends on /stop, or after a quiet minute.
local socket = require("socket")

local path, log_path = ...
local content = assert(io.open(path, "rb")):read("*a")
local COMMIT = ("c0ffee"):rep(6) .. "0123"

local function digest(command)
  return assert(io.popen(command:format(#content, path))):read("*a"):match("%x+")
end
local git_hash = digest("{ printf 'blob %d\\0'; cat '%s'; } | sha1sum")
local large_hash = digest("head -c %d '%s' | sha256sum")

local hub, store = assert(socket.bind("127.0.0.1", 0)), assert(socket.bind("127.0.0.1", 0))
local store_port = select(2, store:getsockname())
print(select(2, hub:getsockname()) .. " " .. store_port)
io.stdout:flush()

local gets, requests = {}, {}

local function serve_file(fault, request, headers)
  gets[fault] = (gets[fault] or 0) + (request.method == "GET" and 1 or 0)
  local from = fault ~= "no-ranges" and tonumber((request.range or ""):match("%d+")) or 0
  local body = (fault == "corrupt" and content:reverse() or content):sub(from + 1)
  headers["Content-Length"] = #body
  headers["Content-Range"] = from > 0 and ("bytes %d-%d/%d"):format(from, #content - 1, #content) or nil
  if gets[fault] == ({ busy = 1, ["cut-then-busy"] = 2 })[fault] then
    return 503, {}, "come back later"
  elseif fault == "always-cut" or (gets[fault] == 1 and (fault:find("^cut") or fault == "no-ranges")) then
    body = body:sub(1, #content / 4)
  end
  return from > 0 and 206 or 200, headers, body
end

local function answer(listener, request)
  local fault = request.path:match("^/test/([^/]+)/resolve/")
  local commit = request.path:match("/resolve/(%x+)/") or COMMIT
  local headers = { ETag = ('"%s"'):format(git_hash), ["X-Repo-Commit"] = COMMIT }
  requests[request.path] = (requests[request.path] or 0) + 1
  local turn = requests[request.path]
  local limited = ({
    ["retry-seconds"] = { ["Retry-After"] = "7" },
    ["retry-date"] = {
      ["Retry-After"] = "Wed, 21 Oct 2015 07:28:07 GMT",
      Date = "Wed, 21 Oct 2015 07:28:00 GMT",
    },
    ["rate-limit"] = { RateLimit = '"resolvers";r=0;t=7' },
    ["retry-tomorrow"] = { ["Retry-After"] = "86400" },
  })[fault]
  local status, code = request.path:match("/status%-(%d+)%-?(%a*)$")
  if limited and turn % 2 == 1 then
    return 429, limited, "slow down"
  elseif status then
    return tonumber(status), { ["X-Error-Code"] = code ~= "" and code or nil }, "no"
  elseif fault == "goes-down" and turn > 2 then
    return 503, {}, "down"
  elseif fault == "mirror" and request.path:find("absent") then
    return 404, {}, ""
  elseif listener == store then
    return serve_file(fault, request, {})
  elseif fault == "large" then
    headers["X-Linked-Etag"], headers["X-Linked-Size"] = large_hash, #content
    headers.Location = ("http://127.0.0.1:%d%s"):format(store_port, request.path)
    return 302, headers, "it is in the store"
  elseif fault == "renamed" or fault == "loop" then
    return 307, { Location = (request.path:gsub("renamed", "plain")) }, "moved"
  elseif fault == "to-file" then
    return 302, { Location = "file://" .. path }, ""
  elseif fault == "unknown" or not fault then
    return 401, { ["X-Error-Code"] = "RepoNotFound" }, "no"
  elseif request.path:find("absent") then
    return 404, { ["X-Error-Code"] = "EntryNotFound", ["X-Repo-Commit"] = COMMIT }, "no"
  end
  if fault == "compressing" and request["accept-encoding"] ~= "identity" then -- as a proxy may
    headers["Content-Encoding"] = "gzip"
    return 200, headers, "packed"
  end
  headers.ETag = fault == "bad-hash" and "../../../escaped" or headers.ETag
  headers["X-Repo-Commit"] = fault == "bad-commit" and "../../../escaped" or commit
  return serve_file(fault, request, headers)
end

local function read_request(client)
  local request = {}
  request.method, request.path = (client:receive() or ""):match("^(%u+) (%S+)")
  repeat
    local name, value = (client:receive() or ""):match("^(.-): (.*)")
    request[name and name:lower() or "end"] = value
  until not name
  return request
end

while true do
  local listener = socket.select({ hub, store }, nil, 60)[1]
  local client = listener and listener:accept()
  local request = client and read_request(client)
  if not request or request.path == "/stop" then
    return
  end
  local log = assert(io.open(log_path, "a"))
  local place = listener == hub and "hub" or "store"
  log:write(
    ("%s %s %s %s\n"):format(place, request.method, request.range or "-", request.authorization or "-")
  )
  log:close()
  local status, headers, body = answer(listener, request)
  headers["Content-Length"], headers.Connection = headers["Content-Length"] or #body, "close"
  local lines = { ("HTTP/1.1 %d Reply"):format(status) }
  for name, value in pairs(headers) do
    lines[#lines + 1] = name .. ": " .. value
  end
  client:send(table.concat(lines, "\r\n") .. "\r\n\r\n" .. (request.method == "GET" and body or ""))
  client:close()
end
