---Seeds and generators. One generator serves every device, and gives the same draws on each.
local check = require("tycho.check")
local methods = require("tycho.support.methods")
local native = require("tycho.native")
local recording = require("tycho.recording")

local ty = {}

-- Replays go on from wherever a generator stands, so a compiled function cannot put it anywhere new.
local function refuse_while_recording()
  if recording.active() then
    check.fail(
      "a generator cannot be made, seeded or restored inside a compiled function; do that before the call"
    )
  end
end

local function seed_with(generator, seed)
  refuse_while_recording()
  native.seed(generator, seed)
end

local function get_state(generator)
  local state, notes = native.get_random_state(generator), recording.notes
  if notes then
    notes.random_states = notes.random_states or {}
    notes.random_states[state] = notes.random_states[state] or false
  end
  return state
end

local function set_state(generator, state)
  local read = recording.notes and recording.notes.random_states
  if read and read[state] ~= nil then
    read[state] = true
  else
    refuse_while_recording()
  end
  native.set_random_state(generator, state)
end

---A stream of random numbers, for the `generator` option of random operators.
---@class tycho.Generator
local Generator = methods.of("generator")
native.generator_metatable.__index = Generator

---Starts the stream again from a seed.
---@param seed integer
---@return tycho.Generator self
function Generator:manual_seed(seed, ...)
  check.no_more("manual_seed", ...)
  seed_with(self, seed)
  return self
end

---The latest seed.
---@return integer
function Generator:initial_seed(...)
  check.no_more("initial_seed", ...)
  return native.seed(self)
end

---The stream's position, as a string that `ty.save` takes.
---@return string
function Generator:get_state(...)
  check.no_more("get_state", ...)
  return get_state(self)
end

---Returns the stream to a position.
---@param state string From `get_state`.
---@return tycho.Generator self
function Generator:set_state(state, ...)
  check.no_more("set_state", ...)
  set_state(self, state)
  return self
end

local read_generator = check.signature("Generator", "seed?", { seed = 0 })

---A generator of its own.
---
---    ty.rand({ 3 }, { generator = ty.Generator(7) })
---@param seed? integer 0 by default.
---@return tycho.Generator
function ty.Generator(seed, ...)
  local generator = native.new_generator():manual_seed(read_generator(seed, ...).seed)
  recording.generators[generator] = true
  return generator
end

---Seeds the default generator, which otherwise starts differently in each run.
---
---    ty.manual_seed(1)
---@param seed integer
function ty.manual_seed(seed, ...)
  check.no_more("manual_seed", ...)
  seed_with(nil, seed)
end

---The default generator's seed.
---
---    ty.initial_seed()
---@return integer
function ty.initial_seed(...)
  check.no_more("initial_seed", ...)
  return native.seed(nil)
end

---The default generator's position, as a string that `ty.save` takes.
---
---    local state = ty.get_rng_state()
---@return string
function ty.get_rng_state(...)
  check.no_more("get_rng_state", ...)
  return get_state(nil)
end

---Returns the default generator to a position.
---
---    ty.set_rng_state(ty.get_rng_state())
---@param state string From `ty.get_rng_state`.
function ty.set_rng_state(state, ...)
  check.no_more("set_rng_state", ...)
  set_state(nil, state)
end

return ty
