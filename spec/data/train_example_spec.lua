local devices = require("spec.support.devices")
local shell = require("spec.support.shell")
local ty = require("tycho")

devices.each("examples/train.lua", function(device)
  local folder = shell.folder()
  setup(function()
    shell.run(
      ("cp examples/train.lua %s; luajit spec/tool/small_fashion_mnist.lua %s/data"):format(folder, folder)
    )
  end)

  local function train(name, options, before)
    local command = "cd %s; luajit -e %s train.lua --data data --device %s --epochs 2 --batch-size 50 "
      .. "--checkpoints %s --output %s.safetensors %s"
    before = "require('tycho').set_deterministic(true) " .. (before or "")
    return shell.run(command:format(folder, shell.quote(before), device, name, name, options))
  end

  -- Presses Ctrl-C as the example asks about it for the 14th time.
  local interrupt = [[
    local ffi, ty, asked = require("ffi"), require("tycho"), 0
    local interrupted = ty.interrupted
    ffi.cdef("int raise(int)")
    function ty.interrupted()
      asked = asked + 1
      return (asked ~= 14 or ffi.C.raise(2)) and interrupted()
    end]]

  it("learns, saves at Ctrl-C, and resumes to the same weights", function()
    local printed, status = train("straight", "")
    assert.equal(0, status, printed)
    assert.matches(
      "Training on " .. device .. ".*epoch 2/2: loss 0%.%d+, test accuracy 100.00%%, %d+ images/s",
      printed
    )
    assert.same({ 10, 128 }, ty.load(folder .. "/straight.safetensors")["5.weight"].shape)
    printed, status = train("stopped", "", interrupt)
    assert.equal(130, status, printed)
    assert.matches("go on with %-%-resume", printed)
    printed = train("stopped", "--resume")
    assert.matches("Resuming from .*epoch 2/2", printed)
    assert.is_true(
      shell.read(folder .. "/straight.safetensors") == shell.read(folder .. "/stopped.safetensors")
    )
  end)

  it("explains a wrong option, device or folder in a few lines", function()
    for options, text in pairs({
      ["--lr fast"] = "positive number",
      ["--device tpu"] = "tpu",
      ["--data nowhere"] = "apt install",
    }) do
      local printed, status = train("wrong", options)
      assert.equal(1, status)
      assert.matches(text, printed)
      assert.is_nil(printed:find("traceback"))
    end
  end)
end)
