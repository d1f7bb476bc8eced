-- The target for the hub. A file holds the text of the cache's ref and token, and then the replies to give in turn,
-- with "\n====\n" between. They take the place of libcurl's, so no connection is opened.
local ffi = require("ffi")
local native = require("tycho.native")
local output = require("tycho.files.output")
local shell = require("spec.support.shell")
local ty = require("tycho")

ffi.cdef("int setenv(const char *, const char *, int); int unsetenv(const char *);")

local CONTENT, COMMIT, ENDPOINT = "hello\n", ("c0ffee"):rep(6) .. "0123", "https://hub.invalid"
local GIT_HASH = "ce013625030ba8dba906f756967f9e9ca394464a"
local LARGE_HASH = "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03"

local function reply(status, headers, body)
  table.insert(headers, 1, ("HTTP/1.1 %d Reply"):format(status))
  return table.concat(headers, "\r\n") .. "\r\n\r\n" .. (body or "")
end

local function seeds()
  local commit, store = "X-Repo-Commit: " .. COMMIT, "Location: https://store.invalid/file"
  local small = reply(200, { commit, ('ETag: W/"%s"'):format(GIT_HASH), "Content-Length: 6" })
  local large = reply(302, { commit, "X-Linked-Etag: " .. LARGE_HASH, "X-Linked-Size: 6", store }, "moved")
  local list = {
    { small, reply(200, {}, CONTENT) },
    {
      reply(307, { "Location: " .. ENDPOINT .. "/new" }),
      small,
      reply(503, { "Retry-After: 1" }, "busy"),
      reply(200, {}, CONTENT),
    },
    { large, large, reply(200, {}, "hel"), large, reply(206, {}, "lo\n") },
    { reply(404, { "X-Error-Code: EntryNotFound" }) },
  }
  for i, replies in ipairs(list) do
    list[i] = COMMIT .. "\n====\n" .. table.concat(replies, "\n====\n")
  end
  return list
end

local function play(next_part)
  local http = require("tycho.hub.http")
  require("tycho.hub.cache").pause = function() end
  function http.exchange(request, url, token)
    assert(not token or url:lower():find(ENDPOINT, 1, true) == 1, "wrong result: the token went elsewhere")
    local head, body = (next_part() or ""):match("^(.-)\r\n\r\n(.*)$")
    local status, headers =
      tonumber((head or ""):match("^HTTP/1.1 ([1-9]%d%d) ")), http.headers_in(head or "")
    if not status then
      return { status = 0, headers = {}, failure = "Weird server reply" }
    elseif request.file then
      request.file:write(body)
    end
    return { status = status, headers = headers, location = headers.location }
  end
end

local function remove(path)
  if not os.remove(path) and native.describe_path(path) then
    for _, name in ipairs(native.list_folder(path)) do
      remove(path .. "/" .. name)
    end
    assert(os.remove(path))
  end
end

local function run(path, folder)
  local next_part, home = (shell.read(path) .. "\n====\n"):gmatch("(.-)\n====\n"), folder .. "/home"
  local refs, word = home .. "/hub/models--a--b/refs", next_part()
  remove(home .. "/hub/.locks")
  remove(home)
  output.make_folder(refs)
  shell.write(refs .. "/main", word)
  shell.write(home .. "/token", word)
  for name in
    ("HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_TOKEN HF_TOKEN_PATH HF_HUB_OFFLINE TRANSFORMERS_OFFLINE"):gmatch(
      "%S+"
    )
  do
    ffi.C.unsetenv(name)
  end
  for name, value in pairs({ HF_HOME = home, HF_ENDPOINT = ENDPOINT, HF_HUB_DISABLE_PROGRESS_BARS = "1" }) do
    ffi.C.setenv(name, value, 1)
  end
  play(next_part)
  local found = assert(ty.hub.download("a/b", "file"))
  assert(found:find("/snapshots/%x+/file$") and shell.read(found) == CONTENT, "wrong result: " .. found)
end

return { anonymous = true, seeds = seeds, run = run }
