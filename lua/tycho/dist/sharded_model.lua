local Shard = require("tycho.dist.shard")
local backward_pass = require("tycho.support.backward_pass")
local recording = require("tycho.recording")
local replica = require("tycho.dist.replica")
local shards = require("tycho.support.shards")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

---A wrapped model, as its weights know it. They hold this, so it must not keep the module alive.
---@class tycho.dist.ShardedModel
---@field number integer The same on every rank.
---@field title string
---@field options tycho.dist.DataParallelOptions
---@field private weak { module?: tycho.nn.Module }
local ShardedModel = {}
ShardedModel.__index = ShardedModel

---@type table<integer, tycho.dist.ShardedModel>
ShardedModel.by_number = setmetatable({}, { __mode = "v" })

local count = 0

---@param module tycho.nn.Module
---@param title string
---@param options tycho.dist.DataParallelOptions
---@return tycho.dist.ShardedModel
function ShardedModel.new(module, title, options)
  count = count + 1
  local weak = setmetatable({ module = module }, { __mode = "v" })
  local self = setmetatable({ number = count, title = title, options = options, weak = weak }, ShardedModel)
  ShardedModel.by_number[count], recording.self_guarded[self] = self, true
  rawset(module, "_watcher", self)
  return self
end

---Its members, which are listed once in a backward pass.
---@private
---@param pass table
---@return tycho.nn.Member[]
function ShardedModel:members_in(pass)
  pass[self] = pass[self] or self.weak.module and tree.all(self.weak.module) or {}
  return pass[self]
end

---Fails if the model has gained a parameter that would be trained on each rank apart.
function ShardedModel:check()
  local pass = backward_pass.running()
  for _, member in ipairs(pass and not pass[self] and self:members_in(pass) or {}) do
    if member.kind == "parameter" and not shards.of[member.value] then
      replica.require_wrapped(self.title, member, not Shard.can_hold(member.value))
    end
  end
end

---For a change that freezes all that was wrapped, after which a backward pass may touch none of that.
function ShardedModel:refuse_new_parameters()
  local function check_latest()
    local module = self.weak.module
    return module and rawget(module, "_watcher"):check()
  end
  for _, x in ipairs(self.weak.module and self.weak.module:parameters() or {}) do
    if not shards.layout(x) then
      replica.on_gradient(x, check_latest)
    end
  end
end

---What follows the exchange of gradients, on every rank.
---@param pass table
function ShardedModel:finish_pass(pass)
  local members, options = self:members_in(pass), self.options
  for _, member in ipairs(options.zero_unused and tree.distinct(members, "parameter") or {}) do
    local shard = shards.of[member.value]
    if shard and shard.part.requires_grad and not shard.part.grad then
      shard:add_gradient(ty.zeros_like(shard.memory))
    end
  end
  local buffers = options.broadcast_buffers and tree.distinct(members, "buffer") or {}
  if buffers[1] then
    local own = replica.of(buffers, options)
    replica.agree(own, "the end of the backward pass of " .. self.title)
    replica.start_broadcast(own.buffers)()
  end
end

return ShardedModel
