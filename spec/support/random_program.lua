-- Random programs over float64 or float32 tensors: chains of views, element-wise work, reductions, products,
-- casts, scatters, layers and writes in place, with or without a backward pass.
local ty = require("tycho")

local random_program = {}
random_program.__index = random_program

local function pick(list)
  return list[math.random(#list)]
end

-- X and Y are values of one shape, D and E dimensions of X, N the size of D, and P a position along it.
local any_rank = {
  "X:tanh()",
  "X:relu()",
  "X:sigmoid() * 2",
  "F.gelu(X, { approximate = 'tanh' })",
  "-X + 0.5",
  "X:clone()",
  "X:contiguous()",
  "X:detach()",
  "X + Y",
  "X * Y:tanh()",
  "X - Y * 0.25",
  "X:maximum(Y + 0.1)",
  "X:sum() / X:numel() + Z",
  "X + ty.ones_like(X)",
  "F.dropout(X, 0.3)",
  "X + ty.rand_like(X)",
  "(X + 1):mul_(0.5):add_(Y)",
  "(X * Y:sin()):relu_()",
}
-- These jump, so float32's last bits would show.
local jumping = {
  "ty.where(X:gt(0.3), Y, X)",
  "X + (Y * 3.7 + 0.01):long()",
  "X * (Y * 90.3 + 0.01):detach():long():to('int8') / 128",
  "X + (Y:detach() * 8.3 + 0.01):floor():to('bfloat16'):double() / 8",
  "X + (Y:detach() * 8.3 + 0.01):floor():half():sin():gt(0.1)",
  "X * (Y * 2.3 + 0.01):floor():bool()",
  "X + (Y * 2.3 + 0.01):gt(1):sum() / X:numel()",
  "X:masked_fill(Y:lt(-0.3), 0.5)",
}
local with_dims = {
  "X:mean(D)",
  "X:sum(D, { keepdim = true }) / N",
  "X - X:mean(D, { keepdim = true })",
  "X * Y:mean(E, { keepdim = true }):tanh()",
  "X - X:detach():amax(D, { keepdim = true })",
  "X:softmax(D)",
  "X:log_softmax(D)",
  "X:logsumexp(D)",
  "X:transpose(D, E)",
  "X:narrow(D, P, N - P + 1)",
  "X:select(D, P)",
  "X:flip(D)",
  "X:roll(1, D)",
  "X:cumsum(D) / N",
  "X:reshape(-1, N)",
  "X:flatten()",
  "X:narrow(D, P, 1):expand(X.shape) + Y",
  "ty.cat({ X:narrow(D, P, 1), Y:tanh() }, D)",
  "X:index_select(D, positions(P, 1, P))",
  "F.layer_norm(X, { X:size(-1) }, { eps = 0.1 })",
  "X:transpose(D, -1):matmul(weight:narrow(1, 1, N):narrow(2, 1, 6))",
  "F.linear(X:transpose(D, -1), weight:narrow(1, 1, N):narrow(2, 1, N), weight[1]:narrow(1, 1, N)):relu()",
  "overwrite(X:clone(), D, P, Y)",
  "ty.cat({ X:narrow(D, P, 0):exp(), Y }, D) + X:narrow(D, 1, 0):sum()",
  "X:index_add(D, positions(P, P), Y:narrow(D, 1, 2):sin())",
  "X:index_copy(D, positions(P), Y:mean(D, { keepdim = true }))",
  "X:scatter_add(D, positions(P):expand(X.shape), Y / N)",
  "X:gather(D, positions(P):expand(X.shape)) * Y",
  "X:unfold(D, 2, 1):mean(-1)",
  "X:var(D, { correction = 0 })",
  "F.pad(X, { 1, 2 })",
  "F.max_pool1d(X, 2)",
  "F.avg_pool2d(X, 2)",
  "F.conv1d(X, weight:narrow(1, 1, 4):narrow(2, 1, X:size(-2)):unsqueeze(3)):relu()",
  "normalise(X)",
  "F.cross_entropy(X:reshape(-1, N), positions(P):expand({ X:numel() / N })) + Y",
  "project(X) + Y",
  "project(F.gelu(project(X), { approximate = 'tanh' }))",
  "project(project(X):relu()):add_(Y)",
  "project(F.layer_norm(X, { X:size(-1) }, { eps = 0.1 }))",
  "project(F.rms_norm(X, { X:size(-1) }, { eps = 0.1 }))",
}
local statements = {
  "state:mul_(0.5):add_(X:detach():mean())",
  "state[1]:copy_(state[2] + X:detach():mean())",
  "state:copy_(state:t() + 1)",
  "v[2]:detach()[1]:add_(0.25)",
}
-- W is X without its gradient: an argument, a captured tensor, a result, or a view of one.
local writes = {
  "W:mul_(0.5)",
  "W:copy_(Y:detach():sin())",
  "W:copy_(Y:detach())",
  "W:add_(Y:detach())",
  "W:fill_(0.3)",
  "W:sub_(W:mean(D, { keepdim = true }))",
  "W:copy_(W:softmax(D))",
  "W:copy_(W:flip(D))",
  "W:copy_(project(W):detach())",
  "W:add_(project(Y):detach())",
  "W:select(D, P):copy_(Y:detach():mean(D))",
  "W:narrow(D, P, N - P + 1):add_(Y:detach():narrow(D, 1, N - P + 1))",
  "W:index_add_(D, positions(P, P), Y:detach():narrow(D, 1, 2):cos())",
  "W:index_copy_(D, positions(P), Y:detach():narrow(D, 1, 1) * 2)",
  "v[#v + 1] = track(Y:detach(), W, D)",
}

local prelude = [[
local ty, weight, state, memory, moments = ...
local F = ty.nn.functional
local function positions(...)
  return ty.tensor({ ... }, { dtype = "int64", device = weight.device })
end
local function project(x)
  local n = x:size(-1)
  return F.linear(x, weight:narrow(1, 1, n):narrow(2, 1, n), weight[2]:narrow(1, 1, n))
end
local function normalise(x)
  local running = moments:narrow(2, 1, x:size(2))
  return F.batch_norm(x, running[1], running[2], { training = true, eps = 0.1 })
end
-- Reads a running mean at every position, then updates it.
local function track(x, holder, d)
  local running, mean = holder:narrow(d, 1, 1), x:mean(d, { keepdim = true })
  local y = (x - mean) * running
  running:lerp_(mean, 0.5)
  return y
end
local function overwrite(x, d, p, y)
  x:narrow(d, p, 1):copy_(y:narrow(d, 1, 1):cos())
  return x
end
return function(a, b, c)
  local v = { a, b, c, state:clone(), weight:narrow(1, 1, a:size(-1)):select(2, 1) * a, memory }
]]

local function instantiate(self, source, device)
  local options = { dtype = self.dtype, device = device }
  local weight = ty.linspace(0, 3000, 96 * 96, { dtype = "float64" }):sin():reshape(96, 96) / 4
  weight = weight:to(self.dtype):to(device):requires_grad_()
  local state, moments, memory =
    ty.eye(4, options), ty.ones({ 2, 96 }, options), ty.empty(self.shape, options)
  memory:copy_(ty.arange(0, memory:numel()):sin():reshape(self.shape))
  local instance = { run = assert(loadstring(source))(ty, weight, state, memory, moments), memory = memory }
  function instance.observe(...)
    return { state, memory, moments, weight.grad or state, ... }
  end
  return instance
end

local function random_line(self, values)
  local x = math.random() < 0.6 and #values or math.random(#values)
  local shape, peers = values[x].shape, {}
  for i, other in ipairs(values) do
    peers[#peers + 1] = table.concat(other.shape, " ") == table.concat(shape, " ") and i or nil
  end
  local d = math.random(math.max(#shape, 1))
  local names = { X = ("v[%d]"):format(x), Y = ("v[%d]"):format(pick(peers)), D = d, N = shape[d] }
  names.Z, names.E = ("v[%d]"):format(math.random(#values)), math.random(math.max(#shape, 1))
  names.P = math.random(shape[d] or 1)
  local form = pick(#shape > 0 and math.random() < 0.5 and with_dims or any_rank)
  form = self.dtype == "float64" and math.random() < 0.1 and pick(jumping) or form
  form = math.random() < 0.08 and pick(statements) or "v[#v + 1] = " .. form
  form, names.W = math.random() < self.write_rate and pick(writes) or form, names.X .. ":detach()"
  return "  " .. form:gsub("%f[%w][WXYZDENP]%f[%W]", names) .. "\n"
end

-- The first argument lies apart, or as `aliasing` says: among the second, or in the instance's memory.
function random_program:arguments(device, aliasing, instance)
  local options = { dtype = self.dtype, device = device }
  local first = ty.randn(self.shape, options)
  local wider = ty.randn({ self.shape[1] + 2, unpack(self.shape, 2) }, options)
  first = aliasing == "overlapping" and wider:narrow(1, 1, self.shape[1])
    or aliasing == "captured" and instance.memory
    or first
  return first, wider:narrow(1, 2, self.shape[1]), ty.randn({ self.shape[#self.shape] }, options)
end

function random_program:instance(device)
  return instantiate(self, self.source, device)
end

local function dry_run(self, body)
  ty.manual_seed(1)
  return pcall(instantiate(self, prelude .. body .. "end", "cpu").run, self:arguments("cpu"))
end

function random_program.new(seed)
  math.randomseed(seed)
  local shapes = { { 4, 6 }, { 3, 4, 5 }, { 6, 6 }, { 2, 1, 8 }, { 96, 64 }, { 8, 24, 32 }, { 7 } }
  local self, body = setmetatable({ shape = pick(shapes) }, random_program), ""
  self.dtype, self.write_rate = pick({ "float64", "float64", "float32" }), pick({ 0, 0.15, 0.4 })
  local _, values = dry_run(self, "return v\n")
  for _ = 1, math.random(4, 16) do
    local line = random_line(self, values)
    local ok, more = dry_run(self, body .. line .. "return v\n")
    if ok and more[#more]:numel() < 50000 then
      body, values = body .. line, more
    end
  end
  local last, other = #values, math.random(#values)
  local backward = ("  %s(v[%d]:sin():mean() + v[%d]:mean() + v[5]:mean()):backward()\n"):format(
    pick({ "weight.grad = nil; ", "do end; " }),
    last,
    other
  )
  body = body .. (math.random() < 0.7 and dry_run(self, body .. backward) and backward or "")
  self.source = ("%s%s  return v[%d], v[%d], b\nend"):format(prelude, body, last, other)
  return self
end

return random_program
