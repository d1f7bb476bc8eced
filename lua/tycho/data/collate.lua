---Joining samples into a batch.
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local ffi = require("ffi")
local pack = require("tycho.support.pack")
local structure = require("tycho.files.structure")
local ty = require("tycho")

local collate = {}

local function kind_of(value)
  return check.is_tensor(value) and "tensor" or ffi.istype("int64_t", value) and "number" or type(value)
end

local function refuse(items, i, field, advice)
  local first, other = check.describe(items[1]), check.describe(items[i])
  check.fail(
    "cannot batch %s: it is %s in the batch's sample 1, but %s in sample %d%s",
    field,
    first,
    other,
    i,
    advice
  )
end

---Images keep their channels innermost.
local function stack(items, field)
  local first = items[1]
  local described = check.describe(first)
  for i, x in ipairs(items) do
    if check.describe(x) ~= described then
      refuse(items, i, field, "; resize or crop images, and give sequences collate = data.pad_collate()")
    end
  end
  if first:dim() ~= 3 or first:stride(1) ~= 1 or first:is_contiguous() then
    return ty.stack(items)
  end
  local pixels = {}
  for i, x in ipairs(items) do
    pixels[i] = x:permute(2, 3, 1)
  end
  return ty.stack(pixels):permute(1, 4, 2, 3)
end

---While a loader's batch is made: the dtypes that its fields of numbers have had, and those they get now.
---@type { earlier: table<string, string>, chosen: table<string, string>, calls: integer }?
local loading

local function join_numbers(items, field)
  local key = loading and (loading.calls > 1 and ("%s in call %d"):format(field, loading.calls) or field)
  local dtype = loading and loading.earlier[key] or "int64"
  for _, value in ipairs(items) do
    if type(value) == "number" and not (value % 1 == 0 and math.abs(value) <= 2 ^ 53) then
      dtype = "float32"
    end
  end
  if loading then
    loading.chosen[key] = dtype
  end
  return ty.tensor(items, { dtype = dtype })
end

local function join(items, count, field, join_tensors)
  local kind = kind_of(items[1])
  for i = 2, count do
    if kind_of(items[i]) ~= kind then
      refuse(items, i, field, "")
    end
  end
  if kind == "tensor" then
    return join_tensors(items, field)
  elseif kind == "number" then
    return join_numbers(items, field)
  elseif kind == "boolean" then
    return ty.tensor(items)
  elseif kind ~= "table" then
    return items
  end
  local joined = {}
  for _, item in ipairs(items) do
    for key in pairs(item) do
      joined[key] = true
    end
  end
  for _, key in ipairs(structure.sorted_keys(joined)) do -- so that the same sequence is the first in every run
    local column = {}
    for i = 1, count do
      column[i] = items[i][key]
    end
    joined[key] = join(column, count, ("%s[%s]"):format(field, check.describe(key)), join_tensors)
  end
  return joined
end

local function join_samples(samples, join_tensors)
  check.list("collate: the samples", samples)
  if loading then
    loading.calls = loading.calls + 1
  end
  local batch = join(samples, #samples, "sample", join_tensors)
  if type(samples[1]) == "table" and getmetatable(samples[1]) == collate.Several then
    return unpack(batch, 1, table.maxn(batch))
  end
  return batch
end

---Runs a loader's `collate`. A field of numbers that was float32 `earlier` stays so, even where all are whole.
---@param fn function
---@param samples any[]
---@param earlier table<string, string>
---@return table results Those of `errors.catch`, packed.
---@return table<string, string> dtypes
---@nodoc
function collate.run(fn, samples, earlier)
  local outer, own = loading, { earlier = earlier, chosen = {}, calls = 0 }
  loading = own
  local results = pack(errors.catch(fn, samples))
  loading = outer
  return results, own.chosen
end

---Marks a list as the several results of one `get`.
collate.Several = {}

---Joins a list of samples as a loader does by default: tensors are stacked, numbers become an int64 tensor if all
---are whole and otherwise a float32 one, tables are joined field by field, and strings stay a list.
---
---    data.default_collate({ ty.ones(3), ty.zeros(3) })
---@param samples any[]
---@return any ...
function collate.default_collate(samples)
  return join_samples(samples, stack)
end

local read_padding = check.signature(
  "data.pad_sequence",
  "sequences batch_first? padding_value?",
  { batch_first = false, padding_value = 0 }
)

---Stacks tensors whose first sizes differ, filling the ends of the shorter ones. Returns the batch, which is
---[longest, count, ...] or with `batch_first` [count, longest, ...], and the int64 lengths.
---
---    data.pad_sequence({ ty.ones(3), ty.ones(5) }, true)
---@overload fun(sequences: tycho.Tensor[], batch_first?: boolean, padding_value?: number): tycho.Tensor, tycho.Tensor
function collate.pad_sequence(...)
  local args = read_padding(...)
  local sequences, lengths, longest = args.sequences, {}, 0
  check.that(
    type(sequences) == "table" and #sequences > 0,
    "data.pad_sequence: sequences",
    "a list",
    sequences
  )
  check.list("data.pad_sequence: sequences", sequences)
  for i, x in ipairs(sequences) do
    check.that(
      check.is_tensor(x) and x:dim() > 0,
      "data.pad_sequence: each sequence",
      "a tensor with rows",
      x
    )
    if check.describe(x):gsub("%[%d+", "") ~= check.describe(sequences[1]):gsub("%[%d+", "") then
      refuse(sequences, i, "the sequence", "; only the first size may differ")
    end
    lengths[i], longest = #x, math.max(longest, #x)
  end
  local padded, like = {}, { dtype = sequences[1].dtype, device = sequences[1].device }
  for i, x in ipairs(sequences) do
    local filling = ty.full({ longest - #x, unpack(x.shape, 2) }, args.padding_value, like)
    padded[i] = ty.cat({ x, filling })
  end
  return ty.stack(padded, args.batch_first and 1 or 2), ty.tensor(lengths, { dtype = "int64" })
end

local function padding_for(values, field)
  if type(values) ~= "table" then
    return values
  end
  local name = field:match('%["([^"]*)"%]$')
  local value = name and values[name] or values[tonumber(field:match("^sample%[(%d+)%]")) or 1]
  if not value and #values == 0 then
    check.fail("data.pad_collate: padding_value has no value for %s", field)
  end
  return value
end

local read_values = check.signature("data.pad_collate", "* padding_value?", { padding_value = 0 })

---Makes a `collate` function that pads every tensor with rows to the longest in its batch, batch first. The
---lengths of the sample's first sequence, by place and then by name, follow the batch as one more result.
---
---    for tokens, labels, lengths in data.Loader(set, { collate = data.pad_collate() }):iter() do end
---@param options? { padding_value?: number|table<integer|string, number> } One value, or one for each result of `get` or named field.
---@return fun(samples: any[]): ...
function collate.pad_collate(options)
  if type(options) == "table" and not rawequal(options[1], nil) then
    check.fail("data.pad_collate makes the function: write collate = data.pad_collate()")
  end
  local values = read_values(options).padding_value
  return function(samples)
    local first_lengths
    local batch = {
      join_samples(samples, function(items, field)
        if items[1]:dim() == 0 then
          return stack(items, field)
        end
        local padded, lengths = collate.pad_sequence(items, true, padding_for(values, field))
        first_lengths = first_lengths or lengths
        return padded
      end),
    }
    batch[#batch + 1] = first_lengths
    return unpack(batch)
  end
end

return collate
