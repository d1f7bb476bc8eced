---Fetches one file into the cache: resumed, checked against its size and hash, and named only when whole.
local check = require("tycho.check")
local ffi = require("ffi")
local foreign = require("tycho.support.foreign")
local http = require("tycho.hub.http")
local native = require("tycho.native")
local progress = require("tycho.monitor.progress")

local blob = {}

local crypto = foreign.open(
  { "libcrypto.so.3", "libcrypto.so.1.1", "libcrypto-bundled.so" },
  [[
    void *EVP_MD_CTX_new(void);
    void EVP_MD_CTX_free(void *);
    void *EVP_sha1(void);
    void *EVP_sha256(void);
    int EVP_DigestInit(void *, void *);
    int EVP_DigestUpdate(void *, const char *, size_t);
    int EVP_DigestFinal(void *, void *, unsigned *);
  ]]
) or check.fail("ty.hub: checking downloads needs OpenSSL's libcrypto; install libssl3")
---@cast crypto -?

---@class tycho.hub.Blob
---@field url string
---@field size integer
---@field hash string SHA-256 of a large file, or Git's SHA-1 of a small one.

local function hash_matches(path, wanted)
  local context = ffi.gc(crypto.EVP_MD_CTX_new(), crypto.EVP_MD_CTX_free)
  local is_git, file = #wanted.hash == 40, assert(io.open(path, "rb"))
  crypto.EVP_DigestInit(context, is_git and crypto.EVP_sha1() or crypto.EVP_sha256())
  local piece = is_git and ("blob %d%c"):format(wanted.size, 0) or ""
  while piece do
    crypto.EVP_DigestUpdate(context, piece, #piece)
    piece = file:read(2 ^ 18)
  end
  file:close()
  local digest = ffi.new("char[32]")
  crypto.EVP_DigestFinal(context, digest, nil)
  return wanted.hash
    == ffi.string(digest, #wanted.hash / 2):gsub(".", function(byte)
      return ("%02x"):format(byte:byte())
    end)
end

local function size_of(path)
  return select(2, native.describe_path(path)) or 0
end

local function append_rest(part, wanted, token, label)
  local from = size_of(part)
  local file, why = io.open(part, "ab")
  if not file then
    return { status = 0, failure = why, fault = "disk" }
  end
  local bar = label
    and progress(
      math.ceil(wanted.size / 1e6),
      { label = label, unit = "MB", initial = math.floor(from / 1e6) }
    )
  local function tick()
    if bar then
      bar:update(math.max(math.ceil(size_of(part) / 1e6) - bar.count, 0))
    end
  end
  local function drop_body() -- of a redirect or an error
    file:flush()
    native.truncate_file(part, from)
  end
  local request =
    { url = wanted.url, token = token, file = file, from = from, tick = tick, on_redirect = drop_body }
  request.limit = wanted.size + 2 ^ 16
  local ok, reply = pcall(http.request, request)
  if ok and reply.status ~= 200 and reply.status ~= 206 then
    drop_body()
  end
  local closed, reason = file:close()
  tick()
  if bar then
    bar:close()
  end
  return not ok and error(reply, 0) or closed and reply or { status = 0, failure = reason, fault = "disk" }
end

---One try, which goes on from what earlier ones left.
---@param path string
---@param wanted tycho.hub.Blob
---@param token? string
---@param label? string For a progress bar.
---@return tycho.hub.Reply
function blob.fetch(path, wanted, token, label)
  local part, reply = path .. ".incomplete", { status = 200 }
  if size_of(part) < wanted.size or wanted.size == 0 then
    reply = append_rest(part, wanted, token, label)
  end
  if reply.fault == "range" then
    os.remove(part)
    reply = append_rest(part, wanted, token, label)
  end
  if reply.fault or reply.status == 0 or reply.status >= 300 then
    return reply
  elseif size_of(part) < wanted.size then
    reply.failure = ("the download was cut after %d of %d bytes"):format(size_of(part), wanted.size)
  elseif size_of(part) > wanted.size or not hash_matches(part, wanted) then
    os.remove(part)
    reply.failure = "what arrived does not have the size and hash that the hub announced, and was discarded"
  else
    native.sync_file(part)
    reply.failure = select(2, os.rename(part, path))
  end
  return reply
end

return blob
