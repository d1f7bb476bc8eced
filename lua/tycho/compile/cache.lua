---The recordings of one compiled function, and the choice of what to do with each call.
---
---A call whose guards hold is replayed, and runs none of the function's Lua. Any other call is recorded, and takes
---over the kernels of an earlier recording that asked for the same ones. When that keeps happening, calls go
---unwatched for a while, and those that a recording would not speed up run eagerly.
local Variant = require("tycho.compile.variant")
local check = require("tycho.check")
local outline = require("tycho.compile.outline")

local KEPT_BYTES = 2 ^ 30
local KEPT_CAPTURED_BYTES = 2 ^ 26 -- of tensors, such as past batches, that older recordings alone keep alive
local KEPT_ALIKE = 8 -- recordings for the same shapes
local MANY_RECORDINGS, MANY_RERUNS = 12, 100
local MANY_NEW_SHAPES = 256 -- in a row, after which a shape must come twice to be recorded
local REASONS_KEPT = 20
local STALE_TURNS = 16
local STEADY_REPLAYS = 8 -- in a row, after which earlier misses are forgotten
local LONGEST_PAUSE = 1024
local HOT_REPLAYS, HOT_SHARE = 32, 1 / 8 -- of all calls, for a shape to get kernels of its own
local COLLECTION_SECONDS_PER_KB = 5e-7 -- a recording ends with a full collection

---@class tycho.compile.Cache
---@field variants tycho.compile.Variant[] The most recently used comes first.
---@field superseded tycho.compile.Variant[] Those that gave their kernels away, for their guards alone.
---@field seen table<number, number> Shapes that ran eagerly, in slots by their hash.
---@field weak { watcher?: tycho.compile.Watcher } It knows objects that the program may drop.
---@field recordings integer
---@field reasons string[]
---@field reason string For the last call that was watched.
---@field calls integer
---@field reruns integer Calls that ran the function's Lua, and compiled nothing.
---@field replays integer In a row.
---@field new_shapes integer In a row.
---@field unused integer Compilations for known shapes since kernels were last put to good use.
---@field pause integer Misses that are still to go unwatched.
---@field next_pause integer
---@field is_worth_recording? boolean Whether such a miss is recorded, rather than run eagerly.
---@field is_never_eager? boolean
---@field has_warned? boolean
local Cache = {}
Cache.__index = Cache

---@return tycho.compile.Cache
function Cache.new()
  ---@type table<string, any>
  local self = { variants = {}, superseded = {}, seen = {}, reasons = {}, reason = "the first call" }
  self.weak = setmetatable({}, { __mode = "v" })
  for count in ("recordings calls reruns replays new_shapes unused pause next_pause"):gmatch("%S+") do
    self[count] = 0
  end
  return setmetatable(self, Cache)
end

local remedies = {
  { "^inside the function", "return the new value, or write it into a tensor with :copy_" },
  { "^its ", "compile the whole step, with its backward call" },
  { "^it ", "do that before the call, and pass the result as a tensor" },
  { "collects a gradient", "pass a :detach() of it, and call :requires_grad_() inside" },
  { "overlaps", "pass a :clone() of it" },
  { "is another tensor", "pass it as an argument, or write into it with :copy_" },
  { "is another [ft]", "make it once, before the loop" },
  { "is another object", "make it once, or pass its tensors and make it inside" },
  { "other data", "write into it with :copy_" },
  { "", "pass what changes as a tensor" },
}

local function warn(self, what)
  for _, remedy in ipairs(self.has_warned and {} or remedies) do
    if self.reason:find(remedy[1]) then
      self.has_warned = true
      local format = "%sty.compile: %s, which is slow; the last time because %s. To avoid that, %s"
      return require("tycho.monitor.logging")
        .channel("tycho")
        :warning(format, check.user_line(), what, self.reason, remedy[2])
    end
  end
end

