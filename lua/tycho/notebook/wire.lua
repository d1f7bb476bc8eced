---Jupyter's messages as signed lists of frames.
local check = require("tycho.check")
local ffi = require("ffi")
local json = require("tycho.notebook.json")
local system = require("tycho.notebook.system")

local crypto = require("tycho.support.foreign").open(
  { "libcrypto.so.3", "libcrypto.so.1.1", "libcrypto-bundled.so" },
  [[
  void *EVP_get_digestbyname(const char *);
  void *HMAC(void *, const char *, int, const char *, size_t, uint8_t *, unsigned *);
  int CRYPTO_memcmp(const char *, const char *, size_t);
  int RAND_bytes(uint8_t *, int);
]]
) or check.fail("the Jupyter kernel needs OpenSSL's libcrypto to check signatures; install libssl3")
---@cast crypto -?

local DELIMITER = "<IDS|MSG>"
local REMEMBERED = 65536 -- signatures, at least, that cannot be used again

---@class tycho.notebook.Request
---@field route string[] The frames that lead a reply to the sender.
---@field header string JSON, which replies quote.
---@field type string
---@field content string JSON.
---@field socket? tycho.notebook.Socket Where it came in.
---@field is_aborted? boolean

---@class tycho.notebook.Wire
---@field private key string
---@field private digest ffi.cdata*
---@field private session string
---@field private sent integer
---@field private seen table<string, true>
---@field private seen_earlier table<string, true>
---@field private received integer
local Wire = { PROTOCOL = "5.3" }
Wire.__index = Wire

local function hex(bytes, length)
  return (ffi.string(bytes, length):gsub(".", function(byte)
    return ("%02x"):format(byte:byte())
  end))
end

---@param key string If it is empty, the protocol has no signatures.
---@param scheme string Such as "hmac-sha256".
---@return tycho.notebook.Wire
function Wire.new(key, scheme)
  local digest, random =
    crypto.EVP_get_digestbyname(scheme:match("^hmac%-(.*)") or ""), ffi.new("uint8_t[16]")
  if digest == nil then
    error(("the signature scheme %q is unknown; use hmac-sha256"):format(scheme), 0)
  end
  crypto.RAND_bytes(random, 16)
  local counts = { sent = 0, received = 0, seen = {}, seen_earlier = {} }
  counts.key, counts.digest, counts.session = key, digest, hex(random, 16)
  return setmetatable(counts, Wire)
end

---@private
---@param frames string[]
---@param first integer Of the four that are signed.
---@return string
function Wire:sign(frames, first)
  local text, mac, length =
    table.concat(frames, "", first, first + 3), ffi.new("uint8_t[64]"), ffi.new("unsigned[1]")
  if self.key ~= "" then
    assert(crypto.HMAC(self.digest, self.key, #self.key, text, #text, mac, length) ~= nil, "cannot sign")
  end
  return hex(mac, length[0])
end

local function timestamp()
  local time = ffi.new("long[2]")
  system.gettimeofday(time, nil)
  return ("%s.%06dZ"):format(os.date("!%Y-%m-%dT%H:%M:%S", tonumber(time[0])), tonumber(time[1]))
end

---@param route string[]
---@param kind string
---@param content string JSON.
---@param parent? tycho.notebook.Request
---@return string[] frames
function Wire:pack(route, kind, content, parent)
  self.sent = self.sent + 1
  local header = json.encode({
    msg_id = ("%s_%d"):format(self.session, self.sent),
    msg_type = kind,
    session = self.session,
    username = "tycho",
    date = timestamp(),
    version = Wire.PROTOCOL,
  })
  local frames = { DELIMITER, "", header, parent and parent.header or "{}", "{}", content }
  frames[2] = self:sign(frames, 3)
  for i, frame in ipairs(route) do
    table.insert(frames, i, frame)
  end
  return frames
end

---@private
---@param signature string
---@return boolean is_new
function Wire:remember(signature)
  if self.seen[signature] or self.seen_earlier[signature] then
    return false
  end
  self.seen[signature], self.received = true, self.received + 1
  if self.received % REMEMBERED == 0 then
    self.seen, self.seen_earlier = {}, self.seen
  end
  return true
end

---Nothing is parsed before the signature has been checked.
---@param frames string[]
---@return tycho.notebook.Request? request
---@return string? why Why there is none.
function Wire:unpack(frames)
  local route = {}
  while frames[#route + 1] and frames[#route + 1] ~= DELIMITER do
    route[#route + 1] = frames[#route + 1]
  end
  local signature, header, _, _, content = unpack(frames, #route + 2, #route + 6)
  if not content then
    return nil, "it is incomplete"
  elseif self.key ~= "" then
    local wanted = self:sign(frames, #route + 3)
    if #signature ~= #wanted or crypto.CRYPTO_memcmp(signature, wanted, #wanted) ~= 0 then
      return nil, "its signature is wrong"
    elseif not self:remember(signature) then
      return nil, "it was sent before"
    end
  end
  local kind = (json.decode(header) or {}).msg_type
  if type(kind) ~= "string" then
    return nil, "its header has no msg_type"
  end
  return { route = route, header = header, type = kind, content = content }
end

return Wire
