---The hub's cache on disk, laid out as Hugging Face's own tools have it, so that they share downloads.
local check = require("tycho.check")
local foreign = require("tycho.support.foreign")
local native = require("tycho.native")
local output = require("tycho.files.output")
local settings = require("tycho.hub.settings")

local cache = {}

local libc = assert(foreign.open(
  { "libc.so.6" },
  [[
    int fileno(void *);
    int flock(int, int);
    int symlink(const char *, const char *);
    int usleep(unsigned);
  ]]
))
local LOCK_EX = 2

---@param seconds number
function cache.pause(seconds)
  libc.usleep(seconds * 1e6)
end

---@param text? string
---@param digits integer
---@return string? text If it is a hash of that length.
function cache.hash(text, digits)
  return text and #text == digits and text:match("^[0-9a-f]+$") or nil
end

---One repository's part of the cache.
---@class tycho.hub.Repository
---@field folder string
---@field locks string
local Repository = {}
Repository.__index = Repository

---@param model string
---@return tycho.hub.Repository
function cache.repository(model)
  local root, name = settings.cache_folder(), "models--" .. model:gsub("/", "--")
  return setmetatable({ folder = root .. "/" .. name, locks = root .. "/.locks/" .. name }, Repository)
end

local function with_folder(path)
  output.make_folder(path:match("(.*)/"))
  return path
end

---@param revision string
---@return string?
function Repository:commit_of(revision)
  return cache.hash(revision, 40) or cache.hash(settings.first_word(self.folder .. "/refs/" .. revision), 40)
end

---What the cache knows of a file: its path, false if the commit is known to lack it, or nil.
---@param commit? string
---@param name string
---@return string|false|nil
function Repository:find(commit, name)
  if commit then
    local path = ("%s/snapshots/%s/%s"):format(self.folder, commit, name)
    if native.describe_path(path) == "file" then
      return path
    elseif native.describe_path(("%s/.no_exist/%s/%s"):format(self.folder, commit, name)) == "file" then
      return false
    end
  end
end

---Remembers that a commit lacks a file, unless the cache is read-only.
---@param commit string
---@param name string
function Repository:mark_absent(commit, name)
  pcall(function()
    io.open(with_folder(("%s/.no_exist/%s/%s"):format(self.folder, commit, name)), "a"):close()
  end)
end

local function link(blob, path, name)
  os.remove(path) -- a dangling link, or a file of the wrong size
  local target = ("../"):rep(2 + select(2, name:gsub("/", ""))) .. blob:match("blobs/%x+$")
  if settings.flag("HF_HUB_DISABLE_SYMLINKS") or libc.symlink(target, path) ~= 0 then
    -- Some file systems have no links. Other commits may link to the blob, so it stays.
    local source = assert(io.open(blob, "rb"))
    native.write_file(path, function()
      return source:read(2 ^ 20)
    end)
    source:close()
  end
end

---Makes `name` at `commit` hold the wanted contents, which `fetch` writes unless they are here. One process at
---a time does so.
---@param commit string
---@param name string
---@param wanted tycho.hub.Blob
---@param fetch fun(path: string)
---@return string path
function Repository:ensure(commit, name, wanted, fetch)
  local blob, path =
    self.folder .. "/blobs/" .. wanted.hash, ("%s/snapshots/%s/%s"):format(self.folder, commit, name)
  local function is_whole(file)
    return select(2, native.describe_path(file)) == wanted.size
  end
  if is_whole(path) then
    return path
  end
  local lock, why = io.open(with_folder(("%s/%s.lock"):format(self.locks, wanted.hash)), "a")
  if not lock then
    return check.fail("ty.hub: cannot write %s; set HF_HOME to a folder of your own", why)
  end
  libc.flock(libc.fileno(lock), LOCK_EX)
  local ok, message = pcall(function()
    if not is_whole(blob) then
      fetch(with_folder(blob))
    end
    if not is_whole(path) then
      link(blob, with_folder(path), name)
    end
  end)
  lock:close()
  return ok and path or error(message, 0)
end

---Makes a branch or tag stand for a commit.
---@param revision string
---@param commit string
function Repository:set_commit(revision, commit)
  if self:commit_of(revision) ~= commit and not cache.hash(revision, 40) then
    output.write(with_folder(self.folder .. "/refs/" .. revision), { commit })
  end
end

return cache
