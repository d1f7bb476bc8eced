-- Published models against timm. TYCHO_TEST_MODELS lists their names, since they must be downloaded.
local devices = require("spec.support.devices")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

local names = os.getenv("TYCHO_TEST_MODELS") or ""
if not names:find("resnet") then
  return pending("pretrained ResNets: set TYCHO_TEST_MODELS, as to timm/resnet18.a1_in1k")
end

local reference = [[
import timm, PIL.Image
model = timm.create_model("hf_hub:" + name, pretrained=True).eval()
x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(PIL.Image.open(path).convert("RGB"))
x, model(x[None])
]]

-- Smooth colours with sharp edges, of a shape that needs both resizing and cropping.
local function picture()
  ty.manual_seed(1)
  local smooth =
    ty.nn.functional.interpolate(ty.rand(1, 3, 6, 9), { size = { 333, 517 }, mode = "bilinear" })[1]
  smooth[{ {}, { 100, 200 }, { 150, 300 } }] = 0.9
  return smooth
end

for name in names:gmatch("[^,]*resnet[^,]*") do
  devices.each(name, function(device)
    local model, about = ty.models.resnet.from_pretrained(name)
    local path = shell.folder() .. "/picture.png"

    local function scores(x)
      return ty.no_grad(model:to(device), x:unsqueeze(1):to(device)):to("cpu")
    end

    torch.it("prepares a picture and scores it as timm does", function()
      ty.image.save(path, picture())
      local input, wanted = torch.eval(reference, { name = name, path = path })
      assert.near(0, (scores(input) - wanted):abs():amax():item(), 1e-3)
      -- Pillow's weights are fixed-point, so a value halfway between two bytes may round the other way.
      local gap = (about.preprocess(ty.image.load(path)) - input):abs()
      assert.is_true(gap:amax():item() < 1.001 / 255 / 0.224)
      assert.is_true(gap:gt(1e-5):sum():item() < gap:numel() / 5000)
    end)

    it("names ImageNet's classes", function()
      assert.same({ 1000, "tench", "tabby", "toilet tissue" }, {
        #about.classes,
        about.classes[1],
        about.classes[282],
        about.classes[1000],
      })
    end)
  end)
end
