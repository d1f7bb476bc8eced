-- luajit spec/faults/failing_steps.lua JOURNAL DEVICE MODEL eager|compiled cold|first|later once|lasting [STRIDE],
-- with failing_malloc.c preloaded: fails each allocation of a training step in turn, alone or with all those after it.
-- The step must then give the usual weights or say that memory ran out; once the state is put back, the next must
-- give the usual weights; and no tensor's memory may be left over.
local ffi = require("ffi")
local map_tensors = require("tycho.support.map_tensors")
local ty = require("tycho")

ffi.cdef([[
long fail_allocations(long first, long last);
int fork(void);
int waitpid(int, int *, int);
void _exit(int);
]])

local nn, F = ty.nn, ty.nn.functional
local note, device = require("spec.faults.journal")(arg[1]), arg[2]
local compiled, when, lasting, stride =
  arg[4] == "compiled", arg[5], arg[6] == "lasting", tonumber(arg[7] or 1)

local Last = nn.Module:extend("Last")

function Last.forward(_, output)
  return output:select(2, -1)
end

local Checkpointed = nn.Sequential:extend("Checkpointed")

function Checkpointed:forward(x)
  return ty.utils.checkpoint(nn.Sequential.forward, self, x)
end

-- stylua: ignore
local designs = {
  convnet = function()
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(),
      nn.Linear(36, 3)), ty.randn(4, 1, 8, 8)
  end,
  transformer = function()
    return nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8, { batch_first = true }), Last()),
      ty.randint(1, 9, { 4, 5 })
  end,
  checkpointed = function()
    return Checkpointed(nn.Linear(2, 4), Checkpointed(nn.BatchNorm1d(4), nn.Tanh()), nn.Linear(4, 3)), ty.randn(4, 2)
  end,
  lstm = function()
    return nn.Sequential(nn.LSTM(2, 3, { batch_first = true }), Last()), ty.randn(4, 5, 2)
  end,
}

ty.manual_seed(1)
ty.set_deterministic(true)
local model, x = designs[arg[3]]()
local labels = ty.tensor({ 1, 2, 3, 1 }):long():to(device)
model, x = model:to(device), x:to(device)
local weights = map_tensors(model:state_dict(), ty.clone)

local function new_step()
  local opt = ty.optim.AdamW(model:parameters(), { lr = 0.1 })
  local function step()
    opt:zero_grad()
    F.cross_entropy(model(x), labels):backward()
    nn.utils.clip_grad_norm_(model:parameters(), 1)
    opt:step()
  end
  return compiled and ty.compile(step) or step, opt
end

local step, opt, moments = new_step()
if when == "later" then
  for _ = 1, 3 do
    step()
  end
  moments = map_tensors(opt:state_dict(), ty.clone)
end

local function put_back()
  model:load_state_dict(weights)
  opt:load_state_dict(moments or select(2, new_step()):state_dict())
  ty.manual_seed(2)
end

local function has_weights(wanted)
  for name, value in pairs(model:state_dict()) do
    if not value:allclose(wanted[name], 1e-4, 1e-5) then
      return false
    end
  end
  return true
end

local function collect_all()
  model:zero_grad()
  for _ = 1, 3 do
    collectgarbage()
    ty.empty_cache()
  end
  return ty.memory_stats(device).live
end

local function run_failing(first, last)
  put_back()
  if when ~= "later" then
    step, opt = new_step()
  end
  collect_all()
  ffi.C.fail_allocations(first, last)
  local ok, message = pcall(step)
  return tonumber(ffi.C.fail_allocations(0, 0)), ok, message
end

local faults = 0

-- What a step makes only once in a process needs a process for each failure.
local function apart(fn)
  io.flush()
  local child = when == "cold" and ffi.C.fork()
  if not child then
    return fn()
  elseif child == 0 then
    local ok, result = xpcall(fn, debug.traceback)
    io.stderr:write(ok and "" or result .. "\n")
    ffi.C._exit(not ok and 2 or result and 1 or 0)
  end
  local status = ffi.new("int[1]")
  ffi.C.waitpid(child, status, 0)
  if status[0] ~= 0 and status[0] ~= 256 then
    print(("%s: the process ended with the status %d"):format(io.open(arg[1]):read(), status[0]))
    faults = faults + 1
  end
  return status[0] == 256
end

local reference = arg[1] .. ".safetensors"
apart(function()
  for _ = 1, when == "cold" and 0 or 1 do
    run_failing(0, 0)
  end
  local count, ok, message = run_failing(0, 0)
  assert(ok and not has_weights(weights), message)
  ty.save(reference, { weights = model:state_dict(), count = count })
end)
local wanted, errors = ty.load(reference, { device = device }), 0

-- A compiled step may rightly hold more when a failure has made it choose another kernel, so it goes first.
local function left_over()
  if when == "first" then
    step, opt = new_step()
  end
  return collect_all()
end

local live = when ~= "cold" and left_over()

local function fails_at(number)
  local _, ok, message = run_failing(number, lasting and 2 ^ 40 or number)
  assert(not ok or has_weights(wanted.weights), "the step went on, to other weights")
  assert(ok or tostring(message):find("memory"), message)
  put_back()
  step()
  assert(has_weights(wanted.weights), "the step after the failure gave other weights")
  assert(not live or left_over() <= live, "memory was left over")
  return not ok
end

for number = 1, wanted.count, stride do
  note(("allocation %d of %d"):format(number, wanted.count))
  errors = errors + (apart(function()
    return fails_at(number)
  end) and 1 or 0)
end
print(("%d allocations, %d errors"):format(wanted.count, errors))
os.exit(faults == 0 and 0 or 1, true)
