---The Lua side of a loader's thread; lua/binding/loading.c calls it.
local batch = require("tycho.data.batch")
local buffer = require("string.buffer")
local serializer = require("tycho.data.serializer")

---@param setup string Two module paths, each ended by a zero byte, then the packed plan.
---@param tensors tycho.Tensor[]
---@return fun(job: string): string, tycho.Tensor[], string?
return function(setup, tensors)
  local plan = serializer.unpack(setup:sub(setup:match("^%Z*%z%Z*%z()")), tensors)
  local names
  return function(job)
    local asked = buffer.decode(job) --[[@as table]]
    plan.dtypes = asked.dtypes
    local values = batch.make(plan, asked.first, asked.count)
    names = names or serializer.name_modules()
    local bytes, made = serializer.pack(values, "batch", names)
    return bytes, made, plan.device
  end
end
