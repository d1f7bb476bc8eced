---Data sets, loaders, and the files that they come from. Each part loads on first use.
---@class tycho.data
local data = {}

---The file that is, or holds, each name.
local homes = {
  CsvDataset = "csv.dataset",
  Dataset = "dataset",
  ImageFolder = "image_folder",
  JsonLinesDataset = "json_lines",
  Loader = "loader",
  RecordReader = "records.reader",
  RecordWriter = "records.writer",
  TensorDataset = "tensor_dataset",
  TextDataset = "text_dataset",
  WeightedRandomSampler = "weighted_sampler",
  categories = "categories",
  cifar10 = "collections",
  cifar100 = "collections",
  concat = "dataset",
  default_collate = "collate",
  fashion_mnist = "collections",
  filter = "dataset",
  map = "dataset",
  mnist = "collections",
  pad_collate = "collate",
  pad_sequence = "collate",
  read_csv = "csv.read",
  split = "dataset",
  subset = "dataset",
  write_csv = "csv.write",
}

return setmetatable(data, {
  lazy = { homes },
  __index = function(_, name)
    if homes[name] then
      local home = require("tycho.data." .. homes[name])
      data[name] = type(home) == "table" and rawget(home, name) or home
      return data[name]
    end
  end,
})
