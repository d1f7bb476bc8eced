---Arithmetic on shapes, which are lists of sizes.
local check = require("tycho.check")

local shapes = {}

---@param shape integer[]
---@return string
function shapes.format(shape)
  return "[" .. table.concat(shape, ", ") .. "]"
end

---@param name string
---@param shape any
---@return integer[]
function shapes.checked(name, shape)
  check.list(name, shape)
  for _, size in ipairs(shape) do
    check.natural("each size of " .. name, size)
  end
  return { unpack(shape) }
end

---@param ... integer[]
---@return integer[]
function shapes.joined(...)
  local shape = {}
  for _, part in ipairs({ ... }) do
    for _, size in ipairs(part) do
      shape[#shape + 1] = size
    end
  end
  return shape
end

---@param shape integer[]
---@param count integer
---@return integer[] first
---@return integer[] last The last `count` sizes.
function shapes.split(shape, count)
  return { unpack(shape, 1, #shape - count) }, { unpack(shape, math.max(#shape - count + 1, 1)) }
end

---@param shape integer[]
---@return integer
function shapes.product(shape)
  local product = 1
  for _, size in ipairs(shape) do
    product = product * size
  end
  return product
end

---@param owner string
---@param a integer[]
---@param b integer[]
---@return integer[]
function shapes.broadcast(owner, a, b)
  local shape, rank = {}, math.max(#a, #b)
  for i = 1, rank do
    local own, other = a[i + #a - rank] or 1, b[i + #b - rank] or 1
    if own ~= other and own ~= 1 and other ~= 1 then
      check.fail("%s: the shapes %s and %s do not broadcast", owner, shapes.format(a), shapes.format(b))
    end
    shape[i] = own == 1 and other or own
  end
  return shape
end

---`x` itself if it has that shape, so that a parameter stays one through `model:to` and `model:clone`.
---@param x tycho.Tensor
---@param shape integer[]
---@return tycho.Tensor
function shapes.expanded(x, shape)
  return shapes.format(x.shape) == shapes.format(shape) and x or x:expand(shape)
end

---@param x tycho.Tensor
---@param count integer
---@return tycho.Tensor sum Over the last `count` dimensions.
function shapes.sum_last(x, count)
  local dims = {}
  for i = 1, count do
    dims[i] = -i
  end
  return count > 0 and x:sum(dims) or x
end

return shapes
