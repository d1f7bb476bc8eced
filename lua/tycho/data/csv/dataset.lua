local TensorDataset = require("tycho.data.tensor_dataset")
local categories = require("tycho.data.categories")
local check = require("tycho.check")
local class = require("tycho.support.class")
local csv = require("tycho.data.csv.read")
local ty = require("tycho")

---The rows of a CSV file. A sample is a float32 vector of features and, if one is named, a `label` (a class,
---counted from 1) or a `target` (a float32 vector of one number). Other options are `read_csv`'s.
---
---    local set = data.CsvDataset("iris.csv", { label = "species" })
---@class tycho.data.CsvDataset: tycho.data.TensorDataset
---@field features string[] Default: every other column, except a first one without a name.
---@field classes? (string|number)[] Default: the label column's values, sorted.
---@overload fun(path: string, options?: table): tycho.data.CsvDataset
local CsvDataset = class(TensorDataset)

local NAME = "data.CsvDataset"

local read_options = check.signature(
  NAME,
  "* features? label? target? classes? "
    .. "delimiter? decimal? quote? encoding? skip? header? names? types? missing? ragged?"
)

---A column of codes such as 007 as numbers, or nil if it has other text.
local function from_codes(texts)
  local values = {}
  for row, text in ipairs(texts) do
    values[row] = text == "" and 0 / 0 or #text < 16 and text:find("^[%d.eE+-]+$") and tonumber(text)
    if not values[row] then
      return nil
    end
  end
  return ty.tensor(values, { dtype = "float64" })
end

local function numbers(path, columns, names)
  local list = {}
  for i, name in ipairs(names) do
    local column = check.is_tensor(columns[name]) and columns[name] or from_codes(columns[name])
    if not column then
      local text =
        '%s: column %s holds text; leave it out of `features`, or make it a "number" in `types` to find the cell'
      check.fail(text, path, check.describe(name))
    end
    ---@cast column tycho.Tensor
    list[i] = column:to("float32")
  end
  check.that(#list > 0, NAME .. ": features", "at least one column", names)
  return ty.stack(list, 2):contiguous()
end

---@param path string
---@param ... table
function CsvDataset:init(path, ...)
  local options = read_options(...)
  local features, label, target, classes = options.features, options.label, options.target, options.classes
  options.features, options.label, options.target, options.classes = nil, nil, nil, nil
  check.that(not (label and target), NAME .. ": target", "absent when there is a label", target)
  check.list(NAME .. ": features", features or {})
  local answer = label or target
  if features then
    options.columns = { unpack(features) }
    options.columns[#features + 1] = answer
  end
  local columns, names, index = csv.read_with_index(path, options)
  if answer and not columns[answer] then
    check.fail("%s: it has no column %s", path, check.describe(answer))
  end
  self.features = {}
  for _, name in ipairs(names) do
    self.features[#self.features + 1] = name ~= answer and (features or name ~= index) and name or nil
  end
  local tensors = { numbers(path, columns, self.features), target and numbers(path, columns, { target }) }
  if label then
    tensors[2], self.classes = categories(columns[label], classes)
  end
  TensorDataset.init(self, unpack(tensors))
end

return CsvDataset
