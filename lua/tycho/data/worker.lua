---What a loader's thread does.
local batch = require("tycho.data.batch")
local buffer = require("string.buffer")
local errors = require("tycho.support.errors")
local serializer = require("tycho.workers.serializer")

local BATCH = { owner = "data.Loader", name = "batch", remedy = "use workers = 0", modules_by_name = true }

---@param plan tycho.data.Plan
---@return fun(job: string): string, tycho.Tensor[], string?
return function(plan)
  return function(job)
    local asked = buffer.decode(job) --[[@as table]]
    plan.dtypes = asked.dtypes
    local ok, made = errors.catch(batch.make, plan, asked.first, asked.count)
    local bytes, tensors = serializer.pack(ok and made or { caught = made }, BATCH)
    return bytes, tensors, plan.device
  end
end
