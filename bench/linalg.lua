---Times ty.linalg, a Gaussian process and the optimisers of whole matrices:
---`tool/run bench/linalg.lua [DEVICE] [--peer]`.
local timer = require("tycho.monitor.timer")
local ty = require("tycho")

local parser = require("argparse")("linalg.lua")
parser:argument("device", nil, ty.best_device())
parser:flag("--peer", "Time PyTorch too")
local options = parser:parse()
local device, linalg = options.device, ty.linalg

---The marginal likelihood of points in 8 dimensions, and its gradient for two hyperparameters.
---@param x tycho.Tensor
---@return fun(): tycho.Tensor
local function gaussian_process(x)
  local points, y, identity = x:narrow(2, 1, 8), x:narrow(2, 9, 1), ty.eye(#x, { device = device })
  local gaps = (points:unsqueeze(1) - points:unsqueeze(2)):square():sum(3)
  local logs = ty.parameter(ty.full({ 2 }, -1, { device = device }))
  return function()
    local lower = linalg.cholesky((gaps * -logs[1]:exp()):exp() + logs[2]:exp() * identity)
    return ty.grad(0.5 * (y * y:cholesky_solve(lower)):sum() + lower:diagonal():log():sum(), { logs })[1]
  end
end

---A step of an optimiser, with each matrix as a parameter.
---@return fun()
local function update(name, x)
  local params = {}
  for i = 1, #x do
    params[i] = ty.parameter(x[i]:clone())
    params[i].grad = ty.randn_like(x[i])
  end
  local optimizer = ty.optim[name](params)
  return function()
    optimizer:step()
  end
end

---@return fun()
local function work(name, count, n)
  local x = ty.randn(count == 1 and { n, n } or { count, n, n }, { device = device })
  if name:find("process") then
    return name == "process" and gaussian_process(x) or ty.compile(gaussian_process(x))
  elseif name:find("^%u") then
    return update(name, x)
  end
  local a = name == "cholesky" and x:matmul(x:adjoint()) / n + ty.eye(n, { device = device })
    or x / math.sqrt(n)
  return function()
    linalg[name](a, name == "solve" and x:narrow(-1, 1, 1) or nil)
  end
end

---@return number milliseconds The best of three windows of at least 20 ms.
local function measure(fn)
  local best = math.huge
  fn()
  for _ = 1, 3 do
    ty.synchronize(device)
    local start, calls = timer.now(), 0
    repeat
      fn()
      ty.synchronize(device)
      calls = calls + 1
    until timer.now() > start + 0.02
    best = math.min(best, (timer.now() - start) / calls * 1e3)
  end
  return best
end

local cases = { "process 1 200", "compiled_process 1 200", "process 1 2000", "compiled_process 1 2000" }
for name in ("cholesky solve inv qr eigh svd matrix_exp"):gmatch("%S+") do
  for _, sizes in ipairs({ "4096 4", "64 64", "1 1024" }) do
    cases[#cases + 1] = name .. " " .. sizes
  end
end

for _, name in ipairs({ "Muon", "Adafactor" }) do
  cases[#cases + 1] = name .. (device == "cpu" and " 48 128" or " 48 768")
end

local peer = {}
if options.peer then
  local script = arg[0]:gsub("linalg%.lua$", "peer_linalg.py"):gsub("'", "'\\''")
  local command = ("\"${TYCHO_PYTHON:-python3}\" '%s' %s %s"):format(
    script,
    device:match("%a+"),
    table.concat(cases, " ")
  )
  for line in assert(io.popen(command)):lines() do
    peer[#peer + 1] = ("%9.3f in PyTorch"):format(line)
  end
end
for i, case in ipairs(cases) do
  local name, count, n = case:match("(%S+) (%d+) (%d+)")
  local time = measure(work(name, tonumber(count), tonumber(n)))
  print(("%-17s %4d of %4d rows %9.3f ms %s"):format(name, count, n, time, peer[i] or ""))
end
