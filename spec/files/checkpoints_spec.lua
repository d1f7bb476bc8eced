local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local saved = require("spec.files.saved_value")
local shell = require("spec.support.shell")
local ty = require("tycho")

describe("ty.Checkpoints", function()
  local root, count, folder = shell.folder(), 0, nil
  before_each(function()
    count = count + 1
    folder = ("%s/%d/run"):format(root, count)
  end)
  local function listing()
    return (shell.run("ls " .. folder):gsub("checkpoint%-0*(%d+)%.safetensors\n", "%1 "))
  end

  devices.each("a run", function(device)
    it("of ten steps, a kill and ten more equals one of twenty, bit for bit", function()
      local function run(name, rest)
        return shell.run(
          ("luajit spec/files/resumable_run.lua %s/%s %s %s; exit $?"):format(folder, name, device, rest)
        )
      end
      assert.same({ "from step 0\n", 0 }, { run("straight", "0") })
      assert.equal(128 + 9, select(2, run("killed", "2 12")))
      assert.same({ "from step 10\n", 0 }, { run("killed", "3") })
      local final = folder .. "/%s/final.safetensors"
      assert.is_true(shell.read(final:format("straight")) == shell.read(final:format("killed")))
    end)
  end)

  for version = 1, 2 do
    it("goes on from a checkpoint of version " .. version, function()
      local objects, step = saved.run()
      local path = ("spec/files/saved/checkpoint-%d.safetensors"):format(version)
      assert.same({ step = 2 }, (ty.Checkpoints(folder, objects):restore(path)))
      local got = { step(), step(), objects.model.weight:item(), objects.optimizer.lr }
      objects, step = saved.run()
      step()
      step()
      expect.close({ step(), step(), objects.model.weight:item(), objects.optimizer.lr }, got)
    end)
  end

  it("refuses a checkpoint with any byte damaged, and restores nothing of it", function()
    local model = ty.nn.Linear(2, 1)
    local checkpoints = ty.Checkpoints(folder, { model = model })
    local path = checkpoints:save({ step = 1 })
    local whole = shell.read(path)
    model.weight.data:zero_()
    for at = 1, #whole do
      shell.write(
        path,
        whole:sub(1, at - 1) .. string.char(bit.bxor(whole:byte(at), 2 ^ (at % 8))) .. whole:sub(at + 1)
      )
      expect.error(function()
        checkpoints:restore()
      end, path)
    end
    assert.same({ { 0, 0 } }, model.weight:totable())
  end)

  it("removes what a kill left behind", function()
    local checkpoints = ty.Checkpoints(folder, {}, { keep = 1 })
    local first = checkpoints:save()
    local content = shell.read(first)
    checkpoints:save()
    shell.write(first, content)
    shell.write(folder .. "/checkpoint-000003.safetensors.77-0.partial", "")
    checkpoints = ty.Checkpoints(folder, {}, { keep = 1 })
    checkpoints:restore()
    checkpoints:save()
    assert.equal("3 ", listing())
  end)

  it("puts an unseeded split back, with no loader among its objects", function()
    local function start(seed)
      ty.manual_seed(seed)
      local _, valid = ty.data.split(ty.data.TensorDataset(ty.range(1, 1000)), { 999, 1 })
      return valid, ty.Checkpoints(folder, {})
    end
    local valid, checkpoints = start(1)
    checkpoints:save()
    local resumed, again = start(2)
    again:restore()
    assert.equal(valid:get(1):item(), resumed:get(1):item())
  end)

  it("keeps the last few and the best, also across runs", function()
    local checkpoints = ty.Checkpoints(folder, {}, { keep = 2 })
    assert.is_nil(checkpoints:restore())
    for step, loss in ipairs({ 3, 1, 0 / 0, 2, 4 }) do
      checkpoints:save({ step = step }, loss)
    end
    assert.equal("2 4 5 ", listing())
    checkpoints = ty.Checkpoints(folder, {}, { keep = 2 })
    assert.same({ step = 5 }, (checkpoints:restore()))
    checkpoints:save({ step = 6 }, ty.tensor(1.5))
    assert.equal("2 5 6 ", listing())
    assert.same({ step = 2 }, (checkpoints:restore("best")))
    checkpoints:save({ step = 7 }, 0.5)
    assert.equal("6 7 ", listing())
  end)

  it("leaves those of an earlier run that it did not go on from", function()
    for _ = 1, 2 do
      local checkpoints = ty.Checkpoints(folder, {}, { keep = 1 })
      checkpoints:save()
      checkpoints:save()
    end
    assert.equal("2 4 ", listing())
  end)

  it("passes over a file of the user's with a similar name", function()
    local checkpoints = ty.Checkpoints(folder, {})
    checkpoints:save({ step = 1 })
    ty.save(folder .. "/checkpoint-500.safetensors", ty.ones(1))
    assert.same({ step = 1 }, (checkpoints:restore()))
  end)

  it("takes the highest score as the best in the mode max", function()
    local checkpoints = ty.Checkpoints(folder, {}, { keep = 1, mode = "max" })
    for _, accuracy in ipairs({ 0.1, 0.9, 0.5 }) do
      checkpoints:save({}, accuracy)
    end
    assert.equal("2 3 ", listing())
  end)

  it("names a checkpoint that is cut short, and one that does not fit", function()
    local model = ty.nn.Linear(2, 2)
    local path = ty.Checkpoints(folder, { model = model }):save()
    expect.error(function()
      ty.Checkpoints(folder, { model = ty.nn.Linear(3, 2) }):restore()
    end, path, "model", "float32[2, 3]")
    expect.error(function()
      ty.Checkpoints(folder, { net = model }):restore()
    end, path, '"net"')
    shell.write(path, shell.read(path):sub(1, -2))
    expect.error(function()
      ty.Checkpoints(folder, { model = model }):restore()
    end, path, "truncated")
  end)
end)

describe("ty.defer_interrupts", function()
  it("turns Ctrl-C and SIGTERM into a flag while its function runs", function()
    for _, signal in ipairs({ 2, 15 }) do
      local printed = shell.lua(([[
        local ffi, ty = require("ffi"), require("tycho")
        ffi.cdef("int raise(int)")
        ty.defer_interrupts(function()
          print(ty.interrupted(), ffi.C.raise(%d), ty.interrupted())
        end)
        print(ty.interrupted())]]):format(signal))
      assert.equal("false\t0\ttrue\nfalse\n", printed)
    end
  end)
end)
