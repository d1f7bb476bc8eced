---How Tycho's stateful objects (optimisers, schedules, scalers) stay right inside `ty.compile`.
---A recorded function's Lua runs once; these calls say what must still happen on every later call.
local errors = require("tycho.support.errors")
local modes = require("tycho.modes")
local native = require("tycho.native")

local recording = {}

---@class tycho.RecordingNotes
---@field is_export? boolean
---@field effects fun()[]
---@field guards { read: (fun(): any), value: any, name: string }[]
---@field random_states? table<string, boolean> Those that the function read, and whether it returned to each.
---@field kept? table<tycho.Tensor, true> What went through `ty.keep`.
---@field watch? fun(t: table, name: string)
---@field endings? fun(succeeded: boolean)[]
---@field is_never_eager? boolean
---@field cause? string Why the function cannot be replayed.

---The notes of the recording in progress. Only `ty.compile` sets it.
---@type tycho.RecordingNotes?
recording.notes = nil

---Objects whose methods declare what they depend on and change, through the calls below. `ty.compile` guards
---only the fields that the user's own code names.
---@type table<table, true>
recording.self_guarded = setmetatable({}, { __mode = "k" })

---Every live generator. A recording holds their addresses, so it keeps them alive.
---@type table<userdata, true>
recording.generators = setmetatable({}, { __mode = "k" })

---The hooks on each leaf's gradient, held weakly, where `ty.compile` can see them change.
---@type table<tycho.Tensor, table<table, function>>
recording.gradient_hooks = setmetatable({}, { __mode = "k" })

---@return boolean
function recording.active()
  return recording.notes ~= nil
end

---Whether the trace is for an ONNX file, which must take the same steps at every size.
---@return boolean
function recording.is_export()
  return recording.notes ~= nil and recording.notes.is_export == true
end

local function resume(notes, recorder, ...)
  recording.notes = notes
  native.recordings.swap_recorder(recorder)
  return errors.pass(...)
end

---Runs `fn` for real even during a recording, and outside any `ty.scope`, to make state on first use. It must
---not read a tensor that the recording made or wrote.
---@param fn function
---@param ... any
---@return any ...
function recording.outside(fn, ...)
  local notes = recording.notes
  if not notes then
    return modes.scope(false, fn, ...)
  end
  recording.notes = nil
  local recorder = native.recordings.swap_recorder(nil)
  return resume(notes, recorder, errors.catch(modes.scope, false, fn, ...))
end

---Runs `fn` now and, if this is a recording, again on each later call. A call's effects all run, in order,
---before any of its kernels: so two effects that upload values need two tensors.
---@param fn fun()
function recording.on_each_call(fn)
  local notes = recording.notes
  if notes then
    notes.effects[#notes.effects + 1] = fn
  end
  recording.outside(fn)
end

---Makes the recording in progress, if any, valid only while `read` returns what it returns now.
---@param name string What changed, for `explain`.
---@param read fun(): any
function recording.guard(name, read)
  local notes = recording.notes
  if notes then
    notes.guards[#notes.guards + 1] = { name = name, read = read, value = read() }
  end
end

---Shows `ty.compile` a table from before the call that only Tycho's own code can reach, and is about to hand out.
---@param t table
---@param name string For `explain`.
function recording.watch(t, name)
  local notes = recording.notes
  if notes and notes.watch then
    recording.outside(notes.watch, t, name)
  end
end

---Makes a function that calls `fn`, and first has `t` watched. A recording that made `t` itself does not watch it: it
---would take the call's own closures and tensors in there for ones that every call must have.
---@param t table
---@param name string
---@param fn function
---@return function
function recording.watching(t, name, fn)
  local made_in = recording.notes
  return function(...)
    if recording.notes ~= made_in then
      recording.watch(t, name)
    end
    return fn(...)
  end
end

---Makes the Lua of the function that is being recorded, if any, run on every call.
---@param name string What it called, which reads or changes state that has no guard.
function recording.forbid_replay(name)
  local notes = recording.notes
  if notes then
    notes.cause = notes.cause or "it calls " .. name
  end
end

---Has `fn` called, and recorded, when the function that is being recorded has returned or failed.
---@param fn fun(succeeded: boolean)
function recording.at_end(fn)
  local notes = assert(recording.notes)
  notes.endings = notes.endings or {}
  table.insert(notes.endings, fn)
end

---Makes every call of the function that is being recorded, if any, run its effects before its kernels. One rank could
---otherwise wait in a collective while another waits in a later effect.
function recording.forbid_eager()
  if recording.notes then
    recording.notes.is_never_eager = true
  end
end

return recording
