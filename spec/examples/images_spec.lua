local devices = require("spec.support.devices")
local runner = require("spec.examples.runner")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_resnet")
local ty = require("tycho")

devices.each("the image examples", function(device)
  local folder, run = shell.folder(), runner(device)

  it("classify names the classes that resnet_finetune has taught", function()
    tiny.write(folder)
    for channel, colour in ipairs({ "red", "green" }) do
      shell.run(("mkdir -p %s/photos/%s"):format(folder, colour))
      for i = 1, 10 do
        local image = ty.rand(3, 40, 48) * 0.3
        image[channel]:add_(0.6)
        ty.image.save(("%s/photos/%s/%d.jpg"):format(folder, colour, i), image)
      end
    end
    -- Batch norm's running statistics take some 30 steps to forget their start.
    local options = "@/photos --model @ --output @/new/tuned --epochs 15 --batch-size 8"
    local trained = run("resnet_finetune", (options:gsub("@", folder)))
    assert.matches("accuracy 100.0%%[^\n]*\nSaved", trained)
    local output =
      run("classify", (("--model @/new/tuned @/photos/red/1.jpg @/photos/green/1.jpg"):gsub("@", folder)))
    assert.matches("red/1.jpg\n[ %d.]+%%  red\n[ %d.]+%%  green\n.*green/1.jpg\n[ %d.]+%%  green\n", output)
    assert.matches("absent.jpg", run("classify", ("--model %s absent.jpg"):format(folder), 1))
  end)

  it("vae learns, and draws its samples", function()
    shell.run("luajit spec/tool/small_fashion_mnist.lua " .. folder)
    local output = run(
      "vae",
      (("--data @ --output @/a.png --epochs 6 --hidden 32 --batch-size 50 --lr 0.01"):gsub("@", folder))
    )
    -- An even grey costs 784 ln 2 = 543, and the mean image 150.
    assert.is_true(tonumber(output:match(".*test loss ([%d.]+)")) < 150, output)
    assert.same({ 1, 242, 242 }, ty.image.load(folder .. "/a.png").shape)
  end)
end)
