---`F.batch_norm`, with statistics that are taken over the batches of all ranks.
local check = require("tycho.check")
local F = require("tycho.nn.functional")
local job = require("tycho.support.job")
local ty = require("tycho")

-- Each rank's loss depends on the sum, so its gradient is a sum too.
local sum_over_ranks
sum_over_ranks = ty.custom_op({
  name = "SyncBatchNorm",
  forward = function(_, x)
    return job.sum_(x:clone())
  end,
  backward = function(_, grad)
    return sum_over_ranks(grad)
  end,
})

local function as_column(x, like)
  local shape = {}
  for d = 1, like:dim() do
    shape[d] = d == 2 and #x or 1
  end
  return x:view(shape)
end

local function other_dims(x)
  local dims = { 1 }
  for d = 3, x:dim() do
    dims[#dims + 1] = d
  end
  return dims
end

-- Each channel's mean, and its sum of squares around that. It saves no float32 copy of a half-precision input.
local own_moments = ty.custom_op({
  name = "SyncBatchNorm",
  forward = function(context, x)
    local wide, count = x.dtype == "float64" and x or x:float(), x:numel() / x:size(2)
    local mean = wide:sum(other_dims(x)) / math.max(count, 1)
    context:save_for_backward(x, mean)
    return mean, count > 0 and wide:var(other_dims(x), { correction = 0 }) * count or ty.zeros_like(mean)
  end,
  backward = function(context, d_mean, d_squares)
    local x, mean = unpack(context.saved_tensors)
    local count = math.max(x:numel() / x:size(2), 1)
    return (x - as_column(mean, x)) * as_column(2 * d_squares, x) + as_column(d_mean / count, x)
  end,
})

---The ranks' moments are joined by Chan's formula, which loses nothing to a mean that is far from 0.
local function moments(x)
  local mean, squares = own_moments(x)
  local own = ty.stack({ mean, squares, ty.full_like(mean, x:numel() / x:size(2)) })
  local rows = own:unsqueeze(1):pad({ 0, 0, 0, 0, job.rank(), job.size() - job.rank() - 1 })
  local all = sum_over_ranks(rows)
  local means, all_squares, counts = all:select(2, 1), all:select(2, 2), all:select(2, 3):detach()
  local count = counts:sum(1)
  mean = (means * counts):sum(1) / count:clamp({ min = 1 })
  return mean, (all_squares + counts * (means - mean):square()):sum(1), count
end

---@param x tycho.Tensor
---@param running_mean? tycho.Tensor
---@param running_var? tycho.Tensor
---@param weight? tycho.Tensor
---@param bias? tycho.Tensor
---@param momentum number|tycho.Tensor
---@param eps number
---@return tycho.Tensor
return function(x, running_mean, running_var, weight, bias, momentum, eps)
  local channels = #(running_mean or weight or x:movedim(2, 1))
  if x:size(2) ~= channels or not x:is_floating_point() then
    check.fail("input must be floats with %d channels, got %s", channels, check.describe(x))
  end
  local mean, squares, count = moments(x)
  if running_mean and running_var then
    local share = count:gt(1):to(mean.dtype) * momentum -- one value says nothing of the variance
    running_mean:add_(share * (mean:detach() - running_mean))
    running_var:add_(share * (squares:detach() / (count - 1):clamp({ min = 1 }) - running_var))
  end
  return F.batch_norm(x, mean, squares / count:clamp({ min = 1 }), weight, bias, false, 0, eps)
end