local function count_rerun(self)
  self.reruns = self.reruns + 1
  if self.reruns == MANY_RERUNS and self.next_pause > 0 then
    warn(self, ("the function's Lua has run again on %d calls"):format(MANY_RERUNS))
  end
end

local function count_recording(self, has_new_shapes)
  self.recordings = self.recordings + 1
  self.unused = self.unused + (has_new_shapes and self.recordings > 1 and 0 or 1)
  table.insert(self.reasons, ("recording %d: %s"):format(self.recordings, self.reason))
  if #self.reasons > REASONS_KEPT then
    table.remove(self.reasons, 1)
  end
  if self.unused == MANY_RECORDINGS then
    warn(self, ("recorded %d times"):format(MANY_RECORDINGS))
  end
end

-- Older recordings take turns at the check for stale memory, unless a newer one fails it.
local function make_room(variants, shapes, turn)
  local kept, bytes, captured, alike, checks_all = 0, 0, 0, 0, false
  for i = 1, #variants do
    local variant = variants[i]
    bytes, alike = bytes + variant.bytes, alike + (variant.shapes == shapes and 1 or 0)
    local is_stale = (checks_all or i <= KEPT_ALIKE or (i + turn) % STALE_TURNS == 0) and variant:is_stale()
    variants[i], checks_all = nil, checks_all or is_stale
    local own = kept >= KEPT_ALIKE and variant.replays == 0 and variant.captured_bytes or 0
    if
      captured + own > KEPT_CAPTURED_BYTES
      or (kept > 0 and bytes > KEPT_BYTES)
      or (variant.shapes == shapes and alike >= KEPT_ALIKE)
      or is_stale
    then
      variant:drop()
    else
      kept, captured = kept + 1, captured + own
      variants[kept] = variant
    end
  end
end

local function latest_with(variants, shapes)
  for _, variant in ipairs(variants) do
    if variant.shapes == shapes then
      return variant
    end
  end
end

