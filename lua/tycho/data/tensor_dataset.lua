local Dataset = require("tycho.data.dataset")
local check = require("tycho.check")
local class = require("tycho.support.class")

---Samples that are the rows of tensors: sample i is row i of each. A loader gathers whole batches from it.
---
---    local set = data.TensorDataset(images, labels)
---@class tycho.data.TensorDataset: tycho.data.Dataset
---@field tensors tycho.Tensor[]
---@overload fun(...: tycho.Tensor): tycho.data.TensorDataset
local TensorDataset = class(Dataset)

---@param ... tycho.Tensor With equal first sizes.
function TensorDataset:init(...)
  self.tensors = { ... }
  for i = 1, math.max(select("#", ...), 1) do
    local x, name = self.tensors[i], "data.TensorDataset: argument " .. i
    check.that(check.is_tensor(x) and x:dim() > 0, name, "a tensor with a row for each sample", x)
    if #x ~= #self.tensors[1] then
      check.fail("%s has %d rows, but the first has %d", name, #x, #self.tensors[1])
    end
  end
end

---@return integer
function TensorDataset:size()
  return #self.tensors[1]
end

---@param i integer
---@return tycho.Tensor ...
function TensorDataset:get(i)
  self:check_position(i)
  local rows = {}
  for k, x in ipairs(self.tensors) do
    rows[k] = x[i]
  end
  return unpack(rows)
end

return TensorDataset
