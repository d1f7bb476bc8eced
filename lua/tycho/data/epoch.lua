local class = require("tycho.support.class")
local errors = require("tycho.support.errors")
local native = require("tycho.native")
local open_feed = require("tycho.data.feeds")
local ty = require("tycho")

---One pass of a loader over its samples.
---@class tycho.data.Epoch
---@field position integer How many places are behind, on all ranks together.
---@field total integer
---@field is_over? boolean Whether its loop has ended.
---@field private loader tycho.data.Loader
---@field private plan tycho.data.Plan
---@field private step integer
---@field private feed? tycho.data.Feed
---@field private asked integer
---@field private ahead? { ok: boolean, result: any }
---@overload fun(loader: tycho.data.Loader, plan: tycho.data.Plan, position: integer): tycho.data.Epoch
local Epoch = class()

---@param loader tycho.data.Loader
---@param plan tycho.data.Plan
---@param position integer
function Epoch:init(loader, plan, position)
  self.loader, self.plan, self.position = loader, plan, position
  self.total, self.step = #plan.order, loader.batch_size * loader.world_size
end

---The position after the batch that follows `position`. A tail with fewer samples than there are ranks joins
---the batch before it, so that all ranks take equally many steps and no sample is lost.
---@private
---@param position integer
---@return integer
function Epoch:after(position)
  local left = self.total - position - self.step
  return (left < 0 or left < self.loader.world_size and not self.loader.drop_last) and self.total
    or position + self.step
end

---This rank's share of the batch after `position`: the first place and the count, or nothing at the end.
---@param position integer
---@return integer?, integer?
function Epoch:span(position)
  local loader, size = self.loader, self:after(position) - position
  if size <= 0 or (loader.drop_last and size < self.step) then
    return nil
  end
  local share, extra = math.floor(size / loader.world_size), size % loader.world_size
  local count = share + (loader.rank < extra and 1 or 0)
  if count > 0 then
    return position + loader.rank * share + math.min(loader.rank, extra) + 1, count
  end
end

---Starts the feed, if it is not running, and keeps it `prefetch_factor` batches a worker ahead.
function Epoch:fill()
  if self.feed and self.feed.is_parents and self.feed.is_parents() then
    self:stop()
  end
  if not self.feed then
    self.feed, self.asked = open_feed(self.plan, self.loader.workers), self.position
  end
  local horizon = self.position + (self.loader.workers * self.loader.prefetch_factor + 1) * self.step
  while self.asked <= horizon and self:span(self.asked) do
    self.feed.ask(self:span(self.asked))
    self.asked = self:after(self.asked)
  end
end

---@private
---@param position integer
---@return { ok: boolean, result: any }?
function Epoch:take(position)
  if self:span(position) then
    local ok, result = errors.catch(ty.scope, false, self.feed.take, self:span(position))
    return { ok = ok, result = result }
  end
end

---The next batch. After an error or `stop`, another call goes on from the same place.
---@return tycho.data.Batch?
function Epoch:next()
  if not self:span(self.position) then
    return nil
  end
  self:fill()
  local taken = self.ahead or assert(self:take(self.position))
  if not taken.ok then
    self:stop()
    errors.rethrow(taken.result)
  end
  local device = self.plan.device
  if device and device ~= "cpu" then
    native.finish_uploads(device)
    self.ahead = self:take(self:after(self.position)) -- its copy runs while the caller computes on this one
  end
  self.position = self:after(self.position)
  if not self:span(self.position) then
    self:stop()
  end
  return taken.result
end

function Epoch:stop()
  if self.feed then
    self.feed.stop()
  end
  self.feed, self.ahead = nil, nil
end

return Epoch
