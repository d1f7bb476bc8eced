local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_encoders")
local torch = require("spec.support.torch")
local transformers = require("spec.models.transformers")
local ty = require("tycho")

local with_transformers = transformers.has("transformers") and it or pending

local function settings(json)
  return select(2, ty.models.from_pretrained(tiny.vit(shell.folder(), json)))
end

local function noise(channels, height, width)
  return ty.randint(0, 255, { channels, height, width }):byte()
end

describe("the preprocessing of ViT and DINOv2", function()
  for _, json in ipairs({
    '{"size": 24}',
    '{"feature_extractor_type": "ViTFeatureExtractor", '
      .. '"size": {"height": 40, "width": 17}, "resample": 3, "image_std": [1, 2, 3]}',
    '{"image_processor_type": "ViTImageProcessorFast", '
      .. '"do_resize": false, "do_rescale": false, "do_center_crop": true, "crop_size": 50}',
    '{"image_processor_type": "BitImageProcessor", '
      .. '"size": {"shortest_edge": 31}, "crop_size": {"height": 28, "width": 24}}',
    '{"image_processor_type": "BitImageProcessor", '
      .. '"size": 20, "crop_size": 23, "resample": 0, "do_normalize": false, "rescale_factor": 0.01}',
  }) do
    with_transformers("gives the pixels of transformers for " .. json, function()
      ty.manual_seed(1)
      local about, copy = settings(json), tiny.vit(shell.folder(), "")
      local images = { noise(3, 37, 53), noise(3, 211, 90), noise(3, 16, 16) }
      local minor = torch.eval("import transformers; int(transformers.__version__.split('.')[1])")
      if json:find("Bit") and minor >= 27 then -- earlier versions take only RGB tensors
        images[4], images[5] = noise(1, 40, 40), noise(4, 40, 40)
      end
      about:save_pretrained(copy)
      local wanted = torch.eval(
        "import transformers\nprepare = transformers.AutoImageProcessor.from_pretrained(copy)\n"
          .. "prepare(images, return_tensors='pt').pixel_values",
        { copy = copy, images = images }
      )
      expect.close(wanted, about.preprocess(images), 1e-4)
      expect.close(wanted[2], about.preprocess(images[2]), 1e-4)
    end)
  end

  it("refuses by name what it does not support", function()
    for cause, json in pairs({
      DeiTImageProcessor = '{"image_processor_type": "DeiTImageProcessor"}',
      resample = '{"resample": 1}',
      longest_edge = '{"size": {"shortest_edge": 8, "longest_edge": 9}}',
      do_pad = '{"do_pad": true}',
      ["each side in size"] = '{"size": {"height": 8}}',
    }) do
      expect.error(function()
        settings(json)
      end, "preprocessor_config.json: ", cause)
    end
  end)

  it("serves a loader's workers", function()
    local about, root = settings('{"size": 8}'), shell.folder()
    shell.run(("mkdir %s/cats"):format(root))
    ty.image.save(root .. "/cats/1.png", noise(3, 20, 30))
    local batch = ty.data.Loader(ty.data.ImageFolder(root, about.preprocess), { workers = 1 }):iter()()
    expect.close(about.preprocess({ ty.image.load(root .. "/cats/1.png") }), batch, 0)
  end)
end)

devices.each("the preprocessing", function(device)
  it("takes bytes or floats, and comes within a step of a byte", function()
    local about, image = settings('{"size": 8}'), noise(3, 20, 30)
    expect.close(about.preprocess(image), about.preprocess(image:to(device)), 2.01 / 255)
    expect.close(about.preprocess(image), about.preprocess(image:to(device) / 255), 2.01 / 255)
    assert.same({ "LABEL_0", "LABEL_1" }, about.classes)
  end)
end)
