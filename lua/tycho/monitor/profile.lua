---Runs a function and records each kernel's time and memory. Call the function once before, so that
---compiling and first-use costs stay out.
---
---    local profile = ty.profile(step, x, y)
---    print(profile)
---    print(profile:table({ by = "line" }))
---    profile:save_trace("step.json")
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local methods = require("tycho.support.methods")
local modes = require("tycho.support.modes")
local native = require("tycho.native")
local text = require("tycho.support.text")
local timer = require("tycho.monitor.timer")

---@class tycho.ProfileEvent One kernel. Times are seconds since the profile began.
---@field operator string Followed by " backward" for its gradient.
---@field kernel string
---@field line string The user's "file:line"; for a gradient, that of the forward call.
---@field device string
---@field start number
---@field seconds number
---@field allocated number Bytes taken since the kernel before.
---@field live number Bytes held on the device after it.

---@class tycho.Profile
---@field events tycho.ProfileEvent[]
---@field seconds number The whole call, Lua and waiting included.
local Profile = methods.of("profile")
Profile.__index = Profile

---@class tycho.ProfileRow
---@field name string
---@field device string
---@field calls integer Kernels run.
---@field seconds number
---@field allocated number
---@field peak number The most bytes that were live after one of these kernels.

---Totals for each operator, kernel or line on each device, slowest first.
---@param by? "operator"|"kernel"|"line"
---@return tycho.ProfileRow[]
function Profile:rows(by)
  by = by or "operator"
  check.one_of("profile: by", by, { "operator", "kernel", "line" })
  local rows, known = {}, {}
  for _, event in ipairs(self.events) do
    local key = event.device .. " " .. event[by]
    local row = known[key]
    if not row then
      row = { name = event[by], device = event.device, calls = 0, seconds = 0, allocated = 0, peak = 0 }
      rows[#rows + 1], known[key] = row, row
    end
    row.calls, row.seconds = row.calls + 1, row.seconds + event.seconds
    row.allocated, row.peak = row.allocated + event.allocated, math.max(row.peak, event.live)
  end
  table.sort(rows, function(a, b)
    return a.seconds > b.seconds
  end)
  return rows
end

local read_table = check.signature("profile:table", "by? * limit?", { by = "operator", limit = 20 })

---The totals as text, which is also what printing a profile shows.
---@param options? { by?: "operator"|"kernel"|"line", limit?: integer } The slowest 20 operators if absent.
---@return string
function Profile:table(options)
  local args = read_table(options)
  check.positive_integer("profile:table: limit", args.limit)
  local rows, total = self:rows(args.by), 0
  for _, row in ipairs(rows) do
    total = total + row.seconds
  end
  local lines = { { args.by, "device", "kernels", "time", "share", "allocated", "peak live" } }
  for i = 1, math.min(#rows, args.limit) do
    local row = rows[i]
    lines[i + 1] = {
      text.printable(row.name),
      row.device,
      tostring(row.calls),
      timer.format(row.seconds),
      ("%.1f%%"):format(total > 0 and 100 * row.seconds / total or 0),
      text.bytes(row.allocated),
      text.bytes(row.peak),
    }
  end
  local hidden = #rows > args.limit and ("; %d more rows"):format(#rows - args.limit) or ""
  local footer = "\n%d kernels took %s of the call's %s%s"
  return text.columns(lines, "llrrrrr")
    .. footer:format(#self.events, timer.format(total), timer.format(self.seconds), hidden)
end

---@return string
function Profile:__tostring()
  return self:table()
end

---Writes a trace in Chrome's JSON format, which Perfetto opens: a track of kernels and a counter of memory
---for each device.
---@param path string
function Profile:save_trace(path)
  local json = require("cjson")
  local lines, tracks, ends, count = {}, {}, {}, 0
  local function add(event)
    lines[#lines + 1] = json.encode(event)
  end
  for _, event in ipairs(self.events) do
    local device = event.device
    if not tracks[device] then
      count = count + 1
      tracks[device], ends[device] = count, 0
      add({ ph = "M", name = "process_name", pid = count, args = { name = device } })
    end
    -- Viewers drop slices that overlap, as rounding can make them.
    local start = math.max(math.floor(event.start * 1e9), ends[device])
    ends[device] = start + math.floor(event.seconds * 1e9) + 1
    local args = { kernel = event.kernel, line = event.line, allocated = event.allocated }
    local track, length = tracks[device], (ends[device] - 1 - start) / 1000
    add({
      ph = "X",
      name = event.operator,
      pid = track,
      tid = track,
      ts = start / 1000,
      dur = length,
      args = args,
    })
    add({ ph = "C", name = "memory", pid = track, ts = start / 1000, args = { bytes = event.live } })
  end
  require("tycho.files.output").write(path, { '{"traceEvents": [\n', table.concat(lines, ",\n"), "\n]}\n" })
end

---@param watch tycho.Timer
---@param profile any The binding's.
---@param ok boolean
---@param ... any
---@return tycho.Profile
---@return any ...
local function finish(watch, profile, ok, ...)
  local waited, seconds = errors.catch(watch.stop, watch)
  local events = profile:take_events()
  errors.pass(ok, ...)
  errors.pass(waited, seconds)
  return setmetatable({ events = events, seconds = seconds }, Profile), ...
end

---@param fn function
---@param ... any Passed to `fn`.
---@return tycho.Profile profile
---@return any ... What `fn` returned.
return function(fn, ...)
  check.callable("ty.profile: fn", fn)
  if modes.current(modes.PROFILE) then
    check.fail("ty.profile: a profile is already being taken")
  end
  local watch, profile = timer.new(), native.new_profile()
  return finish(watch, profile, errors.catch(modes.with, "ty.profile", modes.PROFILE, profile, fn, ...))
end
