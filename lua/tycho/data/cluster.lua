local cluster = {}

---This process's rank and the number of ranks, without loading `ty.dist`: 0 and 1 until that is initialised.
---@return integer rank, integer ranks
function cluster.place()
  local dist = package.loaded["tycho.dist"]
  if dist and dist.is_initialized() then
    return dist.rank(), dist.size()
  end
  return 0, 1
end

return cluster
