---`nn.init`: ways to fill a weight. Each works in place, outside the tape, and returns its tensor.
local check = require("tycho.check")
local recording = require("tycho.recording")
local shards = require("tycho.support.shards")
local ty = require("tycho")

---@class tycho.nn.init
local init = {}

local gains = { sigmoid = 1, linear = 1, tanh = 5 / 3, relu = math.sqrt(2), selu = 0.75 }
for rank = 1, 3 do
  gains[("conv%dd"):format(rank)], gains[("conv_transpose%dd"):format(rank)] = 1, 1
end

---The factor on a weight's spread that makes up for the activation after it.
---
---    nn.init.calculate_gain("leaky_relu", 0.2)
---@param nonlinearity string
---@param slope? number Of "leaky_relu"; 0.01 if absent.
---@return number
function init.calculate_gain(nonlinearity, slope)
  if nonlinearity == "leaky_relu" then
    check.type("nn.init: the slope", slope or 0, "number")
    return math.sqrt(2 / (1 + (slope or 0.01) ^ 2))
  end
  local wanted = '"linear", "conv2d" or the like, "sigmoid", "tanh", "relu", "leaky_relu" or "selu"'
  check.that(gains[nonlinearity], "nn.init: nonlinearity", wanted, nonlinearity)
  return gains[nonlinearity]
end

