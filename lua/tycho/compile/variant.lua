---One recording of a compiled function, with the Lua values that it holds for.
local Watcher = require("tycho.compile.watcher")
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local keep = require("tycho.modes").keep
local native = require("tycho.native")
local outline = require("tycho.compile.outline")
local pack = require("tycho.support.pack")
local recording = require("tycho.recording")

local core, is_tensor, same = native.recordings, check.is_tensor, outline.same

local COMPARED = 8 -- recent recordings, to find the tensors that a new one alone captures

---@class tycho.compile.Variant
---@field core userdata
---@field arguments tycho.compile.Outline
---@field flat_arguments? table<integer|"n", tycho.compile.Outline> By position, when none is a table to take apart.
---@field results tycho.compile.Outline
---@field returns_tensors boolean Whether it returns those alone.
---@field kept_arguments? integer[] The positions of the tensors that the function takes out of the caller's scopes.
---@field kept_results? integer[] The same, with those that it did not make.
---@field guards? tycho.compile.Guards Without them it is not replayed, but can pass its kernels on.
---@field cause? string Why a watched recording has no guards.
---@field keeps_tape boolean Whether its results keep the history that the function gave them.
---@field notes tycho.RecordingNotes
---@field generators userdata[]
---@field donor_number? integer That of the recording whose kernels it took over.
---@field heap_kb number The size of Lua's heap, after the collection that it needed.
---@field gain number Roughly, the seconds that its kernels leave to spare against eager calls.
---@field bytes number Roughly, the memory that it does not share with others.
---@field captured_bytes number Those of the tensors that it was the first to capture.
---@field is_general boolean Whether kernels for its very sizes would be faster.
---@field shapes number The same for calls whose tensors have the same shapes.
---@field replays integer
---@field number integer Counts a function's compilations.
local Variant = {}
Variant.__index = Variant

local function has_metatable(t)
  return not check.is_plain_table(t)
end

-- ---- Recording ----

-- Why the function's arguments and results rule out a replay, if they do.
local function boundary_cause(self, arguments, tensors, watcher)
  for _, is_restored in pairs(self.notes.random_states or {}) do
    if not is_restored then
      return "it reads a generator's state"
    end
  end
  local found = {}
  local is_unchanged = outline.fits(self.arguments, arguments, {}, found)
  for i, x in ipairs(tensors) do
    is_unchanged = is_unchanged and rawequal(x, found[i])
  end
  if not is_unchanged then
    return "it changes a table that it is passed, or is passed one twice"
  elseif core.is_single_use(self.core) then
    return "its backward pass goes into history from before the call"
  end
  local cause = not self.results and "it returns tables too deep, or too many tensors" or nil
  outline.each_whole(self.results or {}, function(value)
    local is_plain = value == nil or type(value) == "string" or type(value) == "boolean" or tonumber(value)
    if found[value] and type(value) == "table" then
      watcher.guards.objects[value] = true -- an argument: a replay needs that very one
    elseif not is_plain and watcher.parent[value] == nil then
      cause = ("it returns a %s that is not the same on each call"):format(type(value))
    end
  end)
  return cause
end

local function add_guards(self, arguments, tensors, watcher)
  local is_argument = {}
  for _, x in ipairs(tensors) do
    is_argument[x] = true
  end
  self.cause = watcher.cause or self.notes.cause or boundary_cause(self, arguments, tensors, watcher)
  if not self.cause then
    self.guards, self.cause = watcher:finish(is_argument)
  end
  if self.guards then
    outline.pin(self.arguments, arguments, self.guards.objects)
  end
end

