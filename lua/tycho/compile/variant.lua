---One recording of a compiled function, with the Lua values that it holds for.
local Reach = require("tycho.compile.reach")
local check = require("tycho.check")
local native = require("tycho.native")
local outline = require("tycho.compile.outline")
local pack = require("tycho.support.pack")
local recording = require("tycho.recording")

local core, is_tensor, same = native.recordings, check.is_tensor, outline.same

---@class tycho.compile.Variant
---@field core userdata
---@field arguments tycho.compile.Outline
---@field results tycho.compile.Outline
---@field flat_arguments? tycho.compile.Outline[] By position, when none is a table to take apart.
---@field returns_tensors boolean Whether it returns those alone.
---@field reach tycho.compile.Reach
---@field notes tycho.RecordingNotes
---@field generators userdata[]
---@field rebound? string What the function assigned to. A replay would not, so there is none.
---@field number integer Counts a step's recordings.
local Variant = {}
Variant.__index = Variant

local function has_metatable(t)
  return getmetatable(t) ~= nil
end

local function refuse_math_random()
  check.fail(
    "math.random would be drawn once, while the compiled function is recorded; use ty.rand or ty.randint, "
      .. "or pass the number as a tensor"
  )
end

local function run_recorded(self, fn, arguments)
  local random = math.random
  self.reach:substitute(random, refuse_math_random)
  recording.notes = self.notes
  rawset(math, "random", refuse_math_random)
  local results = pack(core.call_unbroken(fn, unpack(arguments, 1, arguments.n)))
  rawset(math, "random", random)
  recording.notes = nil
  self.reach:substitute(refuse_math_random, random)
  if results[1] then
    return pack(unpack(results, 2, results.n))
  elseif type(results[2]) == "string" and results[2]:find("attempt to yield") then
    check.fail("a compiled function cannot yield; yield between its calls")
  end
  error(results[2], 0)
end

local function outline_results(self, results, tensors)
  local seen = self.reach.seen
  self.results = outline.of(results, function(t)
    return seen[t] ~= nil
  end, tensors)
  outline.each_whole(self.results, function(value)
    if type(value) == "function" and not seen[value] then
      check.fail(
        "a compiled function cannot return a function that it made; return tensors, or tables of them"
      )
    end
  end)
  self.returns_tensors = #tensors == results.n
  for i = 1, results.n do
    self.returns_tensors = self.returns_tensors and is_tensor(results[i]) and rawequal(tensors[i], results[i])
  end
end

local function refuse_changed_tables(form, arguments, stand_ins)
  local tensors = {}
  local unchanged = outline.fits(form, arguments, tensors)
  for i, x in ipairs(stand_ins) do
    unchanged = unchanged and x == tensors[i]
  end
  if not unchanged then
    check.fail("a compiled function changed a table that it was passed; return the new values, or use :copy_")
  end
end

-- Everything that holds the function's temporaries ends with this call.
local function take_notes(self, fn, stand_ins)
  for _, x in ipairs(self.reach.tensors) do
    if not native.is_freed(x) then
      core.watch(self.core, x)
    end
  end
  local arguments, tensors = outline.fill(self.arguments, stand_ins, 0), {}
  local results = run_recorded(self, fn, arguments)
  refuse_changed_tables(self.arguments, arguments, stand_ins)
  outline_results(self, results, tensors)
  local change = self.reach:settle()
  if change then
    check.fail(
      "%s inside a compiled function, whose Lua runs only while it is recorded; change it between calls, "
        .. "or keep it in a tensor",
      change
    )
  end
  self.rebound = self.reach:change()
  return tensors
end

local function trace(self, fn, tensors)
  local stand_ins = { core.start(unpack(tensors)) }
  self.core = table.remove(stand_ins, 1)
  local ok, outcome = pcall(take_notes, self, fn, stand_ins)
  local stopped, message = pcall(core.stop, self.core, unpack(ok and outcome or {}))
  if not ok then
    return false, outcome
  end
  return stopped, message
end

local function run_first(self, tensors, others)
  collectgarbage() -- what survives has escaped from the function, and must get its values
  core.finish(self.core)
  if not pcall(core.allocate, self.core) then
    while others[1] do
      table.remove(others):drop()
    end
    core.allocate(self.core)
  end
  return self:results_of(core.call(self.core, unpack(tensors)))
end

