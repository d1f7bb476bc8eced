---Files from the Hugging Face hub, or from a local folder in its place.
---
---    local weights = ty.load(ty.hub.download("openai-community/gpt2", "model.safetensors"))
local cache = require("tycho.hub.cache")
local check = require("tycho.check")
local json = require("cjson.safe")
local modes = require("tycho.support.modes")
local native = require("tycho.native")
local settings = require("tycho.hub.settings")

local hub = {}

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

---What the hub has said of one revision of a model.
---@class tycho.hub.Lookup
---@field commit? string Where the revision points.
---@field served? string The commit of the files given so far.
---@field failed? boolean A request got no answer of use, so what the cache knows is taken without another.
---@field unreachable? boolean Not even repeated requests got through.

---@param known string|false|nil What the cache says of the file.
---@param lookup tycho.hub.Lookup
local function from_hub(args, repository, known, lookup)
  local remote = require("tycho.hub.remote")
  local has_fallback = known or known == false and args.optional
  local reply, commit, wanted = remote.look_up(args, has_fallback)
  if commit and commit ~= (lookup.served or commit) then -- the branch has moved; do not mix two commits
    args.revision = lookup.served
    reply, commit, wanted = remote.look_up(args, has_fallback)
  end
  lookup.commit = commit or lookup.commit
  if commit and wanted then
    local path = repository:ensure(commit, args.filename, wanted, function(blob)
      remote.fetch(args, wanted, blob)
    end)
    repository:set_commit(args.revision, commit)
    lookup.served = commit
    return path
  elseif remote.says_absent(reply) then
    if lookup.commit then
      repository:mark_absent(lookup.commit, args.filename)
    end
    return not args.optional and remote.fail(args, reply) or nil
  elseif has_fallback and reply.status ~= 404 then
    lookup.failed, lookup.served = true, repository:commit_of(args.revision)
    return known or nil
  end
  -- With no network at all the cache is the whole model, as it is offline. Any answer shows that there is one.
  lookup.unreachable = reply.status == 0 and not reply.fault and not lookup.commit
  if not (args.optional and lookup.unreachable and repository:commit_of(args.revision)) then
    remote.fail(args, reply)
  end
  lookup.failed = true
end

local function from_cache_or_hub(args)
  local repository, snapshot, lookup = cache.repository(args.name), modes.current("hub snapshot"), {}
  if snapshot then
    local key = repository.folder .. "@" .. args.revision
    lookup = snapshot.lookups[key] or lookup
    snapshot.lookups[key] = lookup
  end
  local commit = lookup.commit or repository:commit_of(args.revision)
  local known = repository:find(commit, args.filename)
  local is_current = commit == args.revision
    or lookup.commit
    or lookup.failed
    or snapshot and not snapshot.refresh
  local offline = settings.flag("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
  if known and (is_current or offline) then
    lookup.served = commit
    return known
  elseif args.optional and (known == false and is_current or offline or commit and lookup.unreachable) then
    return nil
  elseif offline then
    check.fail(
      "ty.hub: %s of %s is not in %s; unset %s to download it",
      args.filename,
      args.name,
      repository.folder,
      offline
    )
  end
  return from_hub(args, repository, known, lookup)
end

local read = check.signature(
  "ty.hub.download",
  "name filename * revision? retries? optional? token?",
  { revision = "main", retries = 4 }
)

---The path of one of a model's files, downloaded unless the cache has it. `name` is "owner/model" or a local
---folder. With `optional`, a file that the model lacks gives nil and not an error.
---
---    local path = ty.hub.download("openai-community/gpt2", "model.safetensors")
---@param ... any name, filename, { revision, retries, optional, token }
---@return string? path
function hub.download(...)
  local args = read(...)
  check.type("ty.hub: name", args.name, "string")
  check_relative("filename", args.filename)
  check_relative("revision", args.revision)
  check.natural("ty.hub: retries", args.retries)
  local is_token = args.token == nil or type(args.token) == "string" or type(args.token) == "boolean"
  check.that(is_token, "ty.hub: token", "text or a boolean", args.token)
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
  return from_cache_or_hub(args)
end

local read_snapshot = check.signature("ty.hub.snapshot", "fn * refresh?", { refresh = true })

---Calls `fn` and gives its results. Meanwhile the hub is asked only once where a model's branch points, so the
---files of a cached model cost one request together, or with `refresh = false` none.
---
---    local config, weights = ty.hub.snapshot(function()
---      return ty.hub.read_json(name, "config.json"), ty.hub.download(name, "model.safetensors")
---    end)
---@param ... any fn, { refresh }
---@return any ...
function hub.snapshot(...)
  local args = read_snapshot(...)
  check.callable("ty.hub.snapshot: fn", args.fn)
  local snapshot = modes.current("hub snapshot") or { refresh = args.refresh, lookups = {} }
  return modes.with("ty.hub.snapshot", "hub snapshot", snapshot, args.fn)
end

---The text of one of a model's files, without any byte-order mark, and its path. Arguments as for `download`.
---
---    ty.hub.read_text("openai-community/gpt2", "merges.txt")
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
---
---    ty.hub.read_json("openai-community/gpt2", "config.json").n_layer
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
