local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

describe("ty.metrics", function()
  local base = shell.folder()

  local function write_run(name)
    local folder = base .. "/" .. name
    local metrics = ty.metrics(folder)
    metrics:log(0, { loss = 2.5, ["test/größe"] = ty.tensor(0.5) })
    metrics:close()
    ty.metrics(folder):log(2 ^ 40, { loss = -math.huge })
    return folder
  end

  local function csv_without_times(folder)
    return (shell.read(folder .. "/metrics.csv"):gsub("\n(%d+),%d+%.%d+,", "\n%1,"))
  end

  it("writes CSV at once, and adds to it in a resumed run", function()
    local wanted = "step,time,name,value\n0,loss,2.5\n0,test/größe,0.5\n1099511627776,loss,-inf\n"
    assert.equal(wanted, csv_without_times(write_run("new/nested")))
  end)

  it("keeps names as text in a spreadsheet", function()
    ty.metrics(base .. "/names"):log(1, { ["=1+1"] = 1, ['a,"b"'] = 0.1 })
    assert.equal('step,time,name,value\n1,\'=1+1,1\n1,"a,""b""",0.1\n', csv_without_times(base .. "/names"))
  end)

  it("goes on after a saved file whose last line was cut short, but not after other columns", function()
    shell.write(base .. "/metrics.csv", "step,time,name,value\r\n1,1700000000.000,lo")
    ty.metrics(base, { tensorboard = false }):log(2, { loss = 1 })
    assert.equal("step,time,name,value\r\n1,lo\n2,loss,1\n", csv_without_times(base))
    shell.write(base .. "/metrics.csv", "mine\n")
    expect.error(function()
      ty.metrics(base)
    end, "metrics.csv", "other columns")
    assert.equal("mine\n", shell.read(base .. "/metrics.csv"))
  end)

  it("writes nothing of a call with a bad value", function()
    local metrics = ty.metrics(base .. "/bad")
    expect.error(function()
      metrics:log(1, { a = 1, b = ty.ones(2) })
    end, "metrics_spec.lua", "b must be", "float32[2]")
    assert.equal("step,time,name,value\n", csv_without_times(base .. "/bad"))
    metrics:close()
    expect.error(function()
      metrics:log(1, { a = 1 })
    end, "closed")
  end)

  torch.it("writes event files that TensorBoard reads", function()
    if not torch.eval("import importlib.util; importlib.util.find_spec('tensorboard') is not None") then
      return pending("TensorBoard is not installed")
    end
    local loss, other = torch.eval(
      [[
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
run = EventAccumulator(folder).Reload()
[ [e.step, e.value] for e in run.Scalars("loss") ], run.Scalars("test/größe")[0].value]],
      { folder = write_run("events") }
    )
    assert.same({ { 0, 2.5 }, { 2 ^ 40, -math.huge } }, loss)
    assert.equal(0.5, other)
  end)

  torch.it("has a resumed run replace the steps that it repeats, name by name", function()
    if not torch.eval("import importlib.util; importlib.util.find_spec('tensorboard') is not None") then
      return pending("TensorBoard is not installed")
    end
    local folder = base .. "/resumed"
    for run, steps in ipairs({ { 1, 6 }, { 4, 7 }, { 7, 8 } }) do
      local metrics = ty.metrics(folder)
      metrics:log(run, { epoch = run })
      for step = steps[1], steps[2] do
        metrics:log(step, { loss = run, rate = run })
      end
      metrics:close()
    end
    local loss, rate, epoch = torch.eval(
      [[
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
run = EventAccumulator(folder).Reload()
tuple([e.tensor_proto.float_val[0] for e in run.Tensors(name)] for name in ("loss", "rate", "epoch"))]],
      { folder = folder }
    )
    assert.same({ { 1, 1, 1, 2, 2, 2, 3, 3 }, loss, { 1, 2, 3 } }, { loss, rate, epoch })
  end)

  it(
    "says so when the disk is full, leaves no part of a line, and holds no descriptor once dropped",
    function()
      local script = ([[
      local ty = require("tycho")
      collectgarbage("stop")
      for i = 1, 100 do ty.metrics(%q .. i):log(1, { a = 1 }) end
      local metrics = ty.metrics(%q, { tensorboard = false })
      print(pcall(metrics.log, metrics, 1, { [("x"):rep(1e4)] = 1 }))
      metrics:log(2, { a = 1 })]]):format(base .. "/dropped", base .. "/full")
      local printed = shell.run("trap '' XFSZ; ulimit -f 8; ulimit -n 64; luajit -e " .. shell.quote(script))
      assert.matches("^false.*cannot write .*full/metrics.csv", printed)
      assert.equal("step,time,name,value\n2,a,1\n", csv_without_times(base .. "/full"))
    end
  )
end)
