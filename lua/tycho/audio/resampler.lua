---Changes the sample rate with soxr at its default quality, which is also librosa's.
local check = require("tycho.check")
local ffi = require("ffi")
local ty = require("tycho")

local soxr = require("tycho.support.foreign").open(
  { "libsoxr.so.0" },
  [[
  void *soxr_create(double, double, unsigned, const char **, const void *, const void *, const void *);
  const char *soxr_process(void *, const void *, size_t, size_t *, void *, size_t, size_t *);
  void soxr_delete(void *);
]]
) --[[@as table]]

local MAX_RATIO = 1000

---Makes a function that takes one channel's float32 samples block by block, and gives those that are ready. With
---no block it gives the rest, and must not be called again.
---@param owner string Starts each message.
---@param from number
---@param to number
---@return fun(block?: tycho.Tensor): tycho.Tensor
return function(owner, from, to)
  if not soxr then
    check.fail("%s: resampling needs soxr (Debian's package libsoxr0)", owner)
  elseif math.max(from / to, to / from) > MAX_RATIO then
    check.fail(
      "%s: cannot resample from %.10g Hz to %.10g Hz: the limit is a ratio of %d",
      owner,
      from,
      to,
      MAX_RATIO
    )
  end
  local failure, done, owed = ffi.new("const char *[1]"), ffi.new("size_t[1]"), 0
  local handle = soxr.soxr_create(from, to, 1, failure, nil, nil, nil)
  if handle == nil then
    check.fail("%s: soxr: %s", owner, ffi.string(failure[0]))
  end
  handle = ffi.gc(handle, soxr.soxr_delete)

  return function(block)
    block = block and block:contiguous()
    owed = owed + (block and #block * to / from or 0)
    local room = ty.empty({ math.max(math.ceil(owed), 0) + 1 })
    local message = soxr.soxr_process(
      handle,
      block and block:data_ptr(),
      block and #block or 0,
      nil,
      room:data_ptr(),
      #room,
      done
    )
    if message ~= nil then
      check.fail("%s: soxr: %s", owner, ffi.string(message))
    elseif not block then
      soxr.soxr_delete(ffi.gc(handle, nil))
    end
    owed = owed - tonumber(done[0])
    return room:narrow(1, 1, tonumber(done[0]))
  end
end
