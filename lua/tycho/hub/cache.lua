---The hub's cache on disk, laid out as Hugging Face's own tools have it, so that they share downloads.
local check = require("tycho.check")
local ffi = require("ffi")
local foreign = require("tycho.support.foreign")
local native = require("tycho.native")
local output = require("tycho.files.output")

local cache = {}

local libc = assert(foreign.open(
  { "libc.so.6" },
  [[
    int fileno(void *);
    int flock(int, int);
    int symlink(const char *, const char *);
    const char *strerror(int);
    int usleep(unsigned);
  ]]
))
local LOCK_EX, EEXIST = 2, 17

---An environment variable, unless it is empty.
---@param name string
---@return string?
function cache.variable(name)
  return (os.getenv(name) or ""):match("^%s*(.*%S)")
end

local function folder_variable(name)
  local folder = cache.variable(name)
  return folder and folder:find("^~/") and (cache.variable("HOME") or ".") .. folder:sub(2) or folder
end

local function home()
  local caches = folder_variable("XDG_CACHE_HOME") or (cache.variable("HOME") or ".") .. "/.cache"
  return folder_variable("HF_HOME") or caches .. "/huggingface"
end

---The folder of all repositories.
---@return string
function cache.root()
  return folder_variable("HF_HUB_CACHE") or home() .. "/hub"
end

---Where Hugging Face's tools keep the token.
---@return string
function cache.token_path()
  return folder_variable("HF_TOKEN_PATH") or home() .. "/token"
end

---The first word of a small file, if there is such a file.
---@param path string
---@return string?
function cache.first_word(path)
  local file = io.open(path, "rb")
  local word = file and (file:read(4096) or ""):match("%S+")
  if file then
    file:close()
  end
  return word
end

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
---@class tycho.hub.Shelf
---@field folder string
---@field locks string
local Shelf = {}
Shelf.__index = Shelf

---@param repository string
---@return tycho.hub.Shelf
function cache.shelf(repository)
  local root, name = cache.root(), "models--" .. repository:gsub("/", "--")
  return setmetatable({ folder = root .. "/" .. name, locks = root .. "/.locks/" .. name }, Shelf)
end

local function with_folder(path)
  output.make_folder(path:match("(.*)/"))
  return path
end

---@param revision string
---@return string?
function Shelf:commit_of(revision)
  return cache.hash(revision, 40) or cache.hash(cache.first_word(self.folder .. "/refs/" .. revision), 40)
end

---The path of a file, if the cache has it.
---@param revision string
---@param name string
---@return string?
function Shelf:find(revision, name)
  local commit = self:commit_of(revision)
  local path = commit and ("%s/snapshots/%s/%s"):format(self.folder, commit, name)
  return path and native.describe_path(path) == "file" and path or nil
end

---Has `fetch` write the contents with this hash unless they are here. One process at a time does so.
---@param wanted tycho.hub.Blob
---@param fetch fun(path: string)
function Shelf:ensure(wanted, fetch)
  local path = self.folder .. "/blobs/" .. wanted.hash
  local function is_whole()
    return select(2, native.describe_path(path)) == wanted.size
  end
  if is_whole() then
    return
  end
  local lock, why = io.open(with_folder(("%s/%s.lock"):format(self.locks, wanted.hash)), "a")
  if not lock then
    return check.fail("ty.hub: cannot write %s; set HF_HOME to a folder of your own", why)
  end
  libc.flock(libc.fileno(lock), LOCK_EX)
  local ok, message = pcall(function()
    return is_whole() or fetch(with_folder(path))
  end)
  lock:close()
  if not ok then
    error(message, 0)
  end
end

---Makes `name` at `commit` stand for the contents with that hash, and `revision` for the commit.
---@param revision string
---@param commit string
---@param name string
---@param hash string
---@return string path
function Shelf:link(revision, commit, name, hash)
  local path = with_folder(("%s/snapshots/%s/%s"):format(self.folder, commit, name))
  local target = ("../"):rep(2 + select(2, name:gsub("/", ""))) .. "blobs/" .. hash
  if not native.describe_path(path) and libc.symlink(target, path) ~= 0 then
    local code = ffi.errno()
    if code ~= EEXIST or not native.describe_path(path) then
      check.fail(
        "ty.hub: cannot make the link %s: %s; remove it, or move HF_HOME",
        path,
        ffi.string(libc.strerror(code))
      )
    end
  end
  local ref = self.folder .. "/refs/" .. revision
  if revision ~= commit and cache.first_word(ref) ~= commit then
    output.write(with_folder(ref), { commit })
  end
  return path
end

return cache
