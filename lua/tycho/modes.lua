---The modes that users set: gradients, autocast and scopes.
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local modes = require("tycho.support.modes")
local native = require("tycho.native")

local ty = {}

local GRAD, AUTOCAST, SCOPE, current, with =
  modes.GRAD, modes.AUTOCAST, modes.SCOPE, modes.current, modes.with

---Calls `fn` without recording gradients and returns its results.
---
---    ty.no_grad(function() return ty.ones(2) * 2 end)
---@param fn function|table
---@param ... any Arguments for `fn`.
---@return any ...
function ty.no_grad(fn, ...)
  return with("no_grad", GRAD, false, fn, ...)
end

---Calls `fn` with gradients recorded, even inside `ty.no_grad`.
---
---    ty.no_grad(ty.enable_grad, model, ty.ones(2)).requires_grad
---@param fn function
---@param ... any Arguments for `fn`.
---@return any ...
function ty.enable_grad(fn, ...)
  return with("enable_grad", GRAD, true, fn, ...)
end

---Whether operators record gradients here.
---
---    ty.no_grad(ty.is_grad_enabled)
---@return boolean
function ty.is_grad_enabled(...)
  check.no_more("is_grad_enabled", ...)
  return current(GRAD)
end

---Calls `fn` with matmuls, convolutions and attention in half precision. `false` turns that off.
---
---    ty.autocast("bfloat16", nn.Linear(4, 2), ty.randn(3, 4))
---@param dtype "bfloat16"|"float16"|false|nil
---@param fn function|tycho.nn.Module
---@param ... any Arguments for `fn`.
---@return any ...
function ty.autocast(dtype, fn, ...)
  if dtype then
    check.one_of("autocast: dtype", dtype, { "bfloat16", "float16" })
  end
  return with("autocast", AUTOCAST, dtype or false, fn, ...)
end

---The dtype of the enclosing `ty.autocast`, or nil.
---
---    ty.autocast("bfloat16", ty.autocast_dtype)
---@return string?
function ty.autocast_dtype(...)
  check.no_more("autocast_dtype", ...)
  return current(AUTOCAST) or nil
end

---Lets a tensor outlive every enclosing `ty.scope`.
---
---    ty.scope(function() history[#history + 1] = ty.keep(model(x):mean()) end)
---@param x tycho.Tensor
---@return tycho.Tensor x
function ty.keep(x, ...)
  check.no_more("keep", ...)
  check.tensor("keep: x", x)
  local scope, recording = current(SCOPE), package.loaded["tycho.recording"]
  if recording and recording.notes and recording.notes.kept then
    recording.notes.kept[x] = true
  end
  while scope do
    scope[x] = nil
    scope = getmetatable(scope).outer
  end
  return x
end

---Moves the tensors that `value` leads to from `scope` to the one around it.
local function hand_out(value, scope, seen)
  if scope[value] then
    local outer = getmetatable(scope).outer or {}
    scope[value], outer[value] = nil, true
  elseif type(value) == "table" and not seen[value] then
    seen[value] = true
    for key, item in next, value do
      hand_out(key, scope, seen)
      hand_out(item, scope, seen)
    end
  elseif type(value) == "userdata" and not check.is_tensor(value) then
    hand_out(require("tycho.support.class").fields(value), scope, seen)
  end
end

local function close_scope(scope, ...)
  hand_out({ ... }, scope, {})
  for x in pairs(scope) do
    native.free_if_temporary(x)
  end
  return errors.pass(...)
end

---Calls `fn`, then frees the tensors that it made. Those that it returns, also inside tables, survive; so do
---parameters, buffers, gradients, optimiser state and whatever went through `ty.keep`. Never required.
---
---    ty.scope(function() return ty.randn(1000, 1000):exp():mean() end)
---@param fn function|false `false`, then a function, runs that one outside every scope.
---@param ... any Arguments for `fn`.
---@return any ...
function ty.scope(fn, ...)
  if fn == false then
    return with("scope", SCOPE, false, ...)
  end
  local scope = setmetatable({}, { __mode = "k", outer = current(SCOPE) })
  return close_scope(scope, errors.catch(with, "scope", SCOPE, scope, fn, ...))
end

return ty
