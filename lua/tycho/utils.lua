---`ty.utils`: activation checkpointing.
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local modes = require("tycho.support.modes")
local native = require("tycho.native")

local function finish(region, ...)
  region:close()
  return errors.pass(...)
end

---@class tycho.utils
local utils = {}

---Calls `fn`, but keeps none of its intermediate tensors for the backward pass, which runs the same kernels again
---instead. The Lua of `fn` runs once, and its buffers change once.
---
---    local y = ty.utils.checkpoint(nn.Sequential(nn.Linear(4, 64), nn.GELU()), ty.randn(2, 4))
---@param fn function|tycho.nn.Module
---@param ... any Arguments for `fn`.
---@return any ...
function utils.checkpoint(fn, ...)
  check.callable("checkpoint: fn", fn)
  if not modes.current(modes.GRAD) then
    return fn(...)
  end
  local region = native.open_region()
  return finish(region, errors.catch(modes.with, "checkpoint", modes.CHECKPOINT, region, fn, ...))
end

return utils
