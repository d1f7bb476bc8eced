---`ty.compile`: records a function's kernels once, and replays them on later calls.
local Reach = require("tycho.compile.reach")
local Variant = require("tycho.compile.variant")
local check = require("tycho.check")
local native = require("tycho.native")

local must_run_eagerly = native.recordings.must_run_eagerly

local KEPT = 8 -- recordings of one function
local WARN_AT = 12
local REASONS_KEPT = 20

---A compiled function. Call it as the function itself.
---@class tycho.Compiled
---@field package fn any
---@field package variants tycho.compile.Variant[] The most recently used comes first.
---@field package recordings integer
---@field package reasons string[]
---@overload fun(...: any): ...
local Compiled = {}
Compiled.__index = Compiled

local remedies = {
  { "^inside the function", "return the new value, or write it into a tensor with :copy_" },
  { "^tensor argument.* changed from", "pad the inputs to a few fixed shapes" },
  { "collects a gradient", "pass it with :detach(), and call :requires_grad_() inside" },
  { "overlaps", "pass a :clone() of it" },
  { "is another tensor", "pass it as an argument, or write into it with :copy_" },
  { "is another [ft]", "make it once, before the loop" },
  { "other data", "write into it with :copy_" },
  { "", "pass what changes as a tensor, and keep what the function does not need out of its reach" },
}

local function warn(reason)
  for _, remedy in ipairs(remedies) do
    if reason:find(remedy[1]) then
      local format =
        "%sty.compile: recorded %d times, which is slow; the last time because %s. To avoid that, %s"
      return require("tycho.monitor.logging")
        .channel("tycho")
        :warning(format, check.user_line(), WARN_AT, reason, remedy[2])
    end
  end
end

local function make_room(variants)
  for i = #variants, 1, -1 do
    if i >= KEPT or variants[i]:is_stale() then
      table.remove(variants, i):drop()
    end
  end
end

local function keep(self, reason, variant, ...)
  self.recordings = self.recordings + 1
  variant.number = self.recordings
  table.insert(self.variants, 1, variant)
  table.insert(self.reasons, ("recording %d: %s"):format(variant.number, reason))
  if #self.reasons > REASONS_KEPT then
    table.remove(self.reasons, 1)
  end
  if self.recordings == WARN_AT then
    warn(reason)
  end
  return ...
end

local function record(self, ...)
  local latest = self.variants[1]
  local reason = latest and latest:misfit(...) or "the first call"
  make_room(self.variants)
  return keep(self, reason, Variant.record(self.fn, self.variants, ...))
end

---@private
function Compiled:__call(...)
  if must_run_eagerly() then
    return self.fn(...)
  end
  local variants = self.variants
  for i = 1, #variants do
    local variant = variants[i]
    local fits, tensors = variant:fits(...)
    if fits then
      if i > 1 then
        table.insert(variants, 1, table.remove(variants, i))
      end
      if tensors then
        return variant:run(unpack(tensors))
      end
      return variant:run(...)
    end
  end
  return record(self, ...)
end

---Why each recording was made; then, for those that are kept, the planned memory and the kernels with the
---operators that each one fused.
---@return string
function Compiled:explain(...)
  check.no_more("explain", ...)
  local lines = { unpack(self.reasons) }
  for _, variant in ipairs(self.variants) do
    lines[#lines + 1] = ("\nrecording %d has %s"):format(variant.number, variant:explain())
  end
  return lines[1] and table.concat(lines, "\n") or "nothing is recorded yet: call the function first"
end

---How many times the function has been recorded.
---@return integer
function Compiled:recording_count(...)
  check.no_more("recording_count", ...)
  return self.recordings
end

---@private
function Compiled:__tostring()
  return ("compiled function (recorded %d time%s)"):format(
    self.recordings,
    self.recordings == 1 and "" or "s"
  )
end

---Makes a function, or a module, fast: its kernels are recorded on the first call, fused, and replayed on later
---ones. Its Lua runs only while it is recorded.
---
---    local norm = ty.compile(function(x) return (x * x):sum():sqrt() end)
---    norm(ty.ones(4))
---@param fn function|table
---@return tycho.Compiled|function
local function compile(fn, ...)
  check.callable("ty.compile: fn", fn)
  check.no_more("ty.compile", ...)
  local step = setmetatable({ fn = fn, variants = {}, recordings = 0, reasons = {} }, Compiled)
  Reach.compiled[step] = true
  return step
end

return compile
