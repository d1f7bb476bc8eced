---What the hub is asked about a file, how often, and what its refusals mean.
local cache = require("tycho.hub.cache")
local check = require("tycho.check")
local http = require("tycho.hub.http")
local settings = require("tycho.hub.settings")

local remote = {}

local SMALLEST_WITH_BAR = 4e6
local LONGEST_WAIT = 300 -- the hub counts requests over five minutes

local function escaped(text, unsafe)
  return (text:gsub(unsafe, function(byte)
    return ("%%%02X"):format(byte:byte())
  end))
end

local function is_transient(reply)
  local refused = reply.status >= 400 and reply.status < 500 and reply.status ~= 408 and reply.status ~= 429
  return not refused and not reply.fault and (reply.failure ~= nil or reply.status >= 400)
end

---The seconds for which a reply asks to be left alone.
local function requested_wait(reply)
  local headers = reply.headers or {}
  local after = headers["retry-after"] or ""
  local date = http.date(after)
  return tonumber(after:match("^(%d+)%s*$") or "")
    or date and math.max(date - (http.date(headers.date or "") or os.time()), 0)
    or reply.status == 429 and tonumber((headers.ratelimit or ""):match(";%s*r=0%s*;%s*t=(%d+)") or "")
    or 0
end

local function retrying(retries, try)
  local reply = try()
  for turn = 1, retries do
    local wait = is_transient(reply) and requested_wait(reply)
    if not wait or wait > LONGEST_WAIT then
      break
    elseif wait >= 5 then
      require("tycho.monitor.logging").warning(("ty.hub: waiting %d s, as the hub asks"):format(wait))
    end
    cache.pause(math.max(wait, math.min(2 ^ turn / 4, 8)))
    reply = try()
  end
  return reply
end

local function error_code(reply)
  return reply.headers and reply.headers["x-error-code"]
end

---Whether a reply says that the model lacks the file. Mirrors give no code.
---@param reply tycho.hub.Reply
---@return boolean
function remote.says_absent(reply)
  return reply.status == 404 and (error_code(reply) or "EntryNotFound") == "EntryNotFound"
end

local function explain(args, reply)
  local code = error_code(reply)
  local withheld = args.token == nil and settings.flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")
  local give_token = withheld and "set HF_TOKEN and unset " .. withheld or "set HF_TOKEN"
  if code == "EntryNotFound" or code == "RevisionNotFound" then
    local what = code == "EntryNotFound" and "such file" or "revision " .. args.revision
    return ("the model has no %s; see its list of files on the hub"):format(what)
  elseif code == "GatedRepo" then
    return "the model is gated; accept its terms on the hub, and " .. give_token
  elseif reply.status == 401 or reply.status == 403 or reply.status == 404 then
    return ("there is no such model, file or folder (HTTP %d); "):format(reply.status)
      .. ("check the spelling, and %s if the model is private or gated"):format(give_token)
  elseif reply.fault == "disk" then
    return reply.failure .. "; free some space, or set HF_HOME to another folder"
  elseif reply.fault == "certificate" then
    return reply.failure .. "; install ca-certificates, or set SSL_CERT_FILE"
  elseif reply.status == 0 then
    return reply.failure .. "; check the network and HF_ENDPOINT, or give a local folder in place of the name"
  end
  local wait = requested_wait(reply)
  return ("%s; try again%s, and the download will resume"):format(
    reply.status >= 300 and "the hub answered HTTP " .. reply.status or reply.failure,
    wait > 0 and (" in %.0f s"):format(wait) or ""
  )
end

---@param args table Those of `ty.hub.download`.
---@param reply tycho.hub.Reply
function remote.fail(args, reply)
  check.fail("ty.hub: cannot get %s of %s: %s", args.filename, args.name, explain(args, reply))
end

---Asks for the file's commit, hash and size. Large files announce theirs in the redirect to their store.
---@param args table Those of `ty.hub.download`.
---@param has_fallback boolean Whether the cache can answer instead, so that waiting is not worth it.
---@return tycho.hub.Reply reply
---@return string? commit
---@return tycho.hub.Blob? blob Nothing if the request failed.
function remote.look_up(args, has_fallback)
  local revision, filename = escaped(args.revision, "[^%w._-]"), escaped(args.filename, "[^%w._/-]")
  local url, commit = ("%s/%s/resolve/%s/%s"):format(settings.endpoint(), args.name, revision, filename), nil
  local function has_facts(reply)
    commit = commit or cache.hash(reply.headers["x-repo-commit"], 40)
    return reply.headers["x-linked-etag"] and reply.headers["x-linked-size"]
  end
  local request = { url = url, token = settings.token(args.token), on_redirect = has_facts }
  request.timeout = settings.seconds("HF_HUB_ETAG_TIMEOUT", has_fallback and 2 or 10)
  local reply = retrying(has_fallback and 0 or args.retries, function()
    return http.request(request)
  end)
  has_facts(reply)
  if reply.failure or reply.status >= 400 then
    return reply, commit
  end
  local headers = reply.headers
  local tag = (headers["x-linked-etag"] or headers.etag or ""):gsub("^W/", ""):gsub('"', "")
  local hash = cache.hash(tag, 64) or cache.hash(tag, 40)
  local size = (headers["x-linked-size"] or headers["content-length"] or ""):match("^%d+$")
  if not (commit and hash and size and #size <= 13) then
    check.fail(
      "ty.hub: %s did not answer with a commit, a hash and a size, as a hub does; check HF_ENDPOINT",
      url
    )
  end
  return reply, commit, { url = url, hash = hash, size = tonumber(size) }
end

---@param args table Those of `ty.hub.download`.
---@param wanted tycho.hub.Blob
---@param path string
function remote.fetch(args, wanted, path)
  local shown = wanted.size >= SMALLEST_WITH_BAR and not settings.flag("HF_HUB_DISABLE_PROGRESS_BARS")
  local token, label = settings.token(args.token), shown and args.filename or nil
  local reply = retrying(args.retries, function()
    return require("tycho.hub.blob").fetch(path, wanted, token, label)
  end)
  if reply.failure or reply.status >= 300 then
    remote.fail(args, reply)
  end
end

return remote
