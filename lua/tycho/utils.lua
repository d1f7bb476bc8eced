---`ty.utils`: activation checkpointing.
local check = require("tycho.check")
local operators = require("tycho.native").operators
local pack = require("tycho.support.pack")
local ty = require("tycho")

-- Replaces, in place, each tensor in `values` and in its plain tables with what `visit` returns for it.
local function each_tensor(values, visit, seen)
  seen[values] = true
  for key, value in pairs(values) do
    if check.is_tensor(value) then
      values[key] = visit(value)
    elseif type(value) == "table" and not getmetatable(value) and not seen[value] then
      each_tensor(value, visit, seen)
    end
  end
  return values
end

-- They are needed in the backward pass, even if a `ty.scope` ends before it.
local function kept_tensors(values, only_recorded)
  local list = {}
  each_tensor(values, function(x)
    list[#list + 1] = (x.requires_grad or not only_recorded) and ty.keep(x) or nil
    return x
  end, {})
  return list
end

local function run_again(call, outputs)
  local random_now, position = ty.get_rng_state(), operators.tape_position()
  ty.set_rng_state(call.random)
  local results =
    pack(pcall(ty.autocast, call.autocast, ty.enable_grad, call.fn, unpack(call.args, 1, call.args.n)))
  ty.set_rng_state(random_now)
  if not results[1] then
    error(results[2], 0)
  end
  operators.restore_saved(outputs, call.position, kept_tensors(results, true), position)
end

-- The backward pass comes by here just before it needs what the function saved.
local gate = ty.custom_op({
  name = "checkpoint",
  forward = function(ctx, call, ...)
    ctx.call, ctx.outputs = call, { ... }
    ctx:save_for_backward(unpack(kept_tensors(call.args))) -- to notice a change in place
    return ...
  end,
  backward = function(ctx, ...)
    if ctx.call then
      run_again(ctx.call, ctx.outputs)
      ctx.call, ctx.outputs = nil, nil
    end
    return nil, ...
  end,
})

---@class tycho.utils
local utils = {}

---Calls `fn`, but keeps none of its intermediate tensors for the backward pass, which calls it again instead,
---with the same random numbers and autocast mode.
---
---    local y = ty.utils.checkpoint(nn.Sequential(nn.Linear(4, 64), nn.GELU()), ty.randn(2, 4))
---@param fn function|tycho.nn.Module
---@param ... any Arguments for `fn`.
---@return any ...
function utils.checkpoint(fn, ...)
  check.that(
    type(fn) == "function" or ty.nn.Module.is_module(fn),
    "checkpoint: fn",
    "a function or a module",
    fn
  )
  if not ty.is_grad_enabled() then
    return fn(...)
  end
  local call = { fn = fn, args = pack(...), random = ty.get_rng_state(), autocast = ty.autocast_dtype() }
  call.position = operators.tape_position()
  local results = pack(fn(...))
  local outputs = kept_tensors(results, true)
  if #outputs > 0 then
    operators.forget_saved(outputs, call.position)
    local gated = {}
    for i, y in ipairs({ gate(call, unpack(outputs)) }) do
      gated[outputs[i]] = y
    end
    each_tensor(results, function(x)
      return gated[x] or x
    end, {})
  end
  return unpack(results, 1, results.n)
end

return utils
