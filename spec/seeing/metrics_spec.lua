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
end)