-- States that take turns each get kernels of their own, rather than take them from each other for ever.
local function donors_for(self, shapes, ...)
  local has_come_back, donors = false, {}
  for _, variant in ipairs(self.superseded) do
    has_come_back = has_come_back or variant.shapes == shapes and variant:fits_lua(...)
  end
  for _, variant in ipairs(self.variants) do
    if variant.shapes == shapes and not (variant.guards and (has_come_back or variant:fits_lua(...))) then
      donors[#donors + 1] = variant
    end
  end
  return donors
end

local function keep(self, variant, donor, has_new_shapes)
  local latest = self.variants[1]
  if latest and latest.guards and variant.guards and variant.guards:equals(latest.guards) then
    variant.guards = latest.guards -- hundreds of copies would slow every collection
  end
  if donor then
    self.unused = 0
    count_rerun(self)
  else
    count_recording(self, has_new_shapes)
  end
  variant.number = variant.donor_number or self.recordings
  table.insert(self.variants, 1, variant)
  if donor and donor.guards then
    table.insert(self.superseded, 1, donor)
    self.superseded[KEPT_ALIKE + 1] = nil
  end
  self.is_worth_recording = self.unused < MANY_RECORDINGS
    and variant.gain > variant.heap_kb * COLLECTION_SECONDS_PER_KB
end

-- Whether to record a call whose shapes no recording has.
local function is_likely_to_recur(self, shapes)
  local slot = shapes % 65521
  local was_seen = self.seen[slot] == shapes
  self.new_shapes = self.new_shapes + 1
  self.seen[slot] = self.new_shapes > MANY_NEW_SHAPES and shapes or nil
  return was_seen or self.new_shapes <= MANY_NEW_SHAPES
end

local function miss(self, fn, shapes, is_hot, ...)
  local alike, latest = latest_with(self.variants, shapes), self.variants[1]
  local is_watched = is_hot or self.pause == 0 or (not alike and latest ~= nil and latest.guards ~= nil)
  self.replays, self.pause = 0, math.max(self.pause - 1, 0)
  local is_recorded = self.is_never_eager
    or (is_watched or self.is_worth_recording) and (alike or is_hot or is_likely_to_recur(self, shapes))
  if not is_recorded then
    count_rerun(self)
    return fn(...)
  elseif is_hot then
    self.reason = "these shapes came often enough to get kernels of their own"
  elseif is_watched and latest then
    self.reason = (alike or latest):misfit(...) or self.reason
  end
  make_room(self.variants, shapes, self.recordings)
  local plan = { is_watched = is_watched, others = self.variants, donors = donors_for(self, shapes, ...) }
  plan.sizes_vary = not is_hot and (alike and alike.is_general or not alike and self.variants[1] ~= nil)
  plan.watcher, self.weak.watcher = not alike and self.weak.watcher or nil, nil
  local variant, donor, results = Variant.record(fn, plan, ...)
  self.weak.watcher = plan.watcher
  variant.shapes, self.is_never_eager = shapes, self.is_never_eager or variant.notes.is_never_eager
  keep(self, variant, donor, not alike)
  self.reason = variant.cause or self.reason
  if is_watched and (variant.cause or donor and donor.guards or self.unused >= MANY_RECORDINGS) then
    self.pause, self.next_pause = self.next_pause, math.min(math.max(8 * self.next_pause, 8), LONGEST_PAUSE)
  end
  return unpack(results, 1, results.n)
end

local function shapes_of(count, value, ...)
  return count == 0 and 0 or (3 * shapes_of(count - 1, ...) + outline.shapes(value)) % 2 ^ 48
end

-- Returns the position of the recording that fits, and its tensors unless the arguments are flat; or else the shapes.
local function find(variants, ...)
  local fits, tensors
  if variants[1] then
    fits, tensors = variants[1]:fits(...)
  end
  if fits then
    return 1, tensors
  end
  local shapes = shapes_of(select("#", ...), ...)
  for i = 2, #variants do
    if variants[i].shapes == shapes then
      fits, tensors = variants[i]:fits(...)
      if fits then
        return i, tensors
      end
    end
  end
  return nil, shapes
end

---@param fn any
---@param ... any
---@return any ...
function Cache:call(fn, ...)
  local variants = self.variants
  local position, found = find(variants, ...)
  self.calls = self.calls + 1
  if not position then
    return miss(self, fn, found, false, ...)
  end
  local variant = variants[position]
  variant.replays, self.replays, self.new_shapes = variant.replays + 1, self.replays + 1, 0
  if variant.is_general and variant.replays > math.max(HOT_REPLAYS, HOT_SHARE * self.calls) then
    table.remove(variants, position):drop()
    return miss(self, fn, variant.shapes, true, ...)
  elseif position > 1 then
    table.insert(variants, 1, table.remove(variants, position))
  end
  if self.replays == STEADY_REPLAYS then
    self.unused, self.pause, self.next_pause = 0, 0, 0
  end
  if found then
    return variant:run(unpack(found))
  end
  return variant:run(...)
end

---@return string
function Cache:explain()
  local lines = { unpack(self.reasons) }
  local latest = self.variants[1]
  if self.reruns > 0 or latest and latest.cause then
    local verb = latest and latest.guards and self.pause == 0 and "ran" or "runs"
    lines[#lines + 1] = ("its Lua %s again because %s (%d calls so far)"):format(
      verb,
      self.reason,
      self.reruns
    )
  end
  for i, variant in ipairs(self.variants) do
    if i > KEPT_ALIKE then
      lines[#lines + 1] = ("\n%d more recordings are kept"):format(#self.variants - KEPT_ALIKE)
      break
    end
    lines[#lines + 1] = ("\nrecording %d has %s"):format(variant.number, variant:explain())
  end
  return lines[1] and table.concat(lines, "\n") or "nothing is recorded yet: call the function first"
end

return Cache
