local check = require("tycho.check")
local class = require("tycho.support.class")
local job = require("tycho.support.job")
local native = require("tycho.native")
local random_splits = require("tycho.support.random_splits")
local sampling = require("tycho.data.sampling")
local ty = require("tycho")

---Samples by position. Any table with `size` and `get` will do; Tycho's own also have the methods below, which
---are functions of `ty.data` too.
---
---    data.TensorDataset(ty.randn(8, 2)):map(ty.abs):get(1)
---@class tycho.data.Dataset
---@field size fun(self: tycho.data.Dataset): integer
---@field get fun(self: tycho.data.Dataset, i: integer): ...
---@operator len: integer
local Dataset = class(function(_, key)
  return type(key) == "number" and check.fail("a data set's sample is set:get(%s), not set[%s]", key, key)
    or nil
end, "set")

---Checks that `set` is a data set, and returns its size.
---@param owner string
---@param set any
---@return integer
---@nodoc
function Dataset.measure(owner, set)
  local is_set = (type(set) == "table" or class.fields(set)) and set.size and set.get
  local wanted = "a table with the methods size() and get(i) (a method needs a colon, as in set:map(fn))"
  check.that(is_set, owner .. ": the data set", wanted, set)
  local size = set:size()
  check.natural(owner .. ": the data set's size()", size)
  return size
end

---@private
function Dataset:__tostring()
  return ("Dataset: %d samples"):format(self:size())
end

---@param i any
function Dataset:check_position(i)
  if not (type(i) == "number" and i >= 1 and i <= self:size() and i % 1 == 0) then
    check.fail(
      "get: there is no sample %s; the data set has %d, counted from 1",
      check.describe(i),
      self:size()
    )
  end
end

local Mapped = class(Dataset)

function Mapped:init(base, fn)
  self.base, self.fn = base, fn
end

function Mapped:size()
  return self.base:size()
end

function Mapped:get(i)
  return self.fn(self.base:get(i))
end

local Subset = class(Dataset)

function Subset:init(base, positions, split)
  self.base, self.positions, self.split_from = base, positions, split or {}
end

function Subset:size()
  return #self.positions
end

function Subset:get(i)
  self:check_position(i)
  self.split_from.was_read = true
  return self.base:get(self.positions[i]:item())
end

local Joined = class(Dataset)

---Sets that number their classes by themselves, such as two folders of which one lacks a class, may disagree.
local function check_labels(sets)
  local label_of = {}
  for i, set in ipairs(sets) do
    while getmetatable(set) == Subset do
      set = set.base
    end
    for label, name in ipairs(type(set.classes) == "table" and set.classes or {}) do
      label_of[name] = label_of[name] or label
      if set.classes[label_of[name]] ~= name then
        local text = "data.concat: the class %s has the label %d in set %d but %d before it; "
          .. "give the sets the same classes, or relabel one with :map"
        check.fail(text, check.describe(name), label, i, label_of[name])
      end
    end
  end
end

function Joined:init(sets)
  check.list("data.concat: the sets", sets)
  self.sets, self.ends = {}, { [0] = 0 }
  for i, set in ipairs(sets) do
    self.sets[i], self.ends[i] = set, self.ends[i - 1] + Dataset.measure("data.concat", set)
  end
  check_labels(sets)
end

