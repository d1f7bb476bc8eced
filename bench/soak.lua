---Shows that memory and time stay flat: `tool/run bench/soak.lua [--device cuda] [--steps N] [--samples N] [CASE]...`
local argparse = require("argparse")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

local MiB = 2 ^ 20

---@param device string
---@return fun()
local function training_step(device)
  local model =
    nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4))
  local opt = ty.optim.AdamW(model:to(device):parameters())
  local schedule = ty.optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, 1000)
  return function()
    local x = ty.randn({ 4, 8 }, { device = device })
    opt:zero_grad()
    F.cross_entropy(model(x), x[{ {}, { 1, 4 } }]:argmax(2)):backward()
    opt:step()
    schedule:step()
  end
end

---@param device string
---@return fun()
local function convnet_step(device)
  local model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU())
  model:append(nn.AdaptiveAvgPool2d(1)):append(nn.Flatten()):to(device)
  local opt, options = ty.optim.SGD(model:parameters()), { device = device }
  local x, y = ty.randn({ 32, 3, 128, 128 }, options), ty.randint(1, 32, { 32 }, options)
  return function()
    opt:zero_grad()
    F.cross_entropy(model(x), y):backward()
    opt:step()
  end
end

---@param device string
---@return fun(): tycho.Tensor
local function garbage_step(device)
  local x = ty.ones({ 1e6 }, { device = device })
  return function()
    return x + 1
  end
end

---@type table<string, { steps: integer, make: fun(device: string): any }>
local cases = {
  eager = { steps = 1e6, make = training_step },
  compiled = {
    steps = 1e6,
    make = function(device)
      return ty.compile(training_step(device))
    end,
  },
  garbage = { steps = 1e4, make = garbage_step },
  convnet = { steps = 200, make = convnet_step },
}

---@return number
local function resident_bytes()
  local file = assert(io.open("/proc/self/status"))
  local kibibytes = file:read("*a"):match("VmRSS:%s*(%d+)")
  file:close()
  return kibibytes * 1024
end

local names = { "eager", "compiled", "garbage", "convnet" }
local parser = argparse("bench/soak.lua", "Runs training steps, or drops 4 MB tensors, in ten equal parts.")
parser:argument("cases", "What to run; all by default."):args("*"):choices(names)
parser:option("--device", "Where to run.", "cpu")
parser:option("--steps", "In place of each case's own number."):convert(tonumber)
parser:option("--samples", "The length of a list in Lua's heap.", "0"):convert(tonumber)
local args = parser:parse()
io.stdout:setvbuf("line")

local samples = {}
for i = 1, args.samples do
  samples[i] = { path = "images/" .. i .. ".jpg", label = i % 1000 }
end

for _, name in ipairs(args.cases[1] and args.cases or names) do
  ty.empty_cache()
  ty.reset_peak_memory_stats()
  local step, part = cases[name].make(args.device), math.ceil((args.steps or cases[name].steps) / 10)
  print(
    ("%s on %s, beside %d samples\n%10s %12s %14s %18s"):format(
      name,
      args.device,
      #samples,
      "steps",
      "us a step",
      "resident MiB",
      "tensors' peak MiB"
    )
  )
  for number = 1, 10 do
    local timer = ty.timer()
    for _ = 1, part do
      step()
    end
    local microseconds, peak = timer:elapsed() / part * 1e6, ty.memory_stats(args.device).peak
    print(
      ("%10d %12.1f %14.1f %18.1f"):format(number * part, microseconds, resident_bytes() / MiB, peak / MiB)
    )
  end
end
