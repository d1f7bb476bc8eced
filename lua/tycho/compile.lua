---`ty.compile`: records a function's kernels once, and replays them on later calls.
---
---A call whose guards hold is replayed, and runs none of the function's Lua. Any other call is recorded, and takes
---over the kernels of an earlier recording that asked for the same ones. When that keeps happening, calls go
---unwatched for a while, and those that a recording would not speed up run eagerly.
local Variant = require("tycho.compile.variant")
local check = require("tycho.check")
local native = require("tycho.native")

local must_run_eagerly = native.recordings.must_run_eagerly

local KEPT = 8 -- recordings of one function
local MANY_RECORDINGS, MANY_RERUNS = 12, 100
local REASONS_KEPT = 20
local STEADY_REPLAYS = 8 -- in a row, after which earlier misses are forgotten
local LONGEST_PAUSE = 1024
local COLLECTION_SECONDS_PER_KB = 5e-7 -- a recording ends with a full collection

---@class tycho.compile.State
---@field variants tycho.compile.Variant[] The most recently used comes first.
---@field superseded tycho.compile.Variant[] Those that gave their kernels away, for their guards alone.
---@field recordings integer
---@field reasons string[]
---@field reason string For the last call that was watched.
---@field reruns integer Calls that ran the function's Lua, and compiled nothing.
---@field replays integer In a row.
---@field unused integer Compilations since kernels were last put to good use.
---@field pause integer Misses that are still to go unwatched.
---@field next_pause integer
---@field is_worth_recording? boolean Whether such a miss is recorded, rather than run eagerly.
---@field has_warned? boolean

---A compiled function. Call it as the function itself.
---@class tycho.Compiled
---@field package fn any
---@field package state tycho.compile.State
---@overload fun(...: any): ...
local Compiled = {}
Compiled.__index = Compiled

local remedies = {
  { "^inside the function", "return the new value, or write it into a tensor with :copy_" },
  { "^it ", "do that before the call, and pass the result as a tensor" },
  { "^tensor argument.* changed from", "pad the inputs to a few fixed shapes" },
  { "collects a gradient", "pass it with :detach(), and call :requires_grad_() inside" },
  { "overlaps", "pass a :clone() of it" },
  { "is another tensor", "pass it as an argument, or write into it with :copy_" },
  { "is another [ft]", "make it once, before the loop" },
  { "other data", "write into it with :copy_" },
  { "", "pass what changes as a tensor" },
}

local function warn(state, what)
  for _, remedy in ipairs(state.has_warned and {} or remedies) do
    if state.reason:find(remedy[1]) then
      state.has_warned = true
      local format = "%sty.compile: %s, which is slow; the last time because %s. To avoid that, %s"
      return require("tycho.monitor.logging")
        .channel("tycho")
        :warning(format, check.user_line(), what, state.reason, remedy[2])
    end
  end
end

local function count_rerun(state)
  state.reruns = state.reruns + 1
  if state.reruns == MANY_RERUNS and state.next_pause > 0 then
    warn(state, ("the function's Lua has run again on %d calls"):format(MANY_RERUNS))
  end
end

local function count_recording(state)
  state.recordings, state.unused = state.recordings + 1, state.unused + 1
  table.insert(state.reasons, ("recording %d: %s"):format(state.recordings, state.reason))
  if #state.reasons > REASONS_KEPT then
    table.remove(state.reasons, 1)
  end
  if state.recordings == MANY_RECORDINGS then
    warn(state, ("recorded %d times"):format(MANY_RECORDINGS))
  end
end

local function make_room(variants)
  for i = #variants, 1, -1 do
    if i >= KEPT or variants[i]:is_stale() then
      table.remove(variants, i):drop()
    end
  end
end

