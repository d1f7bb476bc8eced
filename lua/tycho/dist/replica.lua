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

---@param module tycho.nn.Module
---@param settings string
---@param with_buffers boolean
---@return tycho.dist.Replica
function replica.of(module, settings, with_buffers)
  local members, lines = tree.all(module), { settings }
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
      local format = "DataParallel: the ranks' models differ: rank 0 has %s, but rank %d has %s"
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
