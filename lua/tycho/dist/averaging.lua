---The exchange of one backward pass. Gradients are averaged in place, a bucket at a time, as they become whole.
---Buckets go in the same order on every rank, whatever order a rank's gradients come in.
local check = require("tycho.check")
local native = require("tycho.native")
local recording = require("tycho.recording")
local replica = require("tycho.dist.replica")
local transfer = require("tycho.dist.transfer")
local ty = require("tycho")
local world = require("tycho.dist.world")

---@class tycho.dist.Bucket
---@field [integer] tycho.nn.Member
---@field missing integer Gradients that have not come yet.
---@field is_sent? boolean

---@class tycho.dist.Averaging
---@field private title string
---@field private options tycho.dist.DataParallelOptions
---@field private own tycho.dist.Replica
---@field private buckets tycho.dist.Bucket[]
---@field private bucket_of table<tycho.Tensor, tycho.dist.Bucket>
---@field private arrived table<tycho.Tensor, true>
---@field private placeholders table<tycho.Tensor, tycho.Tensor> What a parameter without a gradient sends and receives.
---@field private handles table<tycho.Tensor, true> Freed at the end, or they would keep old gradients alive.
---@field private finishes fun()[] One for each bucket that was sent.
---@field private has_begun? boolean
local Averaging = {}
Averaging.__index = Averaging

---The last layers' gradients come first.
---@param parameters tycho.nn.Member[]
---@param options tycho.dist.DataParallelOptions
---@return tycho.dist.Bucket[]
function Averaging.buckets_of(parameters, options)
  local buckets, room = {}, 0
  for i = #parameters, 1, -1 do
    local x = parameters[i].value
    if x.requires_grad then
      local bytes = x:numel() * tonumber((options.exchange_dtype or x.dtype):match("%d+")) / 8
      if bytes > room or #buckets == 0 then
        buckets[#buckets + 1], room = { missing = 0 }, options.bucket_cap_mb * 2 ^ 20
      end
      local bucket = buckets[#buckets]
      bucket[#bucket + 1], bucket.missing, room = parameters[i], bucket.missing + 1, room - bytes
    end
  end
  return buckets
end

---@param title string
---@param own tycho.dist.Replica
---@param options tycho.dist.DataParallelOptions
---@return tycho.dist.Averaging
function Averaging.new(title, own, options)
  local self = {
    title = title,
    own = own,
    options = options,
    bucket_of = {},
    arrived = {},
    placeholders = {},
    finishes = {},
  }
  self.handles = {}
  self.buckets = Averaging.buckets_of(own.parameters, options)
  for _, bucket in ipairs(self.buckets) do
    for _, member in ipairs(bucket) do
      self.bucket_of[member.value] = bucket
    end
  end
  return setmetatable(self, Averaging)
end

---Lets buckets leave from now on.
function Averaging:begin()
  replica.agree(self.own, "the backward pass of " .. self.title)
  self.has_begun = true
end

---@private
function Averaging:send_next()
  local bucket, grads, staged = self.buckets[#self.finishes + 1], {}, {}
  for i, member in ipairs(bucket) do
    local x = member.value
    local grad = x.grad
    if not grad then
      grad = ty.zeros_like(x)
      self.placeholders[x] = grad
    end
    grads[i] = grad:detach()
    staged[i] = transfer.staged(grads[i], x, self.options.exchange_dtype)
    self.handles[grad], self.handles[grads[i]], self.handles[staged[i]] = true, true, true
  end
  bucket.is_sent, world.buckets_sent = true, world.buckets_sent + 1
  table.insert(self.finishes, transfer.start_in_place({ kind = "all_reduce", op = "avg" }, grads, staged))
end

---@param x tycho.Tensor A parameter whose gradient is whole.
function Averaging:arrive(x)
  local bucket = self.bucket_of[x]
  if bucket and bucket.is_sent then
    check.fail(
      "%s: a gradient changed after it was sent; a backward pass must not run inside another",
      self.title
    )
  elseif bucket and not self.arrived[x] then
    self.arrived[x], bucket.missing = true, bucket.missing - 1
  end
  while self.has_begun and (self.buckets[#self.finishes + 1] or {}).missing == 0 do
    self:send_next()
  end
  if #self.finishes > 0 and x.device == "cpu" then
    native.progress_collectives()
  end
end

---For each parameter, "1" if any rank has a gradient for it.
local function used_anywhere(activity, here)
  local all = world.exchange(activity, here)
  return (
    here:gsub("()0", function(at)
      for _, flags in ipairs(all) do
        if flags:byte(at) == ("1"):byte() then
          return "1"
        end
      end
    end)
  )
end

---A parameter that no rank has used keeps having no gradient, as in one process.
---@private
---@return string
function Averaging:find_used()
  local flags, activity, title, used = {}, "the end of the backward pass of " .. self.title, self.title, nil
  for i, member in ipairs(self.own.parameters) do
    flags[i] = (self.placeholders[member.value] and not self.options.zero_unused) and "0" or "1"
  end
  local here = table.concat(flags)
  recording.on_each_call(function()
    local now = used_anywhere(activity, here)
    if now ~= (used or now) then
      check.fail(
        "%s: other ranks now use other parameters than when this step was compiled; pass { zero_unused = true }",
        title
      )
    end
    used = now
  end)
  return used --[[@as string]]
end

---Sends what is left, and waits until every gradient is the average.
function Averaging:finish()
  if not self.has_begun then
    self:begin()
  end
  while #self.finishes < #self.buckets do
    self:send_next()
  end
  world.buckets_sent = 0
  table.insert(self.finishes, replica.start_broadcast(self.own.buffers))
  local used = self:find_used()
  for _, finish in ipairs(self.finishes) do
    finish()
  end
  for i, member in ipairs(self.own.parameters) do
    if self.placeholders[member.value] and used:sub(i, i) == "1" then
      member.value.grad = self.placeholders[member.value]
    end
  end
  for handle in pairs(self.handles) do
    handle:free()
  end
end

---After a failure, the ranks may have sent different numbers of buckets.
function Averaging:abandon()
  if self.has_begun then
    world.abandon("an error in the backward pass of " .. self.title)
  end
end

return Averaging
