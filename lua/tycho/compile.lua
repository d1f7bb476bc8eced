---`ty.compile`: records a function's kernels once, and replays them on later calls.
local Cache = require("tycho.compile.cache")
local check = require("tycho.check")
local methods = require("tycho.support.methods")
local native = require("tycho.native")

local must_run_eagerly = native.recordings.must_run_eagerly

---A compiled function. Call it as the function itself.
---@class tycho.Compiled
---@field package _compiled any
---@field package _recordings tycho.compile.Cache
---@overload fun(...: any): ...
local Compiled = methods.of("compiled")
Compiled.__index = Compiled

---@private
function Compiled:__call(...)
  if must_run_eagerly() then
    return self._compiled(...)
  end
  return self._recordings:call(self._compiled, ...)
end

---Why each recording was made, and why the function's Lua ran again; then, for the recordings that are kept, the
---planned memory and the kernels with the operators that each one fused.
---@return string
function Compiled:explain(...)
  check.no_more("explain", ...)
  return self._recordings:explain()
end

---How many times the function has been recorded and compiled.
---@return integer
function Compiled:recording_count(...)
  check.no_more("recording_count", ...)
  return self._recordings.recordings
end

---@private
function Compiled:__tostring()
  local count = self._recordings.recordings
  return ("compiled function (recorded %d time%s)"):format(count, count == 1 and "" or "s")
end

---What a worker gets: a function that is compiled there.
---@private
function Compiled:__stand_in()
  local fn, compiled = self._compiled, nil
  return function(...)
    compiled = compiled or require("tycho").compile(fn)
    return compiled(...)
  end
end

---The metatable of a compiled module, which has that module's methods and fields too.
local CompiledModule = {}
for key, member in pairs(Compiled) do
  CompiledModule[key] = member
end

function CompiledModule:__index(key)
  local module = self._compiled
  local member = Compiled[key] or module[key]
  if Compiled[key] or type(member) ~= "function" or rawget(module, key) then
    return member
  end
  local function results(first, ...)
    return rawequal(first, module) and self or first, ...
  end
  return function(object, ...)
    return results(member(rawequal(object, self) and module or object, ...))
  end
end

function CompiledModule:__newindex(key, value)
  self._compiled[key] = value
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
  if getmetatable(fn) == CompiledModule then -- another wrapper would hide the module from its owner
    return fn
  end
  local tree = package.loaded["tycho.nn.tree"]
  local class = tree and tree.is_module(fn) and CompiledModule or Compiled
  return setmetatable({ _compiled = fn, _recordings = Cache.new() }, class)
end

CompiledModule.__compile = compile -- for `model:clone`

return compile
