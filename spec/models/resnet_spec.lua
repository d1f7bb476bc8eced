local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_resnet")
local torch = require("spec.support.torch")
local ty = require("tycho")

local resnet = ty.models.resnet

devices.each("ResNet", function(device)
  for _, depth in ipairs({ 18, 50 }) do
    torch.it(depth .. " has the scores and gradients of torchvision's", function()
      ty.manual_seed(1)
      local model, x = resnet.new(depth, { num_classes = 7 }):double(), ty.randn(3, 3, 40, 40):double()
      local scores, grad = torch.eval(
        "import torchvision\nmodel = getattr(torchvision.models, name)(num_classes=7).double()\n"
          .. "model.load_state_dict(w)\ny = model(x)\ny.square().sum().backward()\ny, model.conv1.weight.grad",
        { name = "resnet" .. depth, w = model:state_dict(), x = x }
      )
      local got = model:to(device)(x:to(device))
      got:square():sum():backward()
      expect.close(scores, got, 1e-8)
      expect.close(grad, model.conv1.weight.grad, 1e-6)
    end)
  end
end)

describe("ty.models.resnet", function()
  local folder = shell.folder()

  it("has the published numbers of parameters", function()
    for depth, wanted in pairs({ [34] = 21797672, [101] = 44549160, [152] = 60192808 }) do
      local count = 0
      for _, parameter in ipairs(resnet.new(depth):parameters()) do
        count = count + parameter:numel()
        parameter:free()
      end
      assert.equal(wanted, count)
    end
  end)

  it("loads a folder, with its classes and its preprocessing", function()
    local saved = tiny.write(folder)
    local model, about = resnet.from_pretrained(folder)
    assert.is_false(model.training)
    assert.is_true(model.fc.weight:equal(saved.fc.weight))
    assert.same({ "ant", "bee", "class 3" }, about.classes)
    local grey = ty.full({ 3, 50, 90 }, 51, { dtype = "uint8" })
    expect.close(ty.full({ 3, 32, 32 }, (0.2 - 0.5) / 0.25), about.preprocess(grey))
  end)

  it("says what is wrong with a folder", function()
    for config, wanted in pairs({
      ['{"architecture": "resnet18", "num_classes": 4}'] = "fc.weight is float32[3, 512]",
      ['{"architecture": "resnet50d"}'] = "architecture in config.json must be timm's resnet18",
      ['{"model_type": "resnet"}'] = "architecture in config.json",
      ['{"architecture": "resnet18", "pretrained_cfg": {"crop_pct": 0}}'] = "crop_pct",
    }) do
      shell.write(folder .. "/config.json", config)
      expect.error(function()
        resnet.from_pretrained(folder)
      end, wanted)
    end
  end)
end)
