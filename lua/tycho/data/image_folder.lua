local Dataset = require("tycho.data.dataset")
local check = require("tycho.check")
local class = require("tycho.support.class")
local native = require("tycho.native")
local transforms = require("tycho.image.transforms")
local ty = require("tycho")

---The JPEG, PNG and WebP files below a folder, labelled by the subfolder that they are in. `get` gives the image, after
---`transform`, and its label. Classes are numbered from 1 in the order of their names.
---
---    local set = data.ImageFolder("photos/train", { transform = T.RandomResizedCrop(224) })
---@class tycho.data.ImageFolder: tycho.data.Dataset
---@field classes string[]
---@field class_to_idx table<string, integer>
---@field paths string[]
---@field labels tycho.Tensor
---@field channels integer
---@field transform? function
---@overload fun(root: string, options?: { transform?: function, channels?: integer, skip_unsupported?: boolean }): self
local ImageFolder = class(Dataset)

local endings = { jpg = true, jpeg = true, jpe = true, jfif = true, png = true, webp = true }
local unsupported_endings = { bmp = true, pgm = true, ppm = true, tif = true, tiff = true }

local function sorted_names(folder)
  local names = native.list_folder(folder)
  table.sort(names)
  return names
end

---`above` holds the folders that lead here, since a link may lead back to one of them.
local function add_images(folder, identity, above, paths, unsupported)
  above[identity] = true
  for _, name in ipairs(sorted_names(folder)) do
    local path = folder .. "/" .. name
    local kind, _, inner = native.describe_path(path)
    if kind == "folder" and not above[inner] then
      add_images(path, inner, above, paths, unsupported)
    elseif kind ~= "folder" and endings[name:lower():match("%.(%w+)$")] then
      paths[#paths + 1] = path
    elseif kind ~= "folder" and unsupported_endings[name:lower():match("%.(%w+)$")] then
      unsupported[#unsupported + 1] = path
    end
  end
  above[identity] = nil
end

local read = check.signature(
  "data.ImageFolder",
  "root transform? * channels? skip_unsupported?",
  { channels = 3, skip_unsupported = false }
)

---@param ... any
function ImageFolder:init(...)
  local args, labels, unsupported = read(...), {}, {}
  check.type("data.ImageFolder: skip_unsupported", args.skip_unsupported, "boolean")
  check.positive_integer("data.ImageFolder: channels", args.channels)
  check.range("data.ImageFolder: channels", args.channels, 1, 4)
  if args.transform then
    check.callable("data.ImageFolder: transform", args.transform)
  end
  self.transform, self.channels = args.transform, args.channels
  self.classes, self.class_to_idx, self.paths = {}, {}, {}
  for _, name in ipairs(sorted_names(args.root)) do
    local folder = args.root:gsub("/$", "") .. "/" .. name
    local kind, _, identity = native.describe_path(folder)
    if kind == "folder" and name ~= "__MACOSX" then
      table.insert(self.classes, name)
      self.class_to_idx[name] = #self.classes
      add_images(
        folder,
        identity,
        { [select(3, native.describe_path(args.root))] = true },
        self.paths,
        unsupported
      )
      for i = #labels + 1, #self.paths do
        labels[i] = #self.classes
      end
    end
  end
  if #unsupported > 0 and not args.skip_unsupported then
    local text =
      "data.ImageFolder: %d images, such as %s, are not JPEG, PNG or WebP; convert them, or pass %s"
    check.fail(text, #unsupported, unsupported[1], "skip_unsupported = true")
  elseif #self.paths == 0 then
    check.fail(
      "data.ImageFolder: found no images in %s; they go in a subfolder for each class, as in cat/1.jpg",
      args.root
    )
  end
  self.labels = ty.tensor(labels, { dtype = "int64" })
end

---@return integer
function ImageFolder:size()
  return #self.paths
end

---The steps that follow decoding, if all of them run in C.
---@return string?
---@nodoc
function ImageFolder:recipe()
  return not self.transform and "" or transforms.recipe_of(self.transform)
end

---@param i integer
---@return tycho.Tensor image, integer label
function ImageFolder:get(i)
  self:check_position(i)
  local recipe = self:recipe()
  local image = native.load_transformed(self.paths[i], self.channels, recipe or "")
  return recipe and image or self.transform(image), self.labels[i]:item() --[[@as integer]]
end

return ImageFolder
