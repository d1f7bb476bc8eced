-- Random programs over float64 tensors: chains of views, element-wise work, reductions, products, casts and
-- writes in place, with or without a backward pass.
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
  "ty.where(X:gt(0.3), Y, X)",
  "X + (Y * 3.7 + 0.01):long()",
  "X * (Y * 90.3 + 0.01):detach():long():to('int8') / 128",
  "X + (Y:detach() * 8.3 + 0.01):floor():to('bfloat16'):double() / 8",
  "X * (Y * 2.3 + 0.01):floor():bool()",
  "X:sum() / X:numel() + Z",
  "X + ty.ones_like(X)",
  "F.dropout(X, 0.3)",
  "X + ty.rand_like(X)",
  "(X + 1):mul_(0.5):add_(Y)",
  "(X * Y:sin()):relu_()",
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
  "X:index_select(D, ty.tensor({ P, 1, P }, { device = X.device }):long())",
  "F.layer_norm(X, { X:size(-1) }, { eps = 0.1 })",
  "X:transpose(D, -1):matmul(weight:narrow(1, 1, N):narrow(2, 1, 6))",
  "F.linear(X:transpose(D, -1), weight:narrow(1, 1, N):narrow(2, 1, N), weight[1]:narrow(1, 1, N)):relu()",
  "overwrite(X:clone(), D, P, Y)",
}
local statements = {
  "state:mul_(0.5):add_(X:detach():mean())",
  "state[1]:copy_(state[2] + X:detach():mean())",
  "state:copy_(state:t() + 1)",
  "v[2]:detach()[1]:add_(0.25)",
}

local prelude = [[
local ty, weight, state = ...
local F = ty.nn.functional
local function overwrite(x, d, p, y)
  x:narrow(d, p, 1):copy_(y:narrow(d, 1, 1):cos())
  return x
end
return function(a, b, c)
  local v = { a, b, c, state:clone(), weight:narrow(1, 1, a:size(-1)):select(2, 1) * a }
]]

local function instantiate(source, device)
  local weight = ty.linspace(0, 3000, 96 * 96, { dtype = "float64" }):sin():reshape(96, 96) / 4
  weight = weight:to(device):requires_grad_()
  local state = ty.eye(4, { dtype = "float64", device = device })
  local instance = { run = assert(loadstring(source))(ty, weight, state) }
  function instance.observe(...)
    return { state, weight.grad or state, ... }
  end
  return instance
end

local function random_line(values)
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
  form = math.random() < 0.08 and pick(statements) or "v[#v + 1] = " .. form
  return "  " .. form:gsub("%f[%w][XYZDENP]%f[%W]", names) .. "\n"
end

function random_program:arguments(device)
  local options = { dtype = "float64", device = device }
  local first = ty.randn(self.shape, options)
  local wider = ty.randn({ self.shape[1] + 2, unpack(self.shape, 2) }, options)
  return first, wider:narrow(1, 2, self.shape[1]), ty.randn({ self.shape[#self.shape] }, options)
end

function random_program:instance(device)
  return instantiate(self.source, device)
end

local function dry_run(self, body)
  ty.manual_seed(1)
  return pcall(instantiate(prelude .. body .. "end", "cpu").run, self:arguments("cpu"))
end

function random_program.new(seed)
  math.randomseed(seed)
  local shapes = { { 4, 6 }, { 3, 4, 5 }, { 6, 6 }, { 2, 1, 8 }, { 96, 64 }, { 8, 24, 32 }, { 7 } }
  local self, body = setmetatable({ shape = pick(shapes) }, random_program), ""
  local _, values = dry_run(self, "return v\n")
  for _ = 1, math.random(4, 16) do
    local line = random_line(values)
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
