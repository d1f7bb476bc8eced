---Files from the Hugging Face hub, or from a local folder in its place.
---
---    local weights = ty.load(ty.hub.download("openai-community/gpt2", "model.safetensors"))
local cache = require("tycho.hub.cache")
local check = require("tycho.check")
local json = require("cjson.safe")
local native = require("tycho.native")

local hub = {}

local SMALLEST_WITH_BAR = 4e6

local function is_set(variable)
  return ({ ["1"] = true, on = true, yes = true, ["true"] = true })[(cache.variable(variable) or ""):lower()]
end

local function check_relative(what, path)
  local inside = type(path) == "string"
    and #path <= 1000
    and not path:find("[%c\\]")
    and not ("/" .. path .. "/"):find("/%.?%.?/")
  check.that(inside, "ty.hub: " .. what, 'a relative path with no "." or ".." in it', path)
end

local function is_repository(name)
  local short = name:gsub("^[%w_][%w_.-]*/", "")
  return #name <= 200 and short:find("^[%w_][%w_.-]*$") and not name:find("%.%.") and not name:find("%-%-")
end

local function escaped(text, unsafe)
  return (text:gsub(unsafe, function(byte)
    return ("%%%02X"):format(byte:byte())
  end))
end

local function url_of(args)
  local endpoint = (cache.variable("HF_ENDPOINT") or "https://huggingface.co"):gsub("/+$", "")
  check.that(
    endpoint:find("^https?://[^/]"),
    "HF_ENDPOINT",
    "an address that starts with https:// or http://",
    endpoint
  )
  local revision, name = escaped(args.revision, "[^%w._-]"), escaped(args.filename, "[^%w._/-]")
  return ("%s/%s/resolve/%s/%s"):format(endpoint, args.name, revision, name)
end

local function read_token()
  local token = cache.variable("HF_TOKEN") or cache.first_word(cache.token_path())
  if token and token:find("[^!-~]") then
    check.fail("ty.hub: HF_TOKEN holds a space or a character that no token has; set it again")
  end
  return token
end

local function is_transient(reply)
  local refused = reply.status >= 400 and reply.status < 500 and reply.status ~= 408 and reply.status ~= 429
  return not refused and not reply.fault and (reply.failure ~= nil or reply.status >= 400)
end

local function retrying(retries, try)
  local reply = try()
  for turn = 1, retries do
    if not is_transient(reply) then
      break
    end
    cache.pause(math.min(2 ^ turn / 4, 8))
    reply = try()
  end
  return reply
end

local function fail(args, reply)
  local code = reply.headers and reply.headers["x-error-code"]
  local reason
  if code == "EntryNotFound" or code == "RevisionNotFound" then
    reason = ("the model has no %s; see its list of files on the hub"):format(
      code == "EntryNotFound" and "such file" or "revision " .. args.revision
    )
  elseif reply.status == 401 or reply.status == 403 or reply.status == 404 then
    reason = ("there is no such model, file or folder (HTTP %d); "):format(reply.status)
      .. "check the spelling, and set HF_TOKEN if the model is private or gated"
  elseif reply.fault == "disk" then
    reason = reply.failure .. "; free some space, or set HF_HOME to another folder"
  elseif reply.fault == "certificate" then
    reason = reply.failure .. "; install ca-certificates, or set SSL_CERT_FILE"
  elseif reply.status == 0 then
    reason = reply.failure
      .. "; check the network and HF_ENDPOINT, or give a local folder in place of the name"
  else
    reason = (reply.status >= 300 and "the hub answered HTTP " .. reply.status or reply.failure)
      .. "; try again, and the download will resume"
  end
  check.fail("ty.hub: cannot get %s of %s: %s", args.filename, args.name, reason)
end

---Asks for the file's commit, hash and size. Large files announce theirs in the redirect to their store.
local function look_up(url, token)
  local commit
  local function has_facts(reply)
    commit = commit or reply.headers["x-repo-commit"]
    return reply.headers["x-linked-etag"] and reply.headers["x-linked-size"]
  end
  local reply = require("tycho.hub.http").request({ url = url, token = token, on_redirect = has_facts })
  has_facts(reply)
  local headers = reply.headers
  local tag = (headers["x-linked-etag"] or headers.etag or ""):gsub("^W/", ""):gsub('"', "")
  local size = (headers["x-linked-size"] or headers["content-length"] or ""):match(
    "^%d%d?%d?%d?%d?%d?%d?%d?%d?%d?%d?%d?%d?$"
  )
  return reply,
    cache.hash(commit, 40),
    { url = url, hash = cache.hash(tag, 64) or cache.hash(tag, 40), size = tonumber(size) }
