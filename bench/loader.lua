---Images a second from JPEG files through a random-resized crop, a flip and normalisation. Run it with tool/run.
local argparse = require("argparse")
local json = require("cjson")
local output = require("tycho.files.output")
local ty = require("tycho")

local F, T = ty.nn.functional, ty.image.transforms

local parser =
  argparse("loader.lua", "Times data.Loader on JPEG files, and prints a JSON line for each system.")
parser:option("--workers", "Threads, and the peer's processes.", "2", tonumber)
parser:option("--images", "How many photos of 500 x 375 to make.", "2048", tonumber)
parser:option("--folder", "An image folder to use instead.")
parser:option("--device", "Where the batches go.", "cpu")
parser:flag("--peer", "Also time torchvision, in $TYCHO_PYTHON or python3.")
local options = parser:parse()

local BATCH_SIZE, DISTINCT_PHOTOS = 64, 32

---Noise at every scale, which compresses to about 100 kB, as ImageNet's photos do.
---@return string
local function make_photo()
  local photo = ty.full({ 1, 3, 375, 500 }, 0.5)
  for side, strength in pairs({ [4] = 0.15, [16] = 0.08, [64] = 0.06, [256] = 0.06, [500] = 0.04 }) do
    photo = photo
      + F.interpolate(ty.randn(1, 3, side, side) * strength, { size = { 375, 500 }, mode = "bilinear" })
  end
  return ty.image.encode(photo[1], "jpeg", { quality = 92 })
end

---@param folder string
local function make_photos(folder)
  ty.manual_seed(1)
  output.make_folder(folder .. "/class")
  local photos = {}
  for i = 1, options.images do
    photos[i % DISTINCT_PHOTOS] = photos[i % DISTINCT_PHOTOS] or make_photo()
    local file = assert(io.open(("%s/class/%d.jpg"):format(folder, i), "wb"))
    file:write(photos[i % DISTINCT_PHOTOS])
    file:close()
  end
end

---The best of two epochs after the first.
---@param folder string
---@return number
local function images_a_second(folder)
  local normalize = T.Normalize({ 0.485, 0.456, 0.406 }, { 0.229, 0.224, 0.225 })
  local set =
    ty.data.ImageFolder(folder, T.Compose({ T.RandomResizedCrop(224), T.RandomHorizontalFlip(), normalize }))
  local settings =
    { batch_size = BATCH_SIZE, shuffle = true, workers = options.workers, device = options.device }
  local loader, rates = ty.data.Loader(set, settings), {}
  for epoch = 1, 3 do
    local timer, count = ty.timer(), 0
    for images in loader:iter() do
      count = count + #images
    end
    ty.synchronize(options.device)
    rates[epoch] = count / timer:stop()
  end
  return math.max(rates[2], rates[3])
end

local function quote(word)
  return "'" .. word:gsub("'", [['\'']]) .. "'"
end

local folder = options.folder or os.tmpname()
if not options.folder then
  os.remove(folder)
  make_photos(folder)
end
local rate = math.floor(images_a_second(folder))
print(
  json.encode({ system = "tycho", workers = options.workers, device = options.device, images_per_s = rate })
)
io.stdout:flush()
if options.peer then
  local python, script = os.getenv("TYCHO_PYTHON") or "python3", arg[0]:gsub("loader%.lua$", "peer_loader.py")
  os.execute(
    ("%s %s %s %d %s %d"):format(
      quote(python),
      quote(script),
      quote(folder),
      options.workers,
      quote(options.device),
      BATCH_SIZE
    )
  )
end
if not options.folder then
  os.execute("rm -r " .. quote(folder))
end
