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
  "X * Y + ty.cat({ -X:chunk(2, D)[2], X:chunk(2, D)[1] }, D) * Y:sin()",
  "ty.cat({ X:narrow(D, P, N - P + 1) * 2, Y:narrow(D, 1, P - 1):sin() }, D) * X",
  "ty.stack({ X:sin(), Y, -X }, D):tanh():mean(E)",
  "X:narrow(D, 2, N - 1) - (X * Y):narrow(D, 1, N - 1)",
  "F.dropout(F.pad(X, { P, 1 }, 'constant', 0.5), 0.3):softmax(1)",
  "X:transpose(D, E):sin():chunk(2, D)[2] * 2",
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
  "v[#v + 1] = X * clipped(X:detach():sin(), Y:detach():gt(0.3):to(Y.dtype))",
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
  "W:copy_(W:roll(P, D) * 0.5)",
  "W:copy_(project(W):detach())",
  "W:add_(project(Y):detach())",
  "W:select(D, P):copy_(Y:detach():mean(D))",
  "W:narrow(D, P, N - P + 1):add_(Y:detach():narrow(D, 1, N - P + 1))",
  "W:index_add_(D, positions(P, P), Y:detach():narrow(D, 1, 2):cos())",
  "W:index_copy_(D, positions(P), Y:detach():narrow(D, 1, 1) * 2)",
  "v[#v + 1] = track(Y:detach(), W, D)",
}
-- Writes that give history to an argument, a captured tensor, a result, or a view of one.
local tracked_writes = {
  "X:add_(Y:sin())",
  "X:add_(weight[1][1])",
  "X:mul_(weight[2][1])",
  "X:copy_(project(Y))",
  "X:select(D, P):copy_(Y:mean(D))",
  "X:narrow(D, P, 1):add_(weight[3][2])",
  "X:zero_()",
}
-- `lua` is changed between calls, by `disturb`.
local lua_state = {
  "v[#v + 1] = X * lua.scale",
  "v[#v + 1] = lua.nested.deep.flag and X:tanh() or X",
  "v[#v + 1] = X + lua.long[P]",
  "v[#v + 1] = X * lua.struct.value",
  "v[#v + 1] = X * lua.proxy.scale",
  "v[#v + 1] = X + lua.next_number() % 2",
  "v[#v + 1] = X * (lua.optional or 1)",
  "v[#v + 1] = X * (lua.by_tensor[a] or 1)",
  "v[#v + 1] = lua.layer(X)",
  "v[#v + 1] = X + lua.kept:mean()",
  "v[#v + 1] = X + ty.tensor(lua.rows, { device = weight.device }):sum()",
  "v[#v + 1] = X + #lua.log % 2",
  "lua.kept = X:detach() * 0.5",
  "lua.calls = lua.calls + 1",
  "lua.log[#lua.log + 1] = N",
  "if lua.calls % 2 == 1 then lua.long[#lua.long] = X:detach() + 1 end",
}

local LONG = 100001 -- more entries than are guarded

local function new_lua_state(memory)
  local lua =
    { scale = 1, nested = { deep = {} }, long = {}, calls = 0, log = {}, rows = { { 1, 2 }, { 3, 4 } } }
  lua.struct, lua.proxy = require("ffi").new("struct { double value; }", 1), newproxy(true)
  lua.by_tensor, lua.kept, lua.layer = { [memory] = 2 }, memory:clone(), ty.nn.Dropout(0.5)
  getmetatable(lua.proxy).__index = lua
  for i = 1, LONG do
    lua.long[i] = 0
  end
  lua.next_number = coroutine.wrap(function()
    for i = 1, math.huge do
      coroutine.yield(i)
    end
  end)
  return lua
end

local disturbances = {
  "lua.scale = 3 - lua.scale",
  "lua.nested.deep = { flag = not lua.nested.deep.flag }",
  "for i = 1, 96 do lua.long[i] = 1 - lua.long[i] end",
  "lua.struct.value = -lua.struct.value",
  "lua.optional = not lua.optional and 2 or nil",
  "lua.layer:train(not lua.layer.training)",
  "lua.kept = lua.kept + 1",
  "lua.rows[2][1] = -lua.rows[2][1]",
  "lua.calls = lua.calls + 1",
  "lua.log = {}",
}