local function conclude(self, ok, ...)
  if not ok then
    self:drop()
    error((...), 0)
  end
  return self, ...
end

---Records `fn` and runs it once. After an error, what was recorded until then has run, as it would eagerly.
---@param fn any
---@param others tycho.compile.Variant[] Given up if memory is short.
---@param ... any
---@return tycho.compile.Variant
---@return any ... The function's results.
function Variant.record(fn, others, ...)
  local self, tensors = setmetatable({ notes = { effects = {}, guards = {} }, generators = {} }, Variant), {}
  self.arguments = outline.of(pack(...), has_metatable, tensors)
  self.flat_arguments = {}
  for i = 1, select("#", ...) do
    local form = outline.of(select(i, ...), has_metatable, {})
    self.flat_arguments = not form.keys and self.flat_arguments or nil
    if self.flat_arguments then
      self.flat_arguments[i] = form
    end
  end
  self.reach = Reach.new(fn, self.arguments, tensors)
  for generator in pairs(recording.generators) do
    self.generators[#self.generators + 1] = generator
  end
  local ok, message = trace(self, fn, tensors)
  if not ok then
    pcall(run_first, self, tensors, others)
    return conclude(self, false, message)
  end
  return conclude(self, pcall(run_first, self, tensors, others))
end

---@param ... tycho.Tensor
---@return any ...
function Variant:results_of(...)
  if self.returns_tensors then
    return ...
  end
  local results = outline.fill(self.results, { ... }, 0)
  return unpack(results, 1, results.n)
end

local function failed_guard(self)
  local guards = self.notes.guards
  for i = 1, #guards do
    if not same(guards[i].read(), guards[i].value) then
      return guards[i]
    end
  end
end

local function fits_flat(forms, i, value, ...)
  local form = forms[i]
  if not form then
    return true
  elseif form.is_tensor then
    return is_tensor(value) and fits_flat(forms, i + 1, ...)
  end
  return same(form.value, value) and fits_flat(forms, i + 1, ...)
end

local function tensors_in(self, ...)
  local tensors = {}
  return outline.fits(self.arguments, pack(...), tensors) and tensors
end

---Whether the recording holds for these arguments. Unless they are flat, their tensors come second.
---@param ... any
---@return boolean
---@return tycho.Tensor[]?
function Variant:fits(...)
  local flat = self.flat_arguments
  if self.rebound then
    return false
  elseif flat then
    local fits = select("#", ...) == #flat and fits_flat(flat, 1, ...) and core.fits(self.core, ...)
    return fits and self.reach:is_unchanged() and not failed_guard(self)
  end
  local tensors = tensors_in(self, ...)
  local fits = tensors and core.fits(self.core, unpack(tensors))
  return fits and self.reach:is_unchanged() and not failed_guard(self), tensors or nil
end

---Replays. Call it straight after `fits`, with the arguments or the tensors that `fits` gave.
---@param ... any
---@return any ...
function Variant:run(...)
  local effects = self.notes.effects
  for i = 1, #effects do
    recording.outside(effects[i])
  end
  return self:results_of(core.call(self.core, ...))
end

local function argument_change(self, ...)
  local before = {}
  for i, key in ipairs(self.arguments.keys) do
    before[key] = self.arguments.parts[i]
  end
  for i = 1, math.max(select("#", ...), before.n.value) do
    local form, value = before[i] or {}, (select(i, ...))
    if not outline.fits(form, value, {}) then
      local was = form.is_tensor and "a tensor" or form.keys and "a table" or check.describe(form.value)
      local is_other_table = form.keys and type(value) == "table"
      return is_other_table and ("the table in argument %d changed"):format(i)
        or ("argument %d changed from %s to %s"):format(i, was, check.describe(value))
    end
  end
  return "the number of arguments changed"
end

---Why the recording does not hold for these arguments.
---@param ... any
---@return string
function Variant:misfit(...)
  local tensors, guard = tensors_in(self, ...), failed_guard(self)
  if self.rebound then
    return "inside the function, " .. self.rebound
  elseif not tensors then
    return argument_change(self, ...)
  end
  return core.misfit(self.core, unpack(tensors))
    or self.reach:change()
    or (guard and guard.name or "something") .. " changed"
end

---@return boolean
function Variant:is_stale()
  return self.rebound ~= nil or core.is_stale(self.core)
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
