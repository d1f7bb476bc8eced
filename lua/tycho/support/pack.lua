---The values as a list, with their number in `n`, so that nils among them survive. LuaJIT has no `table.pack`.
---@param ... any
---@return { n: integer, [integer]: any }
return function(...)
  return { n = select("#", ...), ... }
end