end

local function from_hub(args, shelf, cached)
  local url, token, commit, wanted = url_of(args), read_token(), nil, {}
  local reply = retrying(cached and 0 or args.retries, function()
    local answer
    answer, commit, wanted = look_up(url, token)
    return answer
  end)
  if reply.failure or reply.status >= 400 then
    if reply.status ~= 404 and cached then
      return cached
    elseif args.optional and (reply.status == 404 or shelf:commit_of(args.revision)) then
      return nil -- without an answer, the cache is all there is
    end
    fail(args, reply)
  elseif not (commit and wanted.hash and wanted.size) then
    check.fail(
      "ty.hub: %s did not answer with a commit, a hash and a size, as a hub does; check HF_ENDPOINT",
      url
    )
  end
  ---@cast commit string
  local shown = wanted.size >= SMALLEST_WITH_BAR and not is_set("HF_HUB_DISABLE_PROGRESS_BARS")
  shelf:ensure(wanted, function(path)
    reply = retrying(args.retries, function()
      return require("tycho.hub.blob").fetch(path, wanted, token, shown and args.filename or nil)
    end)
    if reply.failure or reply.status >= 300 then
      fail(args, reply)
    end
  end)
  return shelf:link(args.revision, commit, args.filename, wanted.hash)
end

local read = check.signature(
  "ty.hub.download",
  "name filename * revision? retries? optional?",
  { revision = "main", retries = 4 }
)

---The path of one of a model's files, downloaded unless the cache has it. `name` is "owner/model" or a local
---folder. With `optional`, a file that the model lacks gives nil and not an error.
---@param ... any name, filename, { revision, retries, optional }
---@return string? path
function hub.download(...)
  local args = read(...)
  check.type("ty.hub: name", args.name, "string")
  check_relative("filename", args.filename)
  check_relative("revision", args.revision)
  check.natural("ty.hub: retries", args.retries)
  if native.describe_path(args.name) == "folder" then
    local path = args.name .. "/" .. args.filename
    if native.describe_path(path) == "file" then
      return path
    elseif not args.optional then
      check.fail("ty.hub: the folder %s has no %s", args.name, args.filename)
    end
    return nil
  end
  check.that(
    is_repository(args.name),
    "ty.hub: name",
    'a folder that exists, or a model such as "owner/model"',
    args.name
  )

  local shelf = cache.shelf(args.name)
  local cached = shelf:find(args.revision, args.filename)
  if not (is_set("HF_HUB_OFFLINE") or cached and cache.hash(args.revision, 40)) then
    return from_hub(args, shelf, cached)
  elseif not cached and not args.optional then
    check.fail(
      "ty.hub: %s of %s is not in %s; unset HF_HUB_OFFLINE to download it",
      args.filename,
      args.name,
      shelf.folder
    )
  end
  return cached
end

---The text of one of a model's files, without any byte-order mark, and its path. Arguments as for `download`.
---@param ... any name, filename, options
---@return string?, string?
function hub.read_text(...)
  local path = hub.download(...)
  if not path then
    return nil
  end
  local file, why = io.open(path, "rb")
  if not file then
    return check.fail("ty.hub: cannot read %s", why)
  end
  local text = file:read("*a"):gsub("^\239\187\191", "")
  file:close()
  return text, path
end

---The table in one of a model's JSON files. Nulls at its top level are left out. Arguments as for `download`.
---@param ... any name, filename, options
---@return table?
function hub.read_json(...)
  local text, path = hub.read_text(...)
  if not text then
    return nil
  end
  local fields, why = json.decode(text)
  if type(fields) ~= "table" then
    return check.fail("%s: not a JSON object (%s); delete it and fetch it again", path, why or type(fields))
  end
  for key, value in pairs(fields) do
    if value == json.null then
      fields[key] = nil
    end
  end
  return fields
end

return hub