function Joined:size()
  return self.ends[#self.sets]
end

function Joined:get(i)
  self:check_position(i)
  local part = 1
  while i > self.ends[part] do
    part = part + 1
  end
  return self.sets[part]:get(i - self.ends[part - 1])
end

---A list or tensor of positions in a set of `size` samples, as an int64 tensor of its own on the CPU.
---@param name string
---@param positions integer[]|tycho.Tensor
---@param size integer
---@return tycho.Tensor
---@nodoc
function Dataset.read_positions(name, positions, size)
  local given = type(positions) == "table" and ty.tensor(positions, { dtype = "float64" }) or positions
  check.that(
    check.is_tensor(given) and given:dim() == 1,
    name,
    "a list or a tensor of one dimension",
    positions
  )
  ---@cast given tycho.Tensor
  check.that(given.dtype ~= "bool", name, "whole numbers", given)
  check.that(
    given.dtype ~= "uint8",
    name,
    "int64, as :long() gives, since uint8 may be meant as a mask",
    given
  )
  local numbers = given:detach():to("cpu"):to("float64")
  local fits = numbers:eq(numbers:clamp(1, math.max(size, 1)):floor())
  if #numbers > 0 and (size == 0 or not fits:all():item()) then
    local i = fits:to("uint8"):argmin():item()
    check.fail("%s: item %d is %s, but samples count from 1 to %d", name, i, numbers[i]:item(), size)
  end
  return numbers:to("int64"):contiguous()
end

---The set beneath any subsets, and where `positions` lie in it.
---@param set tycho.data.Dataset
---@param positions tycho.Tensor
---@return tycho.data.Dataset, tycho.Tensor
---@nodoc
function Dataset.resolve(set, positions)
  while getmetatable(set) == Subset do
    ---@cast set any
    set.split_from.was_read = true
    set, positions = set.base, native.upload_rows(set.positions, positions, 1, #positions)
  end
  return set, positions
end

---A checksum of the positions of every subset that `set` is made of.
---@param set any
---@param so_far? integer
---@return integer
---@nodoc
function Dataset.selection(set, so_far)
  local own = getmetatable(set)
  so_far = own == Subset and native.crc32(set.positions, so_far) or so_far or 0
  for _, part in ipairs(own == Joined and set.sets or (own == Subset or own == Mapped) and { set.base } or {}) do
    so_far = Dataset.selection(part, so_far)
  end
  return so_far
end

---The samples `fn(set:get(i))`, each made when it is asked for.
---
---    data.map(data.TensorDataset(ty.randn(8, 2)), ty.abs)
---@param set tycho.data.Dataset
---@param fn function
---@return tycho.data.Dataset
function Dataset.map(set, fn)
  Dataset.measure("data.map", set)
  check.callable("data.map: fn", fn)
  return Mapped(set, fn)
end

---The samples at `positions`, in that order.
---
---    data.subset(data.TensorDataset(ty.randn(8, 2)), { 1, 5, 8 })
---@param set tycho.data.Dataset
---@param positions integer[]|tycho.Tensor
---@return tycho.data.Dataset
function Dataset.subset(set, positions)
  local size = Dataset.measure("data.subset", set)
  return Subset(set, Dataset.read_positions("data.subset: positions", positions, size))
end

---The samples for which `keep(set:get(i))` is true. It reads every sample once, now.
---
---    data.filter(data.TensorDataset(ty.randn(8)), function(x) return x:item() > 0 end)
---@param set tycho.data.Dataset
---@param keep fun(...: any): boolean|tycho.Tensor
---@return tycho.data.Dataset
function Dataset.filter(set, keep)
  local size, kept = Dataset.measure("data.filter", set), {}
  check.callable("data.filter: keep", keep)
  for i = 1, size do
    local verdict = keep(set:get(i))
    if check.is_tensor(verdict) then -- to Lua every tensor is true
      verdict = (verdict --[[@as tycho.Tensor]]):ne(0):item()
    end
    kept[#kept + 1] = verdict and i or nil
  end
  return Dataset.subset(set, kept)
end

local function part_sizes(lengths, size)
  local total, sizes, left = 0, {}, size
  for _, length in ipairs(lengths) do
    check.range("data.split: each length", length, 0)
    total = total + length
  end
  local are_fractions = math.abs(total - 1) < 1e-9
  if not are_fractions and total ~= size then
    check.fail("data.split: the lengths add up to %g; they must add up to 1 or to the size, %d", total, size)
  end
  for i, length in ipairs(lengths) do
    sizes[i] = are_fractions and math.floor(length * size + 1e-9) or length
    check.natural("data.split: each length", sizes[i])
    left = left - sizes[i]
  end
  for i = 1, left do
    sizes[i] = sizes[i] + 1
  end
  return sizes
end

local function shuffle(size, seed)
  return sampling.apart(function()
    sampling.seed(seed, 0, 0)
    return ty.randperm(size)
  end)
end

local split_options = check.signature("data.split", "* shuffle? seed?", { shuffle = true })

---Splits a set at random, or in order with `shuffle = false`, into parts that share no sample. Without a seed,
---all ranks take rank 0's split, and a restored run that of the saved one.
---
---    local train, valid = data.split(set, { 0.9, 0.1 }, { seed = 1 })
---@param set tycho.data.Dataset
---@param lengths number[] Fractions that add up to 1, or counts that add up to the size.
---@param options? { shuffle?: boolean, seed?: integer }
---@return tycho.data.Dataset ...
function Dataset.split(set, lengths, options)
  local size, args = Dataset.measure("data.split", set), split_options(options)
  check.type("data.split: lengths", lengths, "table")
  check.list("data.split: lengths", lengths)
  local sizes, parts, first = part_sizes(lengths, size), {}, 1
  check.natural("data.split: seed", args.seed or 0)
  local seed = args.shuffle and (args.seed or job.all_gather(sampling.new_seed())[1])
  local split = { order = seed and shuffle(size, seed) or ty.arange(1, size + 1), shuffle = shuffle }
  if seed then
    random_splits.add(split, seed, args.seed ~= nil)
  end
  for i, count in ipairs(sizes) do
    parts[i] = count > 0 and Subset(set, split.order:narrow(1, first, count), split)
      or Dataset.subset(set, {})
    first = first + count
  end
  return unpack(parts)
end

---The samples of several sets, one set after another. Takes the sets, or one list of them.
---
---    data.concat(data.TensorDataset(ty.ones(4)), data.TensorDataset(ty.zeros(2)))
---@param ... tycho.data.Dataset|tycho.data.Dataset[]
---@return tycho.data.Dataset
function Dataset.concat(...)
  local first = ...
  local is_list = select("#", ...) == 1 and type(first) == "table" and not first.get
  return Joined(is_list and first or { n = select("#", ...), ... })
end

return Dataset