local function fans(x)
  local shape, window = x.shape, 1
  check.that(#shape >= 2, "nn.init: the weight", "a tensor of 2 or more dimensions", x)
  for d = 3, #shape do
    window = window * shape[d]
  end
  return math.max(shape[2] * window, 1), math.max(shape[1] * window, 1)
end

local function xavier_std(x, args)
  local fan_in, fan_out = fans(x)
  return args.gain * math.sqrt(2 / (fan_in + fan_out))
end

local function kaiming_std(x, args)
  check.one_of("nn.init: mode", args.mode, { "fan_in", "fan_out" })
  local fan_in, fan_out = fans(x)
  return init.calculate_gain(args.nonlinearity, args.a)
    / math.sqrt(args.mode == "fan_in" and fan_in or fan_out)
end

local function initializer(name, signature, defaults, fill)
  local read = check.signature("nn.init." .. name, "tensor " .. signature, defaults)
  return function(...)
    local args = read(...)
    check.tensor(("nn.init.%s: tensor"):format(name), args.tensor)
    for key, default in pairs(defaults) do
      check.type(("nn.init.%s: %s"):format(name, key), args[key], type(default))
    end
    local whole = shards.wholes[args.tensor] or args.tensor -- a part has other fans, and would repeat on each rank
    fill(whole:detach(), args, { generator = args.generator })
    return args.tensor
  end
end

local function uniform_with(std_of)
  return function(x, args, options)
    local bound = math.sqrt(3) * std_of(x, args)
    x:uniform_(-bound, bound, options)
  end
end

local function normal_with(std_of)
  return function(x, args, options)
    x:normal_(0, std_of(x, args), options)
  end
end

-- Inverts the normal distribution over the part of it that lies in [a, b].
local function fill_truncated(x, args, options)
  check.that(args.a < args.b, "nn.init.trunc_normal_: b", "above a", args.b)
  check.that(args.std > 0, "nn.init.trunc_normal_: std", "above 0", args.std)
  local width = args.std * math.sqrt(2)
  local ends = recording.outside(function()
    return ((ty.tensor({ args.a, args.b }, { dtype = "float64" }) - args.mean) / width):erf():totable()
  end)
  local draws = ty.empty(x.shape, { dtype = "float64", device = x.device })
    :uniform_(ends[1], ends[2], options)
  x:copy_(draws:erfinv_():mul_(width):add_(args.mean):clamp_(args.a, args.b))
end

-- Gram-Schmidt on Gaussian rows. Projecting twice keeps them orthogonal to rounding error.
local function fill_orthogonal(x, args, options)
  fans(x)
  if x:numel() == 0 then
    return
  end
  local rows, columns = #x, x:numel() / #x
  local shape = { math.min(rows, columns), math.max(rows, columns) }
  local basis = ty.empty(shape, { dtype = "float64", device = x.device }):normal_(0, 1, options)
  for i = 1, shape[1] do
    local row = basis:narrow(1, i, 1)
    for _ = 1, i > 1 and 2 or 0 do
      local done = basis:narrow(1, 1, i - 1)
      row:sub_(row:matmul(done:t()):matmul(done))
    end
    row:div_((row * row):sum():sqrt())
  end
  x:copy_(((rows > columns and basis:t() or basis) * args.gain):reshape(x.shape))
end

local kaiming = { a = 0, mode = "fan_in", nonlinearity = "leaky_relu" }

---Sets every element to `val`.
---
---    nn.init.constant_(nn.Linear(4, 2).weight, 0.5)
---@type fun(tensor: tycho.Tensor, val: number): tycho.Tensor
init.constant_ = initializer("constant_", "val", {}, function(x, args)
  x:fill_(args.val)
end)

---Sets every element to 0.
---
---    nn.init.zeros_(nn.Linear(4, 2).weight)
---@type fun(tensor: tycho.Tensor): tycho.Tensor
init.zeros_ = initializer("zeros_", "", {}, function(x)
  x:fill_(0)
end)

---Sets every element to 1.
---
---    nn.init.ones_(nn.Linear(4, 2).weight)
---@type fun(tensor: tycho.Tensor): tycho.Tensor
init.ones_ = initializer("ones_", "", {}, function(x)
  x:fill_(1)
end)

---Uniform draws from `a` to `b`.
---
---    nn.init.uniform_(nn.Linear(4, 2).weight)
---@type fun(tensor: tycho.Tensor, a?: number|table, b?: number, options?: table): tycho.Tensor
init.uniform_ = initializer("uniform_", "a? b? generator?", { a = 0, b = 1 }, function(x, args, options)
  x:uniform_(args.a, args.b, options)
end)

---Normal draws.
---
---    nn.init.normal_(nn.Linear(4, 2).weight, 0, 0.02)
---@type fun(tensor: tycho.Tensor, mean?: number|table, std?: number, options?: table): tycho.Tensor
init.normal_ = initializer(
  "normal_",
  "mean? std? generator?",
  { mean = 0, std = 1 },
  function(x, args, options)
    x:normal_(args.mean, args.std, options)
  end
)

---Normal draws that lie between `a` and `b` (-2 and 2, whatever `std` is).
---
---    nn.init.trunc_normal_(nn.Linear(4, 2).weight, { std = 0.02 })
---@type fun(tensor: tycho.Tensor, mean?: number|table, std?: number, a?: number, b?: number): tycho.Tensor
init.trunc_normal_ = initializer(
  "trunc_normal_",
  "mean? std? a? b? generator?",
  { mean = 0, std = 1, a = -2, b = 2 },
  fill_truncated
)

---Uniform draws of variance `gain ^ 2 * 2 / (fan_in + fan_out)`.
---
---    nn.init.xavier_uniform_(nn.Linear(4, 2).weight)
---@type fun(tensor: tycho.Tensor, gain?: number|table): tycho.Tensor
init.xavier_uniform_ =
  initializer("xavier_uniform_", "gain? generator?", { gain = 1 }, uniform_with(xavier_std))

---Normal draws of variance `gain ^ 2 * 2 / (fan_in + fan_out)`.
---
---    nn.init.xavier_normal_(nn.Linear(4, 2).weight)
---@type fun(tensor: tycho.Tensor, gain?: number|table): tycho.Tensor
init.xavier_normal_ = initializer("xavier_normal_", "gain? generator?", { gain = 1 }, normal_with(xavier_std))

---Uniform draws of variance `calculate_gain(nonlinearity, a) ^ 2 / fan`.
---
---    nn.init.kaiming_uniform_(nn.Linear(4, 2).weight)
---@type fun(tensor: tycho.Tensor, a?: number|table, mode?: string, nonlinearity?: string): tycho.Tensor
init.kaiming_uniform_ =
  initializer("kaiming_uniform_", "a? mode? nonlinearity? generator?", kaiming, uniform_with(kaiming_std))

---Normal draws of variance `calculate_gain(nonlinearity, a) ^ 2 / fan`.
---
---    nn.init.kaiming_normal_(nn.Linear(4, 2).weight)
---@type fun(tensor: tycho.Tensor, a?: number|table, mode?: string, nonlinearity?: string): tycho.Tensor
init.kaiming_normal_ =
  initializer("kaiming_normal_", "a? mode? nonlinearity? generator?", kaiming, normal_with(kaiming_std))

---Orthonormal rows, or columns if there are fewer of those. Dimensions after the first count as one.
---
---    nn.init.orthogonal_(nn.Linear(4, 2).weight)
---@type fun(tensor: tycho.Tensor, gain?: number|table): tycho.Tensor
init.orthogonal_ = initializer("orthogonal_", "gain? generator?", { gain = 1 }, fill_orthogonal)

return init
