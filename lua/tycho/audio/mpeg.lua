---MP3, straight from the decoder that libsndfile brings. libsndfile itself stops at the length that it guesses
---from the first frame, which loses sound when the bit rate varies or files were joined.
local ffi = require("ffi")

local mpg = require("tycho.support.foreign").open(
  { "libmpg123.so.0" },
  [[
  int mpg123_init(void);
  void *mpg123_new(const char *, int *);
  void mpg123_delete(void *);
  int mpg123_param(void *, int, long, double);
  int mpg123_open_fd(void *, int);
  int mpg123_getformat(void *, long *, int *, int *);
  long mpg123_length(void *);
  int mpg123_read(void *, void *, size_t, size_t *);
  const char *mpg123_strerror(void *);
]]
) --[[@as table]]

local ADD_FLAGS, RESYNC_LIMIT = 2, 14
local QUIET, GAPLESS, FORCE_FLOAT, NO_PEEK_END = 0x20, 0x40, 0x400, 0x20000
local NEW_FORMAT, DONE, FLOAT_32 = -11, -12, 0x200

---@param file tycho.audio.Descriptor
---@return tycho.audio.Reader
return function(file)
  local handle = mpg and mpg.mpg123_init() == 0 and mpg.mpg123_new(nil, nil) or nil
  if handle == nil then
    file:fail("MP3 needs libmpg123 (Debian's package libmpg123-0)")
  end
  handle = ffi.gc(handle, mpg.mpg123_delete)
  local function fail()
    file:fail("damaged MP3: %s", ffi.string(mpg.mpg123_strerror(handle)))
  end
  -- Without the file's size it guesses no length, and gives only one that a header states.
  mpg.mpg123_param(handle, ADD_FLAGS, QUIET + GAPLESS + FORCE_FLOAT + NO_PEEK_END, 0)
  mpg.mpg123_param(handle, RESYNC_LIMIT, -1, 0) -- tags of any length may follow the sound
  local rate, layout, done = ffi.new("long[1]"), ffi.new("int[2]"), ffi.new("size_t[1]")
  if
    mpg.mpg123_open_fd(handle, file:rewind()) ~= 0
    or mpg.mpg123_getformat(handle, rate, layout, layout + 1) ~= 0
  then
    fail()
  elseif layout[1] ~= FLOAT_32 then
    file:fail("this libmpg123 was built without float samples")
  end
  local frames = tonumber(mpg.mpg123_length(handle))
  return {
    rate = tonumber(rate[0]),
    channels = layout[0],
    frames = frames > 0 and frames or nil,
    read = function(block)
      local status = mpg.mpg123_read(handle, block:data_ptr(), 4 * block:numel(), done)
      if status == NEW_FORMAT then
        file:fail("its sample rate or channels change midway: it is damaged, or several files joined")
      elseif status ~= 0 and status ~= DONE and not file:is_at_end() then -- a recording of a broadcast may end inside a frame
        fail()
      end
      return tonumber(done[0]) / (4 * layout[0])
    end,
    close = function()
      mpg.mpg123_delete(ffi.gc(handle, nil))
    end,
  }
end