local function start_watching(self, fn, tensors, watcher)
  local handed = {}
  outline.each_whole(self.arguments, function(value)
    handed[#handed + 1] = value or nil
  end)
  for _, x in ipairs(tensors) do
    handed[#handed + 1] = not core.is_planned(x) and x or nil
  end
  if not (watcher and watcher:resume(self.core, handed)) then
    watcher = Watcher.new(self.core, fn)
  end
  for _, value in ipairs(handed) do
    watcher:discover(value, false, "argument")
  end
  function self.notes.watch(t, name)
    watcher:discover(t, false, name)
    watcher:touch(t, true)
  end
  return watcher
end

local function is_tychos_class(metatable)
  for _, value in next, metatable do
    if type(value) == "function" and check.is_own_source(debug.getinfo(value, "S").source) then
      return true
    end
  end
  return false
end

-- Whether a replay could make a result's table anew. A metatable that the call made may hold its tensors.
local function can_be_remade(t, watcher)
  local metatable = debug.getmetatable(t)
  return watcher.parent[t] == nil
    and (not metatable or watcher.parent[metatable] ~= nil or is_tychos_class(metatable))
end

local function positions_where(is_wanted, tensors)
  local positions = {}
  for i, x in ipairs(tensors) do
    positions[#positions + 1] = is_wanted(x) and i or nil
  end
  return positions[1] and positions
end

-- A replay's results are new handles, which the caller's `ty.scope` would free.
local function note_kept(self, kept, tensors, returned, watcher)
  self.kept_arguments = positions_where(function(x)
    return kept[x]
  end, tensors)
  for _, x in ipairs(tensors) do
    kept[x] = true
  end
  self.kept_results = positions_where(function(x)
    return kept[x] or watcher.parent[x] ~= nil
  end, returned)
end

-- Returns the function's results, and the tensors among them.
local function run_recorded(self, fn, plan, arguments, tensors)
  local watcher, passed = plan.is_watched and start_watching(self, fn, tensors, plan.watcher), {}
  plan.watcher = nil
  outline.fits(self.arguments, arguments, {}, passed)
  local kept = setmetatable({}, { __mode = "k" })
  recording.notes, self.notes.kept = self.notes, kept
  local outcome = watcher and watcher:call(errors.carry, fn, unpack(arguments, 1, arguments.n))
    or pack(core.call_watched(nil, errors.carry, fn, unpack(arguments, 1, arguments.n)))
  for _, ending in ipairs(self.notes.endings or {}) do
    ending(outcome[1])
  end
  recording.notes, self.notes.watch, self.notes.kept = nil, nil, nil
  if not outcome[1] and tostring(outcome[2].value):find("attempt to yield") then
    check.fail("a compiled function cannot yield; yield between its calls")
  elseif not outcome[1] then
    error(outcome[2], 0)
  end
  local results, returned = pack(unpack(outcome, 2, outcome.n)), {}
  local is_outlined, form = pcall(outline.of, results, function(t)
    local is_whole = passed[t] or watcher and not can_be_remade(t, watcher)
    passed[t] = true -- or one that comes twice would be made twice
    return is_whole
  end, returned)
  self.results, self.returns_tensors = is_outlined and form or nil, #returned == results.n
  for i = 1, results.n do
    self.returns_tensors = self.returns_tensors
      and is_tensor(results[i])
      and rawequal(returned[i], results[i])
  end
  if watcher then
    add_guards(self, arguments, tensors, watcher)
    note_kept(self, kept, tensors, returned, watcher)
    plan.watcher = self.guards and watcher.finished and watcher or nil
  end
  return results, returned
end

-- While the function runs, the very handles that it was passed stand for proxies, so that it can use them as keys.
-- Returns handles of the true arguments, and then what `errors.catch` does.
local function trace(self, fn, plan, arguments, tensors)
  local proxies, keepers, originals = { core.start(unpack(tensors)) }, {}, {}
  self.core = table.remove(proxies, 1)
  for i, x in ipairs(tensors) do
    if not keepers[x] then
      keepers[x] = proxies[i]
      core.exchange(x, proxies[i])
    end
  end
  local ok, results, returned = errors.catch(run_recorded, self, fn, plan, arguments, tensors)
  recording.notes = nil
  local stopped, message = pcall(core.stop, self.core, self.guards ~= nil, unpack(ok and returned or {}))
  self.keeps_tape = stopped and message
  if self.keeps_tape and self.guards then
    self.guards, self.cause =
      nil, "its results' history has a hook, a custom operator, a checkpoint or a grad"
  end
  for x, keeper in pairs(keepers) do
    if not native.is_freed(x) then
      core.exchange(x, keeper)
    end
  end
  for i, x in ipairs(tensors) do
    originals[i] = native.is_freed(x) and keepers[x] or x
  end
  if ok and not stopped then
    return originals, false, message
  end
  return originals, ok, results, returned
end

local function cores_of(variants)
  local cores = {}
  for i, variant in ipairs(variants) do
    cores[i] = variant.core
  end
  return cores
end

local function finish(self, plan, donors, has_only_planned)
  local others = plan.others
  -- What survives has escaped from the function, and must get its values.
  if not (plan.sizes_vary and has_only_planned and core.sweep(self.core)) then
    collectgarbage()
  end
  self.heap_kb = collectgarbage("count")
  local ok, outcome = pcall(core.finish, self.core, plan.sizes_vary, cores_of(others), cores_of(donors))
  local donor = ok and donors[outcome]
  self.donor_number = donor and donor.number or nil
  for i = #others, 1, -1 do
    local other = others[i]
    local only_made_state = self.guards and not other.guards and not other.donor_number
    if rawequal(other, donor) or only_made_state then
      table.remove(others, i):drop()
    end
  end
  if not ok then
    error(outcome, 0)
  end
  local recent = cores_of({ unpack(others, 1, math.min(#others, COMPARED)) })
  self.gain, self.bytes, self.is_general, self.captured_bytes = core.weigh(self.core, recent)
  return donor
end

-- The handles of results let go of their tensors, and with them of the tape, and then get those of the call.
local function run_first(self, arguments, returned, plan, donors)
  local is_planned, has_only_planned = {}, true
  for _, x in ipairs(returned) do
    is_planned[x] = is_planned[x] or core.is_planned(x) and not (self.keeps_tape and x.requires_grad)
    if is_planned[x] then
      x:free()
    end
    has_only_planned = has_only_planned and is_planned[x]
  end
  local donor, others = finish(self, plan, donors, has_only_planned), plan.others
  if not pcall(core.allocate, self.core) then
    while others[1] do
      table.remove(others):drop()
    end
    core.allocate(self.core)
  end
  for i, made in ipairs({ core.call(self.core, unpack(arguments)) }) do
    if is_planned[returned[i]] and native.is_freed(returned[i]) then
      core.exchange(returned[i], made)
    end
  end
  return donor
end

---@class tycho.compile.Plan
---@field is_watched boolean Whether to make guards.
---@field watcher? tycho.compile.Watcher One to resume; afterwards, one that the next call can resume.
---@field sizes_vary boolean Whether to prefer kernels that serve other shapes too.
---@field others tycho.compile.Variant[] Those that are given up are removed: all of them, if memory is short.
---@field donors tycho.compile.Variant[] Those among them whose kernels it may take over.

---Records `fn` and runs it once. After an error, what was recorded until then has run, as it would eagerly.
---@param fn any
---@param plan tycho.compile.Plan
---@param ... any
---@return tycho.compile.Variant
---@return tycho.compile.Variant? donor
---@return { n: integer, [integer]: any } results
function Variant.record(fn, plan, ...)
  local self = setmetatable({ notes = { effects = {}, guards = {} }, generators = {}, replays = 0 }, Variant)
  local arguments, tensors = pack(...), {}
  self.arguments, self.flat_arguments = outline.of(arguments, has_metatable, tensors), {}
  for i, key in ipairs(self.arguments.keys) do
    local form = self.arguments.parts[i]
    self.flat_arguments = not form.keys and self.flat_arguments or nil
    if self.flat_arguments then
      self.flat_arguments[key] = form
    end
  end
  for generator in pairs(recording.generators) do
    self.generators[#self.generators + 1] = generator
  end
  local originals, ok, results, returned = trace(self, fn, plan, arguments, tensors)
  local ran, outcome =
    pcall(run_first, self, originals, ok and returned or {}, plan, ok and plan.donors or {})
  if not (ok and ran) then
    self:drop()
    errors.rethrow(ok and { value = outcome } or results)
  end
  self.results = self.guards and self.results
  return self, outcome or nil, results
end

-- ---- Replaying ----

local function failed_guard(self)
  local guards = self.notes.guards
  for i = 1, #guards do
    if not same(guards[i].read(), guards[i].value) then
      return guards[i]
    end
  end
end

local NIL = {}

local function fits_flat(forms, objects, i, value, ...)
  return i > forms.n.value
    or outline.fits(forms[i] or NIL, value, objects) and fits_flat(forms, objects, i + 1, ...)
end

local function tensors_in(self, ...)
  local found = {}
  return outline.fits(self.arguments, pack(...), self.guards and self.guards.objects or NIL, found) and found
end

---Whether the Lua values that it depends on are as they were. It may have been dropped.
---@param ... any
---@return boolean
function Variant:fits_lua(...)
  return self.guards ~= nil and tensors_in(self, ...) and self.guards:hold() and not failed_guard(self)
end

---Whether the recording holds for these arguments. Unless they are flat, their tensors come second.
---@param ... any
---@return boolean
---@return tycho.Tensor[]?
function Variant:fits(...)
  local flat, guards = self.flat_arguments, self.guards
  if not guards then
    return false
  elseif flat then
    local fits = select("#", ...) == flat.n.value and fits_flat(flat, guards.objects, 1, ...)
    return fits and core.fits(self.core, ...) and guards:hold() and not failed_guard(self)
  end
  local tensors = tensors_in(self, ...)
  local fits = tensors and core.fits(self.core, unpack(tensors))
  return fits and guards:hold() and not failed_guard(self), tensors or nil
end

local function keep_at(positions, ...)
  local tensors = {}
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    tensors[#tensors + 1] = is_tensor(value) and value or nil
  end
  for _, i in ipairs(positions) do
    keep(tensors[i])
  end
end

local function results_of(self, ...)
  if self.kept_results then
    keep_at(self.kept_results, ...)
  end
  if self.returns_tensors then
    return ...
  end
  local results = outline.fill(self.results, { ... }, 0)
  return unpack(results, 1, results.n)
end

---Replays. Call it straight after `fits`, with the arguments or the tensors that `fits` gave.
---@param ... any
---@return any ...
function Variant:run(...)
  local effects = self.notes.effects
  for i = 1, #effects do
    recording.outside(effects[i])
  end
  if self.kept_arguments then
    keep_at(self.kept_arguments, ...)
  end
  return results_of(self, core.call(self.core, ...))
end

local function argument_change(self, ...)
  local before = {}
  for i, key in ipairs(self.arguments.keys) do
    before[key] = self.arguments.parts[i]
  end
  for i = 1, math.max(select("#", ...), before.n.value) do
    local form, value = before[i] or NIL, (select(i, ...))
    if not outline.fits(form, value, self.guards and self.guards.objects or NIL, {}) then
      if form.is_tensor and is_tensor(value) then
        local format = value.requires_grad
            and value.is_leaf
            and "argument %d is another tensor that collects a gradient"
          or "argument %d is, or was, a tensor that the function also finds elsewhere"
        return format:format(i)
      elseif form.keys and type(value) == "table" then
        return ("the table in argument %d changed"):format(i)
      elseif type(form.value) == "table" and type(value) == "table" then
        return ("argument %d is another object"):format(i)
      end
      local was = form.is_tensor and "a tensor" or form.keys and "a table" or check.describe(form.value)
      return ("argument %d changed from %s to %s"):format(i, was, check.describe(value))
    end
  end
  return "the arguments changed"
end

---Why the recording does not hold for these arguments, if that is known.
---@param ... any
---@return string?
function Variant:misfit(...)
  local tensors, guard = tensors_in(self, ...), failed_guard(self)
  if self.cause then
    return self.cause
  elseif not tensors then
    return argument_change(self, ...)
  end
  return core.misfit(self.core, unpack(tensors))
    or self.guards and self.guards:change()
    or guard and guard.name .. " changed"
end

---Whether it holds memory that a tensor has since given up.
---@return boolean
function Variant:is_stale()
  return core.is_stale(self.core)
end

---@return string
function Variant:explain()
  return core.explain(self.core)
end

---Frees its memory at once.
function Variant:drop()
  core.drop(self.core)
end

return Variant
