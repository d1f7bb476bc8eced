---This process's place among those of `ty.dist`. It does not load `ty.dist`.
local job = {}

---@return any dist Nothing until `ty.dist.init` has run.
local function running()
  local dist = package.loaded["tycho.dist"]
  return type(dist) == "table" and dist.is_initialized() and dist or nil
end

---@return integer rank 0 for a process that runs alone.
function job.rank()
  local dist = running()
  return dist and dist.rank() or 0
end

---@return integer ranks 1 for a process that runs alone.
function job.size()
  local dist = running()
  return dist and dist.size() or 1
end

---The mean over all ranks, each of which must call it.
---@param number number
---@return number
function job.mean(number)
  local dist = running()
  return dist and dist.size() > 1 and dist.all_reduce(number, "avg") or number
end

---Each rank's value, on every rank. No rank goes on before all have come.
---@param value any
---@return any[]
function job.all_gather(value)
  local dist = running()
  return dist and dist.size() > 1 and dist.all_gather(value) or { value }
end

---All ranks' tensors, joined along the first dimension.
---@param x tycho.Tensor
---@return tycho.Tensor
function job.concatenate(x)
  local dist = running()
  return dist and dist.all_gather(x) or x
end

---Replaces `x` with its sum over all ranks.
---@param x tycho.Tensor
---@return tycho.Tensor x
function job.sum_(x)
  local dist = running()
  return dist and dist.all_reduce(x) or x
end

return job
