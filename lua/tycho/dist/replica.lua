---One rank's copy of a model: its tensors, and the check that all ranks' copies are alike.
local bit = require("bit")
local check = require("tycho.check")
local native = require("tycho.native")
local recording = require("tycho.recording")
local transfer = require("tycho.dist.transfer")
local tree = require("tycho.nn.tree")
local world = require("tycho.dist.world")

local replica = {}

---@class tycho.dist.Replica
---@field parameters tycho.nn.Member[]
---@field buffers tycho.nn.Member[]
---@field description string A line for each tensor, with all that must be the same on every rank.

---@param members tycho.nn.Member[] Of a model.
---@param options tycho.dist.DataParallelOptions
---@param with_buffers? boolean Even if the options do not ask for them.
---@return tycho.dist.Replica
function replica.of(members, options, with_buffers)
  local settings = ("bucket_cap_mb = %g, exchange_dtype = %s, broadcast_buffers = %s, zero_unused = %s"):format(
    options.bucket_cap_mb,
    options.exchange_dtype,
    options.broadcast_buffers,
    options.zero_unused
  )
  with_buffers = with_buffers or options.broadcast_buffers
  local lines = { settings }
  local parameters, buffers =
    tree.distinct(members, "parameter"), with_buffers and tree.distinct(members, "buffer") or {}
  for _, list in ipairs({ parameters, buffers }) do
    for _, member in ipairs(list) do
      local x = member.value
      lines[#lines + 1] = ("%s, a %s%s %s on %s in memory order [%s]"):format(
        member.name,
        member.kind == "parameter" and not x.requires_grad and "frozen " or "",
        member.kind,
        check.describe(x),
        x.device == "cpu" and "cpu" or "cuda",
        (native.dimension_order(x))
      )
    end
  end
  return { parameters = parameters, buffers = buffers, description = table.concat(lines, "\n") .. "\n" }
end

local function digest(text)
  local first, second = 0, 0
  for i = 1, #text do
    first = bit.tobit(first * 31 + text:byte(i))
    second = bit.tobit(bit.rol(second, 7) + first)
  end
  return bit.tohex(first) .. bit.tohex(second)
end

local function fail_with_difference(description, rank)
  local descriptions = world.exchange("a comparison of models", description)
  local next_theirs = descriptions[rank + 1]:gmatch("[^\n]*\n")
  for line in (descriptions[1] .. "nothing more\n"):gmatch("[^\n]*\n") do
    local theirs = next_theirs() or "nothing more\n"
    if theirs ~= line then
      local format = "ty.dist: the ranks' models differ: rank 0 has %s, but rank %d has %s"
      check.fail(format, line:sub(1, -2), rank, theirs:sub(1, -2))
    end
  end
end

---Fails on every rank unless all are at `activity`, with the same model. A compiled function checks on each call.
---@param own tycho.dist.Replica
---@param activity string
function replica.agree(own, activity)
  local description = own.description
  local short = digest(description)
  recording.on_each_call(function()
    local all = world.exchange(activity, short)
    for i = 2, #all do
      if all[i] ~= all[1] then
        fail_with_difference(description, i - 1)
      end
    end
  end)
end

---@param title string
---@param member tycho.nn.Member A parameter.
---@param is_wrapped any Whether its gradient is exchanged.
function replica.require_wrapped(title, member, is_wrapped)
  if member.value.requires_grad and not is_wrapped then
    check.fail("%s: %s was added after the model was wrapped; wrap it again", title, member.name)
  end
end

---Calls `hook` when a parameter's gradient is whole. A frozen one gets it too, since it may be thawed.
---@param x tycho.Tensor
---@param hook fun(x: tycho.Tensor)
---@return { remove: fun() }? handle Nothing unless it can have a gradient.
function replica.on_gradient(x, hook)
  if not (x:is_floating_point() or x:is_complex()) then
    return nil
  end
  local required = x.requires_grad
  local handle = x:requires_grad_():register_post_accumulate_grad_hook(hook)
  x.requires_grad = required
  return handle
end

---Starts to give every rank the values that rank 0 has.
---@param members tycho.nn.Member[]
---@return fun() finish
function replica.start_broadcast(members)
  local tensors, staged = {}, {}
  for i, member in ipairs(members) do
    tensors[i] = member.value:detach()
    staged[i] = transfer.staged(tensors[i], tensors[i])
  end
  return transfer.start_in_place({ kind = "broadcast", src = 0 }, tensors, staged)
end

return replica
