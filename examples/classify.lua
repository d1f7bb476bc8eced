-- Says what is in photos, with a pretrained ResNet. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local parser = argparse("classify.lua", "Names what is in each photo.")
parser:argument("photos", "JPEG, PNG or WebP files."):args("+")
parser:option(
  "--model",
  "One of timm's ResNets on the Hugging Face hub, or a folder.",
  "timm/resnet50.a1_in1k"
)
parser:option("--top", "How many guesses to print.", "5", tonumber)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

local function main()
  local device = options.device or ty.best_device()
  local model, about = ty.models.resnet.from_pretrained(options.model)
  model:to(device)
  for _, path in ipairs(options.photos) do
    local input = about.preprocess(ty.image.load(path, { channels = 3 })):unsqueeze(1):to(device)
    local chances, classes = model(input)[1]:softmax(1):topk(math.min(options.top, #about.classes))
    print(path)
    for i, class in ipairs(classes:totable()) do
      print(("%7.2f%%  %s"):format(100 * chances[i]:item(), about.classes[class]))
    end
  end
end

local ok, message = pcall(ty.no_grad, main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
