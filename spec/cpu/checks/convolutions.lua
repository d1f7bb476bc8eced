local support = require("spec.cpu.checks.support")
local ty = require("tycho")

local F = ty.nn.functional

-- Pairs each result's position with each tap and the input's position under it, in one channel.
local function list_contacts(case, result_size)
  local contacts = { { 0, 0, 0 } }
  for d, size in ipairs(case.size) do
    local longer = {}
    for _, outer in ipairs(contacts) do
      for at = 0, result_size[d] - 1 do
        for tap = 0, case.window[d] - 1 do
          local under = at * case.stride[d] + tap * case.dilation[d] - case.padding[d]
          if under >= 0 and under < size then
            longer[#longer + 1] =
              { outer[1] * result_size[d] + at, outer[2] * case.window[d] + tap, outer[3] * size + under }
          end
        end
      end
    end
    contacts = longer
  end
  return contacts
end

-- The convolution without its bias, and its two gradients.
local function by_loops(case, input, weight, upstream)
  local x, w, g = support.elements(input), support.elements(weight), support.elements(upstream)
  local result, y = support.zeros(upstream.shape)
  local d_input, dx = support.zeros(input.shape)
  local d_weight, dw = support.zeros(weight.shape)
  local pixels, taps, results = input[1][1]:numel(), weight[1][1]:numel(), upstream[1][1]:numel()
  local depth, width = case.inputs / case.groups, case.outputs / case.groups
  for _, contact in ipairs(list_contacts(case, { unpack(upstream.shape, 3) })) do
    for n = 0, case.batch - 1 do
      for o = 0, case.outputs - 1 do
        local to = (n * case.outputs + o) * results + contact[1]
        local first = (n * case.inputs + math.floor(o / width) * depth) * pixels + contact[3]
        for c = 0, depth - 1 do
          local from, by = first + c * pixels, (o * depth + c) * taps + contact[2]
          y[to], dx[from], dw[by] =
            y[to] + x[from] * w[by], dx[from] + g[to] * w[by], dw[by] + g[to] * x[from]
        end
      end
    end
  end
  return result, d_input, d_weight
end

local function check(case, what)
  case.groups = case.groups or 1
  for name, usual in pairs({ window = 3, stride = 1, padding = 1, dilation = 1 }) do
    local given = case[name] or usual
    case[name] = type(given) == "table" and given or { unpack({ given, given, given }, 1, #case.size) }
  end
  local x = support.integers({ case.batch, case.inputs, unpack(case.size) }, case.dtype):requires_grad_()
  local filters = { case.outputs, case.inputs / case.groups, unpack(case.window) }
  local weight = support.integers(filters, case.dtype):requires_grad_()
  local bias = support.integers({ case.outputs }, case.dtype)
  local options =
    { stride = case.stride, padding = case.padding, dilation = case.dilation, groups = case.groups }
  local y = F["conv" .. #case.size .. "d"](x, weight, bias, options)
  local upstream = support.integers(y.shape, case.dtype)
  y:backward(upstream)
  local result, d_input, d_weight = by_loops(case, x, weight, upstream)
  support.agree(result + bias:reshape({ -1, unpack({ 1, 1, 1 }, 1, #case.size) }), y, what)
  support.agree(d_input, x.grad, what .. ", the input's gradient")
  support.agree(d_weight, weight.grad, what .. ", the weight's gradient")
end

for what, case in pairs({
  ["one channel"] = { batch = 7, inputs = 1, outputs = 32, size = { 28, 28 } },
  ["ragged channels"] = { batch = 5, inputs = 33, outputs = 70, size = { 9, 10 } },
  ["whole vectors"] = { batch = 4, inputs = 16, outputs = 32, size = { 14, 14 } },
  ["a stem"] = { batch = 2, inputs = 3, outputs = 24, size = { 45, 39 }, window = 7, stride = 2, padding = 3 },
  ["one image"] = { batch = 1, inputs = 32, outputs = 17, size = { 31, 23 } },
  ["pointwise"] = { batch = 7, inputs = 64, outputs = 48, size = { 7, 7 }, window = 1, padding = 0 },
  ["skipped pixels"] = {
    batch = 4,
    inputs = 32,
    outputs = 64,
    size = { 14, 13 },
    window = 1,
    stride = 2,
    padding = 0,
  },
  ["depthwise"] = { batch = 5, inputs = 32, outputs = 32, groups = 32, size = { 19, 17 }, stride = 2 },
  ["a depthwise volume"] = {
    batch = 3,
    inputs = 19,
    outputs = 19,
    groups = 19,
    size = { 4, 2, 7 },
    dilation = 2,
    padding = 3,
  },
  ["tiles past the edges"] = { batch = 3, inputs = 41, outputs = 67, size = { 15, 11 }, padding = { 0, 2 } },
  ["tiles in the padding"] = { batch = 9, inputs = 32, outputs = 40, size = { 2, 5 }, padding = 4 },
  ["tiles of a volume"] = {
    batch = 2,
    inputs = 32,
    outputs = 32,
    size = { 3, 10, 10 },
    window = { 1, 3, 3 },
    padding = { 0, 1, 1 },
  },
  ["a large pointwise weight"] = {
    batch = 2,
    inputs = 190,
    outputs = 180,
    size = { 5, 3 },
    window = 1,
    padding = 0,
  },
  ["a wide depthwise window"] = {
    batch = 7,
    inputs = 59,
    outputs = 59,
    groups = 59,
    size = { 12, 9 },
    window = 7,
    padding = 3,
  },
  ["a long depthwise window"] = {
    batch = 2,
    inputs = 5,
    outputs = 5,
    groups = 5,
    size = { 200 },
    window = 101,
    padding = 50,
  },
  ["groups"] = { batch = 4, inputs = 32, outputs = 48, groups = 2, size = { 8, 9 } },
  ["volumes"] = { batch = 3, inputs = 16, outputs = 16, size = { 5, 6, 7 } },
  ["a flat volume"] = { batch = 2, inputs = 16, outputs = 16, size = { 1, 6, 7 }, window = 1, stride = 3 },
  ["a very long window"] = { batch = 2, inputs = 2, outputs = 3, size = { 300 }, window = 101, padding = 50 },
  ["skipped pixels of few channels"] = {
    batch = 32,
    inputs = 4,
    outputs = 8,
    size = { 32, 32 },
    window = 1,
    stride = 2,
    padding = 0,
  },
  ["a heavily padded volume"] = {
    batch = 3,
    inputs = 8,
    outputs = 2,
    groups = 2,
    size = { 3, 9, 2 },
    window = { 4, 2, 1 },
    stride = { 2, 1, 1 },
    padding = { 3, 0, 0 },
  },
  ["float64"] = { batch = 4, inputs = 6, outputs = 10, groups = 2, size = { 21, 20 }, dtype = "float64" },
}) do
  check(case, what)
end

-- 1 x 1 windows that are matmuls: of few channels, in either layout, and in half precision.
for _, dtype in ipairs({ "float32", "float64", "bfloat16", "float16" }) do
  for _, channels in ipairs({ { 5, 1 }, { 1, 5 }, { 7, 3 }, { 9, 35 } }) do
    for _, is_last in ipairs({ false, true }) do
      local inputs, outputs = unpack(channels)
      local x, weight = support.integers({ 3, inputs, 17, 19 }), support.integers({ outputs, inputs, 1, 1 })
      local bias, upstream = support.integers({ outputs }), support.integers({ 3, outputs, 17, 19 })
      local case = { batch = 3, inputs = inputs, outputs = outputs, groups = 1, size = { 17, 19 } }
      case.window, case.stride, case.dilation, case.padding = { 1, 1 }, { 1, 1 }, { 1, 1 }, { 0, 0 }
      local result, d_input, d_weight = by_loops(case, x, weight, upstream)
      x = (is_last and x:movedim(2, -1):contiguous():movedim(-1, 2) or x):to(dtype):requires_grad_()
      weight = weight:to(dtype):requires_grad_()
      local y, what = F.conv2d(x, weight, bias:to(dtype)), ("%d to %d in %s"):format(inputs, outputs, dtype)
      y:backward(upstream:to(dtype))
      assert(y:movedim(2, -1):is_contiguous(), what)
      support.agree((result + bias:reshape(-1, 1, 1)):to(dtype), y, what)
      support.agree(d_input:to(dtype), x.grad, what .. ", the input's gradient")
      support.agree(d_weight:to(dtype), weight.grad, what .. ", the weight's gradient")
    end
  end
end

-- An infinity reaches just the windows that hold it, and stays one.
do
  local x = ty.ones(4, 32, 12, 12)
  x[2][5][6][7] = math.huge
  local weight = ty.ones(32, 32, 3, 3):requires_grad_()
  local y = F.conv2d(x, weight)
  y:sum():backward()
  assert(y:eq(math.huge):sum():item() == 9 * 32 and y:eq(9 * 32):sum():item() == y:numel() - 9 * 32)
  assert(weight.grad:eq(math.huge):sum():item() == 9 * 32 and not weight.grad:isnan():any():item())
end

-- float64 pools in loops of its own. The channels end in each width of band.
for _, channels in ipairs({ 3, 61 }) do
  for _, pool in ipairs({ "max_pool2d", "avg_pool2d" }) do
    support.agree_with_doubles(function(x)
      return F[pool](x, 3, 2, 1)
    end, { support.integers({ 2, channels, 7, 8 }) }, pool .. " of " .. channels, 1e-6)
  end
end

math.randomseed(1)
for trial = 1, 60 do
  local groups = math.random(4) == 1 and math.random(2, 3) or 1
  local case = {
    batch = math.random(4),
    groups = groups,
    size = {},
    window = {},
    stride = {},
    padding = {},
    dilation = {},
  }
  case.inputs, case.outputs = groups * math.random(9), groups * math.random(18)
  for d = 1, ({ 1, 2, 2, 2, 3 })[trial % 5 + 1] do
    case.window[d], case.stride[d], case.dilation[d] = math.random(4), math.random(4), math.random(3)
    case.padding[d] = math.random(0, 3)
    case.size[d] = math.max(1, (case.window[d] - 1) * case.dilation[d] - 2 * case.padding[d] + math.random(8))
  end
  check(case, "seeded case " .. trial)
end
