local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local launcher = require("spec.dist.launcher")
local shell = require("spec.support.shell")
local start = require("spec.dist.sharded_run")
local ty = require("tycho")

local SAMPLE = "spec/files/saved/checkpoint-3" -- from three ranks, after two steps

describe("a checkpoint in parts", function()
  local root = shell.folder()

  -- This process has no launcher, so its model is not sharded.
  local function expect_to_end_as_one_process(run, device)
    local wanted, got =
      start(root, device or "cpu").train_to(6).model:state_dict(), run.train_to(6).model:state_dict()
    for name, x in pairs(wanted) do
      expect.close(x:float(), got[name]:float(), 1e-4, name)
    end
  end

  it("of version 3 goes on in one process", function()
    local run = start(root, "cpu").restore(SAMPLE .. ".safetensors")
    assert.equal(2, run.progress.step)
    expect_to_end_as_one_process(run)
  end)

  it("is refused if a part is missing, damaged or another's, and nothing is restored", function()
    local part = root .. "/copy/checkpoint-3.part-%d.safetensors"
    local whole = shell.read(SAMPLE .. ".part-1.safetensors")
    for _, fault in ipairs({
      { "is missing" },
      { "checksum", whole:sub(1, -2) .. "x" },
      { "truncated", whole:sub(1, -2) },
      { "not the part that was saved", shell.read(SAMPLE .. ".part-0.safetensors") },
    }) do
      shell.run(("mkdir -p %s/copy && cp %s.* %s/copy && rm %s"):format(root, SAMPLE, root, part:format(1)))
      if fault[2] then
        shell.write(part:format(1), fault[2])
      end
      local run = start(root, "cpu")
      expect.error(function()
        run.restore(root .. "/copy/checkpoint-3.safetensors")
      end, part:format(1), fault[1])
      assert.equal(0.5, run.model.module.gain:item())
    end
  end)

  if launcher.is_missing() then
    return
  end

  local function launch(ranks, folder, device, source)
    local setup = "local folder = %q; local run = require('spec.dist.sharded_run')(folder, %q).restore()\n"
    return launcher.lua(ranks, setup:format(folder, device:match("%a+")) .. source)
  end

  local function listing(folder)
    return (shell.run("ls " .. folder):gsub("checkpoint%-0*", ""):gsub("%.safetensors\n", " "))
  end

  devices.each("after a kill", function(device)
    it("goes on with another number of ranks, to the weights of one process", function()
      local folder, sizes = root .. "/" .. device, launcher.sizes(device)
      local _, status = launch(
        sizes[#sizes],
        folder,
        device,
        [[
        run.train_to(2).save()
        local output = require("tycho.files.output")
        local write = output.write
        function output.write(path, pieces)
          local function kill()
            os.execute("kill -KILL $PPID")
          end
          pieces[#pieces + 1] = rank == dist.size() - 1 and { make = kill } or nil
          write(path, pieces)
        end
        run.train_to(3).save()
      ]]
      )
      assert.equal(128 + 9, status)
      assert.matches(" 1 ", listing(folder))
      local source = "dist.print(run.progress.step); run.train_to(4).save()"
      assert.same({ "2\n", 0 }, { launch(sizes[1], folder, device, source) })
      assert.equal(sizes[1] == 1 and "2.part-0 2 " or "2.part-0 2.part-1 2 ", listing(folder))
      local run = start(folder, device).restore()
      assert.equal(4, run.progress.step)
      expect_to_end_as_one_process(run, device)
    end)
  end)

  it("is whole at every moment of the next save, and keeps what each rank made of its parts", function()
    local folder = root .. "/moments"
    local printed, status = launch(
      2,
      folder,
      "cpu",
      [[
      run.train_to(1).save()
      local output, remove, moment = require("tycho.files.output"), os.remove, 0
      local function with_copies(fn)
        return function(...)
          local result = fn(...)
          moment = moment + 1
          os.execute(("cp -r %s %s-%d-%d 2>/dev/null"):format(folder, folder, rank, moment))
          return result
        end
      end
      local write = output.write
      output.write, os.remove = with_copies(write), with_copies(remove)
      run.train_to(2).save()
      output.write, os.remove = write, remove

      local own = { rows = run.model.module.first:parameters()[1]:detach():clone() }
      function own:state_dict()
        return { rows = self.rows }
      end
      function own:load_state_dict(state)
        self.rows = state.rows
      end
      local before, checkpoints = own.rows, ty.Checkpoints(folder .. "/own", { model = run.model, own = own })
      run.model.module.offset:fill_(7 + rank)
      checkpoints:save()
      own.rows = run.model.module.offset:zero_()
      checkpoints:restore()
      dist.print(dist.all_reduce(own.rows:equal(before) and run.model.module.offset[1]:item() == 7 + rank, "min"))

      local state = run.optimizer:state_dict()
      run.optimizer:load_state_dict(state)
      state.rank = 0
      local reasons = dist.all_gather(select(2, pcall(run.optimizer.load_state_dict, run.optimizer, state)) or "")
      dist.print(reasons[2])
    ]]
    )
    assert.equal(0, status, printed)
    assert.matches("^true\n.*the part of rank 0 of 2; ty.Checkpoints saves all", printed)
    local steps = {}
    for copy in shell.run(("ls -d %s-*"):format(folder)):gmatch("[^\n]+") do
      local run = start(copy, "cpu").restore()
      steps[#steps + 1] = run.progress.step
      run.save()
      assert.equal(#listing(copy) - 1, #tostring(run.progress.step + 1), listing(copy))
      expect_to_end_as_one_process(run)
    end
    assert.same({ 1, 2, 2, 2, 2, 1 }, steps)

    local model = start(root, "cpu").model
    ty.Checkpoints(folder .. "/own", { model = model }):restore()
    assert.equal(7, model.module.offset[1]:item())
    expect.error(function()
      ty.Checkpoints(folder .. "/own", { own = ty.Generator() }):restore()
    end, 'each rank had its own "own.rows", so it needs 2 ranks')
  end)
end)
