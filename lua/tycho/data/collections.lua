---Well-known data sets, from the files that their authors publish. Nothing is downloaded.
local Source = require("tycho.files.source")
local TensorDataset = require("tycho.data.tensor_dataset")
local check = require("tycho.check")
local native = require("tycho.native")
local ty = require("tycho")

local collections = {}

local function words(text)
  local list = {}
  for word in text:gmatch("[^,\r\n]+") do
    list[#list + 1] = word
  end
  return list
end

local function find_file(folder, name)
  for _, variant in ipairs({ name, name .. ".gz", (name:gsub("%-idx", ".idx")) }) do
    if native.describe_path(folder .. "/" .. variant) == "file" then
      return folder .. "/" .. variant
    end
  end
end

local function open_file(folder, name)
  return Source.open(find_file(folder, name) or folder .. "/" .. name):unpacked()
end

---The folder that holds `about.file`: the one given, else one under TYCHO_DATA or /usr/share/datasets.
local function find_folder(about, given)
  local roots, own = { given }, os.getenv("TYCHO_DATA")
  if given then
    check.type(about.owner .. ": the folder", given, "string")
  else
    roots[1] = own and own ~= "" and own .. "/" .. about.folder or nil
    roots[#roots + 1] = "/usr/share/datasets/" .. about.folder
  end
  for _, root in ipairs(roots) do
    for _, inner in ipairs({ "", "/" .. about.folder, "/" .. about.unpacks_to }) do
      if find_file(root .. inner, about.file) then
        return root .. inner
      end
    end
  end
  local text = "%s: found no %s in %s. To get it, %s and pass their folder, as in %s(folder)"
  check.fail(text, about.owner, about.file, table.concat(roots, " or "), about.advice, about.owner)
end

local function labelled_images(source, images, labels, classes)
  source:expect(#images == #labels, "it has %d labels for %d images", #labels, #images)
  source:expect(labels:ge(#classes):sum():item() == 0, "a label is beyond the %d classes", #classes)
  local set = TensorDataset(ty.div(images, 255), labels:to("int64") + 1) --[[@as any]]
  set.classes = classes
  return set
end

local function read_idx(source, rank)
  source:check_range(0, 4)
  if source:unsigned(0, 4, true) ~= 0x800 + rank then
    source:fail("not an IDX file of bytes in %d dimensions", rank)
  end
  local shape = {}
  for d = 1, rank do
    shape[d] = source:unsigned(4 * d, 4, true)
  end
  return source:tensor(4 + 4 * rank, "uint8", shape)
end

local function read_mnist(about, given)
  about.file = "train-images-idx3-ubyte"
  local folder, sets = find_folder(about, given), {}
  for i, part in ipairs({ "train", "t10k" }) do
    local images = read_idx(open_file(folder, part .. "-images-idx3-ubyte"), 3)
    local labels = open_file(folder, part .. "-labels-idx1-ubyte")
    sets[i] = labelled_images(labels, images:unsqueeze(2), read_idx(labels, 1), words(about.classes))
  end
  return sets[1], sets[2]
end

---Zalando's Fashion-MNIST: float32 [1, 28, 28] images in 0..1 and labels 1..10, named in the sets' `classes`.
---
---    local train, test = data.fashion_mnist()
---@param folder? string Default: fashion-mnist in TYCHO_DATA, else Debian's package.
---@return tycho.data.TensorDataset train, tycho.data.TensorDataset test
function collections.fashion_mnist(folder)
  return read_mnist({
    owner = "data.fashion_mnist",
    folder = "fashion-mnist",
    unpacks_to = "FashionMNIST/raw",
    classes = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
    advice = "run `sudo apt install dataset-fashion-mnist`, or download the four .gz files from "
      .. "https://github.com/zalandoresearch/fashion-mnist",
  }, folder)
end

---MNIST, in the same form. The digit d has the label d + 1.
---
---    local train, test = data.mnist()
---@param folder? string Default: mnist in TYCHO_DATA.
---@return tycho.data.TensorDataset train, tycho.data.TensorDataset test
function collections.mnist(folder)
  return read_mnist({
    owner = "data.mnist",
    folder = "mnist",
    unpacks_to = "MNIST/raw",
    classes = "0,1,2,3,4,5,6,7,8,9",
    advice = "download MNIST's four ubyte.gz files",
  }, folder)
end

local CIFAR_PIXELS = 3 * 32 * 32

---Each record is `about.label_bytes` labels, the finest last, and an image.
local function read_cifar_part(about, folder, names, classes)
  local parts, width, source = {}, about.label_bytes + CIFAR_PIXELS, nil
  for i, name in ipairs(words(names)) do
    source = open_file(folder, name)
    parts[i] = source:tensor(0, "uint8", { math.ceil(source.size / width), width })
  end
  local records = ty.cat(parts)
  local images = records:narrow(2, about.label_bytes + 1, CIFAR_PIXELS):reshape(#records, 3, 32, 32)
  return labelled_images(source, images, records:select(2, about.label_bytes), classes)
end

local function read_cifar(about, given)
  about.file = about.test
  about.advice = "unpack the files of the binary version from https://www.cs.toronto.edu/~kriz/cifar.html"
  local folder = find_folder(about, given)
  local names = open_file(folder, about.names)
  local classes = words(names:string(0, names.size))
  return read_cifar_part(about, folder, about.train, classes),
    read_cifar_part(about, folder, about.test, classes)
end

---CIFAR-10, from its binary version: float32 [3, 32, 32] images in 0..1 and labels 1..10.
---
---    local train, test = data.cifar10()
---@param folder? string Default: cifar-10 in TYCHO_DATA.
---@return tycho.data.TensorDataset train, tycho.data.TensorDataset test
function collections.cifar10(folder)
  return read_cifar({
    owner = "data.cifar10",
    folder = "cifar-10",
    unpacks_to = "cifar-10-batches-bin",
    label_bytes = 1,
    train = "data_batch_1.bin,data_batch_2.bin,data_batch_3.bin,data_batch_4.bin,data_batch_5.bin",
    test = "test_batch.bin",
    names = "batches.meta.txt",
  }, folder)
end

---CIFAR-100, in the same form, with its fine labels 1..100.
---
---    local train, test = data.cifar100()
---@param folder? string Default: cifar-100 in TYCHO_DATA.
---@return tycho.data.TensorDataset train, tycho.data.TensorDataset test
function collections.cifar100(folder)
  return read_cifar({
    owner = "data.cifar100",
    folder = "cifar-100",
    unpacks_to = "cifar-100-binary",
    label_bytes = 2,
    train = "train.bin",
    test = "test.bin",
    names = "fine_label_names.txt",
  }, folder)
end

return collections