-- States that take turns each get kernels of their own, rather than take them from each other for ever.
local function donors_for(state, ...)
  local has_come_back, donors = false, {}
  for _, variant in ipairs(state.superseded) do
    has_come_back = has_come_back or variant:fits_lua(...)
  end
  for _, variant in ipairs(state.variants) do
    if not variant.guards or not (has_come_back or variant:fits_lua(...)) then
      donors[#donors + 1] = variant
    end
  end
  return donors
end

local function keep(state, variant, donor)
  if donor then
    state.unused = 0
    count_rerun(state)
  else
    count_recording(state)
  end
  variant.number = variant.donor_number or state.recordings
  table.insert(state.variants, 1, variant)
  if donor and donor.guards then
    table.insert(state.superseded, 1, donor)
    state.superseded[KEPT + 1] = nil
  end
  state.is_worth_recording = state.unused < MANY_RECORDINGS
    and variant:gain() > variant.heap_kb * COLLECTION_SECONDS_PER_KB
end

local function miss(self, ...)
  local state = self.state
  local is_watched, latest = state.pause == 0, state.variants[1]
  state.replays, state.pause = 0, math.max(state.pause - 1, 0)
  if not (is_watched or state.is_worth_recording) then
    count_rerun(state)
    return self.fn(...)
  elseif is_watched and latest then
    state.reason = latest:misfit(...) or state.reason
  end
  make_room(state.variants)
  local variant, donor, results =
    Variant.record(self.fn, is_watched, state.variants, donors_for(state, ...), ...)
  keep(state, variant, donor)
  state.reason = variant.cause or state.reason
  if is_watched and (variant.cause or donor or state.unused >= MANY_RECORDINGS) then
    state.pause, state.next_pause =
      state.next_pause, math.min(math.max(8 * state.next_pause, 8), LONGEST_PAUSE)
  end
  return unpack(results, 1, results.n)
end

---@private
function Compiled:__call(...)
  if must_run_eagerly() then
    return self.fn(...)
  end
  local state = self.state
  local variants = state.variants
  for i = 1, #variants do
    local variant = variants[i]
    local fits, tensors = variant:fits(...)
    if fits then
      if i > 1 then
        table.insert(variants, 1, table.remove(variants, i))
      end
      state.replays = state.replays + 1
      if state.replays == STEADY_REPLAYS then
        state.unused, state.pause, state.next_pause = 0, 0, 0
      end
      if tensors then
        return variant:run(unpack(tensors))
      end
      return variant:run(...)
    end
  end
  return miss(self, ...)
end

---Why each recording was made, and why the function's Lua ran again; then, for the recordings that are kept, the
---planned memory and the kernels with the operators that each one fused.
---@return string
function Compiled:explain(...)
  check.no_more("explain", ...)
  local state = self.state
  local lines = { unpack(state.reasons) }
  if state.reruns > 0 or state.variants[1] and state.variants[1].cause then
    lines[#lines + 1] = ("its Lua runs again because %s (%d calls so far)"):format(state.reason, state.reruns)
  end
  for _, variant in ipairs(state.variants) do
    lines[#lines + 1] = ("\nrecording %d has %s"):format(variant.number, variant:explain())
  end
  return lines[1] and table.concat(lines, "\n") or "nothing is recorded yet: call the function first"
end

---How many times the function has been recorded and compiled.
---@return integer
function Compiled:recording_count(...)
  check.no_more("recording_count", ...)
  return self.state.recordings
end

---@private
function Compiled:__tostring()
  local count = self.state.recordings
  return ("compiled function (recorded %d time%s)"):format(count, count == 1 and "" or "s")
end

---Makes a function, or a module, fast: its kernels are recorded on the first call, fused, and replayed on later
---ones. Its Lua runs again only when something that it reads has changed, or cannot be guarded.
---
---    local norm = ty.compile(function(x) return (x * x):sum():sqrt() end)
---    norm(ty.ones(4))
---@param fn function|table
---@return tycho.Compiled|function
local function compile(fn, ...)
  check.callable("ty.compile: fn", fn)
  check.no_more("ty.compile", ...)
  local state = { variants = {}, superseded = {}, reasons = {}, reason = "the first call", recordings = 0 }
  state.reruns, state.replays, state.unused, state.pause, state.next_pause = 0, 0, 0, 0, 0
  return setmetatable({ fn = fn, state = state }, Compiled)
end

return compile
