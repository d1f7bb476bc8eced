---HTTP through libcurl. It writes straight to files, so no Lua runs inside it.
local check = require("tycho.check")
local ffi = require("ffi")
local foreign = require("tycho.support.foreign")
local settings = require("tycho.hub.settings")

local http = {}

local curl = foreign.open(
  { "libcurl.so.4", "libcurl-gnutls.so.4" },
  [[
    void *curl_easy_init(void);
    int curl_easy_setopt(void *, int, ...);
    int curl_easy_getinfo(void *, int, ...);
    const char *curl_easy_strerror(int);
    void curl_easy_cleanup(void *);
    long curl_getdate(const char *, void *);
    void *curl_slist_append(void *, const char *);
    void curl_slist_free_all(void *);
    void *curl_multi_init(void);
    int curl_multi_add_handle(void *, void *);
    int curl_multi_perform(void *, int *);
    int curl_multi_poll(void *, void *, unsigned, int, int *);
    void *curl_multi_info_read(void *, int *);
    int curl_multi_remove_handle(void *, void *);
    int curl_multi_cleanup(void *);
  ]]
) or check.fail(
  "ty.hub: downloads need libcurl; install libcurl4, or give a local folder in place of the name"
)
---@cast curl -?

-- libcurl's CURLOPT_ numbers.
local OPTIONS = {
  WRITEDATA = 10001,
  URL = 10002,
  USERAGENT = 10018,
  TIMEOUT = 13,
  LOW_SPEED_LIMIT = 19,
  LOW_SPEED_TIME = 20,
  HTTPHEADER = 10023,
  HEADERDATA = 10029,
  NOBODY = 44,
  CAINFO = 10065,
  CONNECTTIMEOUT = 78,
  CAPATH = 10097,
  NOSIGNAL = 99,
  RESUME_FROM_LARGE = 30116,
  MAXFILESIZE_LARGE = 30117,
}
local RESPONSE_CODE, REDIRECT_URL = 0x200002, 0x10001f
local message_type = ffi.typeof("struct { int kind; void *easy; int result; } *")

local MOST_REDIRECTS = 10
local FAULTS = { [23] = "disk", [33] = "range", [60] = "certificate", [77] = "certificate" }

---@class tycho.hub.Request
---@field url string
---@field token? string Sent only to the scheme, host and port of `url`.
---@field file? file* Where the body is appended. Without it the request is HEAD.
---@field from? integer The first byte wanted.
---@field limit? integer The most bytes to accept.
---@field timeout? integer The most seconds for the whole exchange.
---@field tick? fun() Called as the transfer goes on.
---@field on_redirect? fun(reply: tycho.hub.Reply): boolean? Returns true to stop there.

---@class tycho.hub.Reply
---@field status integer 0 if there was no answer.
---@field headers table<string, string> By lower-case name.
---@field location? string
---@field failure? string Why the transfer broke off.
---@field fault? "disk"|"range"|"certificate" Failures that trying again in the same way will not mend.

---@param head string A reply's status line and headers.
---@return table<string, string>
function http.headers_in(head)
  local headers = {}
  for name, value in head:gmatch("\n([%w-]+):[ \t]*([^\r\n]*)") do
    headers[name:lower()] = value
  end
  return headers
end

---@param text string
---@return integer? seconds Since 1970, if the text is a date.
function http.date(text)
  local seconds = tonumber(curl.curl_getdate(text, nil))
  return seconds >= 0 and seconds or nil
end

local function read_reply(easy, result, header_file)
  local status, location = ffi.new("long[1]"), ffi.new("char *[1]")
  curl.curl_easy_getinfo(easy, RESPONSE_CODE, status)
  curl.curl_easy_getinfo(easy, REDIRECT_URL, location)
  header_file:seek("set")
  return {
    status = tonumber(status[0]),
    headers = http.headers_in(header_file:read("*a")),
    location = location[0] ~= nil and ffi.string(location[0]) or nil,
    failure = result ~= 0 and ffi.string(curl.curl_easy_strerror(result)) or nil,
    -- While resuming, libcurl calls any reply without a range a fault, even that of a busy server.
    fault = (FAULTS[result] ~= "range" or status[0] == 200) and FAULTS[result] or nil,
  }
end

local function perform(multi, easy, tick)
  local count = ffi.new("int[1]")
  curl.curl_multi_add_handle(multi, easy)
  while curl.curl_multi_perform(multi, count) == 0 and count[0] > 0 do
    curl.curl_multi_poll(multi, nil, 0, 100, nil)
    if tick then
      tick()
    end
  end
  local message = ffi.cast(message_type, curl.curl_multi_info_read(multi, count)) --[[@as any]]
  return message ~= nil and message.result or 2 -- CURLE_FAILED_INIT
end

---One request and its reply.
---@param request tycho.hub.Request
---@param url string
---@param token? string
---@return tycho.hub.Reply
function http.exchange(request, url, token)
  local header_file = assert(io.tmpfile())
  local easy, multi = curl.curl_easy_init(), curl.curl_multi_init()
  local headers = curl.curl_slist_append(nil, "Accept-Encoding: identity") -- so that sizes are the file's own
  headers = token and curl.curl_slist_append(headers, "Authorization: Bearer " .. token) or headers
  local timeout = request.timeout or settings.seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30)
  for name, value in pairs({
    URL = url,
    USERAGENT = "tycho",
    HTTPHEADER = headers,
    HEADERDATA = header_file,
    WRITEDATA = request.file,
    NOBODY = request.file and 0 or 1,
    RESUME_FROM_LARGE = request.from,
    MAXFILESIZE_LARGE = request.limit,
    CAINFO = settings.variable("CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"),
    CAPATH = settings.variable("SSL_CERT_DIR"),
    CONNECTTIMEOUT = timeout,
    TIMEOUT = request.timeout,
    LOW_SPEED_LIMIT = 1,
    LOW_SPEED_TIME = timeout,
    NOSIGNAL = 1,
  }) do
    curl.curl_easy_setopt(easy, OPTIONS[name], type(value) == "number" and ffi.new("int64_t", value) or value)
  end
  local ok, result = pcall(perform, multi, easy, request.tick)
  local reply = ok and read_reply(easy, result, header_file)
  curl.curl_multi_remove_handle(multi, easy)
  curl.curl_easy_cleanup(easy)
  curl.curl_multi_cleanup(multi)
  curl.curl_slist_free_all(headers)
  header_file:close()
  return reply or error(result, 0)
end

local function origin(url)
  return url:lower():match("^https?://[^/?#]*")
end

---Makes a request and follows its redirects.
---@param request tycho.hub.Request
---@return tycho.hub.Reply
function http.request(request)
  local url = request.url
  for _ = 0, MOST_REDIRECTS do
    local reply = http.exchange(request, url, origin(url) == origin(request.url) and request.token or nil)
    if not reply.location or reply.status < 300 or reply.status > 399 then
      return reply
    elseif request.on_redirect and request.on_redirect(reply) then
      return reply
    elseif not origin(reply.location) or (url:find("^https") and not reply.location:find("^https")) then
      check.fail(
        "ty.hub: refused an unsafe redirect to %s; check HF_ENDPOINT",
        check.describe(reply.location)
      )
    end
    url = reply.location
  end
  local reason = ("ty.hub: %s redirects more than %d times; check HF_ENDPOINT"):format(
    request.url,
    MOST_REDIRECTS
  )
  error(check.user_line() .. reason, 0)
end

return http
