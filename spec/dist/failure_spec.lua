local launcher = require("spec.dist.launcher")
local shell = require("spec.support.shell")
local ty = require("tycho")

describe("ty.dist without MPI", function()
  local missing = "TYCHO_MPI_PLUGIN=/nowhere/libtycho_mpi.so "

  it("is a world of one if there is no launcher", function()
    local script = "local d = require('tycho').dist; d.init(); print(d.rank(), d.size(), d.all_reduce(5))"
    assert.same({ "0\t1\t5\n", 0 }, { shell.run(missing .. "luajit -e " .. shell.quote(script)) })
    local slurm_shell = "SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 "
    assert.same(
      { "0\t1\t5\n", 0 },
      { shell.run(missing .. slurm_shell .. "luajit -e " .. shell.quote(script)) }
    )
  end)

  it("does not believe itself alone under torchrun's variables", function()
    local script = " luajit -e 'print(require(\"tycho\").dist.size())'"
    assert.matches(
      "one of 4 processes of torchrun.*mpirun %-n 4",
      (shell.run("RANK=1 WORLD_SIZE=4" .. script))
    )
    assert.equal("1\n", (shell.run("RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1" .. script)))
  end)

  it("says what to install if there is one", function()
    local output = shell.run(missing .. "PMI_SIZE=2 luajit -e 'require(\"tycho\").dist.init()'")
    assert.matches("cannot load the MPI plug%-in.*libopenmpi%-dev", output)
  end)
end)

if launcher.is_missing() then
  return
end

describe("a job", function()
  local folder = shell.folder()

  -- The launcher's time limit would give another status.
  local function expect_ended(output, status)
    assert.is_true(status ~= 0 and status ~= 124, output)
    assert.is_nil(output:find("went on"), output)
    return output
  end

  it("ends, naming the rank, on a Lua error in one", function()
    local output = expect_ended(
      launcher.lua(3, "if rank == 1 then error('spilt milk') end dist.barrier() print('went on')")
    )
    assert.matches("spilt milk", output)
    assert.matches("rank 1 of 3 failed", output)
  end)

  it("ends on an error in the middle of a backward pass", function()
    local source = [[
      local layers = ty.nn.Sequential(ty.nn.Linear(2, 2), ty.nn.Linear(2, 2))
      dist.DataParallel(layers, { bucket_cap_mb = 0 })
      local middle = layers[1](ty.ones(2))
      middle:register_hook(function() assert(rank == 0, "spilt milk") end)
      local loss = layers[2](middle):sum()
      pcall(loss.backward, loss)
      dist.barrier()
      print("went on")
    ]]
    assert.matches("cannot go on together", expect_ended(launcher.lua(2, source)))
  end)

  it("ends when one rank finishes while another waits for it", function()
    local output =
      expect_ended(launcher.lua(2, "if rank == 0 then dist.all_reduce(ty.ones(3)) print('went on') end"))
    assert.is_truthy(
      output:find("rank 1 has ended") or output:find("rank 1 is at the end of the program"),
      output
    )
    assert.matches("at all_reduce (sum) of float32[3]", output, 1, true)
  end)

  it("ends when a rank is killed, and leaves the last checkpoint whole", function()
    local source = [[
      local model = dist.DataParallel(ty.nn.Linear(300, 300))
      local checkpoints = ty.Checkpoints(%q, { model = model })
      for step = 1, 1e9 do
        model.module.bias:detach():fill_(step)
        model(ty.ones(300)):sum():backward()
        if step == 6 and rank == 2 then
          local ffi = require("ffi")
          ffi.cdef("int raise(int);")
          ffi.C.raise(9)
        end
        checkpoints:save({ step = step })
      end
    ]]
    assert.matches("rank 2 .*signal 9", expect_ended(launcher.lua(3, source:format(folder))))
    local model = ty.nn.Linear(300, 300)
    assert.same({ step = 5 }, (ty.Checkpoints(folder, { model = model }):restore()))
    assert.equal(5 * 300, model.bias:sum():item())
  end)

  it("is refused when the launcher's ranks are not all connected", function()
    local output =
      expect_ended(launcher.run(1, "env OMPI_COMM_WORLD_SIZE=4 luajit -e 'require(\"tycho\").dist.init()'"))
    assert.matches("4 ranks were launched, but MPI connects only 1", output)
  end)
end)