---Makes the same change to each instance.
function random_program.disturb(...)
  local change = assert(loadstring("local lua = ...; " .. pick(disturbances)))
  for _, instance in ipairs({ ... }) do
    change(instance.lua)
  end
end

local prelude = [[
local ty, weight, state, memory, moments, lua = ...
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
-- Clips tensors as gradients. Returns a number that depends on all that this changes.
local function clipped(...)
  local parameters, total = {}, 0
  for i, grad in ipairs({ ... }) do
    parameters[i] = ty.ones_like(grad):requires_grad_()
    parameters[i].grad = grad
  end
  local norm = ty.nn.utils.clip_grad_norm_(parameters, 1)
  ty.nn.utils.clip_grad_value_(parameters, 0.1)
  for _, parameter in ipairs(parameters) do
    total = total + parameter.grad:mean()
  end
  return total + norm:tanh()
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
  local instance = { memory = memory, weight = weight }
  instance.lua = self.kind == "stateful" and new_lua_state(memory)
  instance.run = assert(loadstring(source))(ty, weight, state, memory, moments, instance.lua)
  function instance.observe(...)
    local seen, lua = { state, memory, moments, weight.grad or state, ... }, instance.lua
    if lua then
      seen[#seen + 1], seen[#seen + 2] = lua.kept, ty.tensor({ lua.calls, #lua.log })
      seen[#seen + 1] = ty.is_tensor(lua.long[LONG]) and lua.long[LONG] or nil
    end
    return seen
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
  local special = ({ tracked = tracked_writes, stateful = lua_state })[self.kind]
  if special and math.random() < 0.3 then
    form = pick(special)
    names.X = self.kind == "tracked" and math.random() < 0.5 and pick({ "a", "b", "memory" }) or names.X
  end
  return "  " .. form:gsub("%f[%w][WXYZDENP]%f[%W]", names) .. "\n"
end

-- The first argument lies apart, or as `aliasing` says.
function random_program:arguments(device, aliasing, instance)
  local options = { dtype = self.dtype, device = device }
  local first = ty.randn(self.shape, options)
  local wider = ty.randn({ self.shape[1] + 2, unpack(self.shape, 2) }, options)
  local second = wider:narrow(1, 2, self.shape[1])
  first = aliasing == "overlapping" and wider:narrow(1, 1, self.shape[1])
    or aliasing == "the second" and second
    or aliasing == "captured" and instance.memory
    or aliasing == "a captured view" and instance.memory:view(self.shape)
    or first
  return first, second, ty.randn({ self.shape[#self.shape] }, options)
end

function random_program:instance(device)
  return instantiate(self, self.source, device)
end

local function dry_run(self, body)
  ty.manual_seed(1)
  return pcall(instantiate(self, prelude .. body .. "end", "cpu").run, self:arguments("cpu"))
end

---`kind` may be "tracked", for writes with gradients; "stateful", for Lua state; "forward", for no backward pass; or "large".
function random_program.new(seed, kind)
  math.randomseed(seed)
  local shapes = { { 4, 6 }, { 3, 4, 5 }, { 6, 6 }, { 2, 1, 8 }, { 96, 64 }, { 8, 24, 32 }, { 7 } }
  local self, body =
    setmetatable({ shape = kind == "large" and { 6, 64, 64 } or pick(shapes), kind = kind }, random_program),
    ""
  self.dtype, self.write_rate = pick({ "float64", "float64", "float32" }), pick({ 0, 0.15, 0.4 })
  local _, values = dry_run(self, "return v\n")
  for _ = 1, kind == "large" and 40 or math.random(4, 16) do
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
  if kind == "large" then -- so that backward needs the values of the whole program
    backward = "  local total = 0\n  for _, x in ipairs(v) do total = total + (x * weight[1][1]):sin():mean() end\n"
      .. "  total:backward()\n"
  end
  body = body
    .. (math.random() < 0.7 and kind ~= "forward" and dry_run(self, body .. backward) and backward or "")
  self.source = ("%s%s  return v[%d], v[%d], b\nend"):format(prelude, body, last, other)
  return self
end

return random_program
