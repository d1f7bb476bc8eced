---Times the cases of cases.txt, eagerly, in Tycho and in a PyTorch process that takes turns with it.
local timer = require("tycho.monitor.timer")
local ty = require("tycho")

local folder = debug.getinfo(1, "S").source:match("^@(.*)/")
local WINDOWS = 5

local sweep = {}

---@class tycho.bench.Case
---@field name string Its inputs and expression, with the sizes and dtypes of one device.
---@field inputs string
---@field expression string
---@field python? string

---Runs a case some times. Gives the seconds that took, and the size of the first result.
---@alias tycho.bench.Runner fun(case: tycho.bench.Case, count: integer): number, integer

---@param device string
---@param text? string Only the cases that hold this.
---@return tycho.bench.Case[]
function sweep.cases(device, text)
  local cases, on_cpu = {}, device == "cpu"
  for line in io.lines(folder .. "/cases.txt") do
    local inputs, expression, python = line:match("^(%d.-) | ([^|]*[^| ]) ?|? ?(.*)$")
    if inputs and line:find(text or "", 1, true) then
      inputs = inputs:gsub(":half", on_cpu and "" or ":bfloat16"):gsub("(%d+)n", function(size)
        return size * (on_cpu and 1 or 16)
      end)
      local name = inputs .. " | " .. expression
      cases[#cases + 1] = { name = name, inputs = inputs, expression = expression, python = python }
    end
  end
  return cases
end

---@param description string
---@param device string
---@return tycho.Tensor
local function make_input(description, device)
  local shape = {}
  for size in description:match("^[^:]+"):gmatch("%d+") do
    shape[#shape + 1] = tonumber(size)
  end
  local x = ty.randn(shape, { device = device })
  for word in description:gmatch(":([^:]+)") do
    if tonumber(word) then
      x = ty.randint(1, tonumber(word) or 1, shape, { device = device })
    elseif word == "t" then
      x = x.mT:contiguous().mT
    elseif word == "last" then
      x = x:movedim(2, -1):contiguous():movedim(-1, 2)
    elseif word == "mask" then
      x = x:gt(0)
    elseif word == "unit" then
      x:uniform_()
    elseif word == "sorted" then
      x = x:sort()
    elseif word == "definite" then
      x = x:matmul(x.mT) / shape[#shape] + ty.eye(shape[#shape], { device = device })
    else
      x = word == "grad" and x:requires_grad_() or x:to(word)
    end
  end
  return x
end

---@param case tycho.bench.Case
---@param device string
---@return fun(): any
local function make_step(case, device)
  local inputs, leaves = {}, {}
  for description in case.inputs:gmatch("%S+") do
    local x = make_input(description, device)
    inputs[#inputs + 1], leaves[#leaves + 1] = x, x.requires_grad and x or nil
  end
  local source = "local ty, F, a, b, c, d, e = ... return function() return " .. case.expression .. " end"
  local forward = assert(load(source, "=" .. case.expression))(ty, ty.nn.functional, unpack(inputs))
  if #leaves == 0 then
    return forward
  end
  local seed = ty.randn_like(forward())
  return function()
    return ty.grad(forward(), leaves, seed)[1]
  end
end

---@param device string
---@return tycho.bench.Runner
function sweep.tycho(device)
  ty.set_num_threads(1)
  local prepared, step
  return function(case, count)
    if case ~= prepared then
      jit.flush() -- or the loop below would leave an earlier case's machine code at every call
      prepared, step = case, make_step(case, device)
    end
    ty.synchronize(device)
    local start, result = timer.now(), nil
    for _ = 1, count do
      result = step()
    end
    ty.synchronize(device)
    return timer.now() - start, ty.is_tensor(result) and result:numel() or 1
  end
end

---Starts PyTorch, which ends when this process does.
---@param device string
---@return tycho.bench.Runner
function sweep.pytorch(device)
  local pipe = os.tmpname()
  os.execute(("rm '%s' && mkfifo '%s'"):format(pipe, pipe))
  local command = ([["${TYCHO_PYTHON:-python3}" '%s/peer.py' %s > '%s']]):format(folder, device, pipe)
  local requests, answers = assert(io.popen(command, "w")), assert(io.open(pipe))
  os.remove(pipe)
  return function(case, count)
    requests:write(("%d|%s|%s|%s\n"):format(count, case.inputs, case.expression, case.python))
    requests:flush()
    local seconds, size = answers:read("*n", "*n")
    assert(size and size >= 0, "PyTorch stopped at " .. case.name)
    return seconds, size
  end
end

---@param draw fun(): tycho.bench.Case
---@param count integer
---@param runners tycho.bench.Runner[]
---@param text? string Only cases that hold this.
---@return tycho.bench.Case[] cases Which every runner takes.
function sweep.drawn_cases(draw, count, runners, text)
  local cases = {}
  for _ = 1, count * (text and 10000 or 100) do
    local case = draw()
    if case.name:find(text or "", 1, true) and pcall(sweep.time, case, runners, 1e-9) then
      cases[#cases + 1] = case
    end
    if #cases == count then
      break
    end
  end
  return cases
end

---The best of several windows for each runner, in microseconds a call. The runners take turns.
---@param case tycho.bench.Case
---@param runners tycho.bench.Runner[]
---@param window number The seconds that a window should take.
---@return number[]
function sweep.time(case, runners, window)
  local counts, sizes, best = {}, {}, {}
  for i, run in ipairs(runners) do
    sizes[i] = select(2, run(case, 2))
    counts[i], best[i] = math.ceil(window / (run(case, 3) / 3)), math.huge
    -- Random inputs can give results of slightly different sizes.
    assert(math.abs(sizes[i] / sizes[1] - 1) < 0.1, "the systems do different work in " .. case.name)
  end
  for _ = 1, WINDOWS do
    for i, run in ipairs(runners) do
      best[i] = math.min(best[i], run(case, counts[i]) / counts[i] * 1e6)
    end
  end
  return best
end

---@param rows { case: string, us: number, pytorch_us: number }[]
---@return string
function sweep.summary(rows)
  local sorted, logs, slow = { unpack(rows) }, 0, 0
  table.sort(sorted, function(a, b)
    return a.us / a.pytorch_us > b.us / b.pytorch_us
  end)
  local lines = { "Tycho's time over PyTorch's, where it is above 1:" }
  for _, row in ipairs(sorted) do
    local ratio = row.us / row.pytorch_us
    logs, slow = logs + math.log(ratio), slow + (ratio > 1.5 and 1 or 0)
    lines[#lines + 1] = ratio > 1 and ("%6.2f %9.1f us  %s"):format(ratio, row.us, row.case) or nil
  end
  lines[#lines + 1] = ("geometric mean of %d cases: %.2f; above 1.5: %d\n"):format(
    #rows,
    math.exp(logs / #rows),
    slow
  )
  return table.concat(lines, "\n")
end

return sweep
