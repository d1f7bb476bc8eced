---Making, casting, viewing, joining and indexing.
local product = require("tycho.onnx.operators.define").product
local values = require("tycho.onnx.export.values")

local op, cast, reshape = values.op, values.cast, values.reshape
local count_to = values.count_to

local rules = {}

local function each(names, rule)
  for name in names:gmatch("%S+") do
    rules[name] = rule
  end
end

-- ---- Making ----

local function filled(value, y)
  return op.Expand(cast(value, y.dtype), y.shape)
end

each("empty empty_like new_empty zeros zeros_like new_zeros zero_", function(_, y)
  return filled(0, y)
end)

each("ones ones_like new_ones", function(_, y)
  return filled(1, y)
end)

each("full full_like new_full", function(a, y)
  return filled(a.fill_value, y)
end)

function rules.fill_(a, y)
  return filled(a.value, y)
end

function rules.copy_(a, y)
  return filled(a.source, y)
end

each("arange range linspace", function(a, y)
  values.require(
    not (a.steps and (type(a.start) == "table" and a.start.shape or type(a.stop) == "table" and a.stop.shape)),
    "between tensors"
  )
  local step = a.step or (a.stop - a.start) / math.max(a.steps - 1, 1)
  local first = a.start or a.first
  local whole = tonumber(step) % 1 == 0 and tonumber(first) % 1 == 0
  return cast(count_to(y.shape[1]), whole and "int64" or "float64") * step + first
end)

function rules.eye(_, y)
  return op.Equal(op.Unsqueeze(count_to(y.shape[1]), { 1 }), count_to(y.shape[2]))
end

each("rand rand_like", function(_, y)
  return op.RandomUniformLike(filled(0, y))
end)

each("randn randn_like", function(_, y)
  return op.RandomNormalLike(filled(0, y))
end)

-- ---- Views and copies ----

each(
  "to type_as cpu cuda bool byte char short int long half bfloat16 float double clone contiguous detach",
  function(a)
    return a.x
  end
)

each("view view_as reshape reshape_as flatten unflatten squeeze", function(a, y)
  return reshape(a.x, y.shape)
end)

function rules.unsqueeze(a)
  return op.Unsqueeze(a.x, { a.dim })
end

each("expand expand_as broadcast_to", function(a, y)
  return op.Expand(a.x, y.shape)
end)

function rules.permute(a)
  return values.transpose(a.x, a.dims)
end

each("transpose t", function(a)
  return #a.x.shape < 2 and a.x or values.swap(a.x, #a.x.shape, a.dim0 or 0, a.dim1 or 1)
end)

function rules.movedim(a)
  local order, moved, next_kept = {}, {}, 0
  for i, source in ipairs(a.source) do
    order[a.destination[i] + 1], moved[source] = source, true
  end
  for d = 1, #a.x.shape do
    while not order[d] do
      order[d], next_kept = not moved[next_kept] and next_kept or nil, next_kept + 1
    end
  end
  return values.transpose(a.x, order)
end

local function slice(x, dim, start, stop, step)
  return op.Slice(x, { start }, { stop }, { dim }, { step or 1 })
end

function rules.slice(a)
  return slice(a.x, a.dim, math.max(a.start, 0), math.max(tonumber(a.stop), 0), a.step)
end

function rules.narrow(a)
  local start = a.start < 0 and a.start + a.x.shape[a.dim + 1] or a.start
  return slice(a.x, a.dim, start, start + a.length)
end

local function select_one(x, dim, index)
  return op.Gather(x, values.constant(index, "int64"), { axis = dim })
end

function rules.select(a)
  return select_one(a.x, a.dim, a.index)
end

function rules.unfold(a, y)
  local starts = op.Unsqueeze(count_to(y.shape[a.dim + 1]) * a.step, { 1 })
  local order = values.range(0, #y.shape - 1)
  table.insert(order, (table.remove(order, a.dim + 2)))
  return values.transpose(op.Gather(a.x, starts + count_to(a.size), { axis = a.dim }), order)
end

function rules.flip(a)
  local x = a.x
  for _, dim in ipairs(#x.shape > 0 and a.dims or {}) do
    x = slice(x, dim, -1, -2 ^ 62, -1)
  end
  return x
end

function rules.roll(a)
  local x = a.dims and a.x or op.Reshape(a.x, { -1 })
  for i, shift in ipairs(a.shifts) do
    local dim = a.dims and a.dims[i] or 0
    local size = a.dims and a.x.shape[dim + 1] or product(a.x.shape)
    x = op.Gather(x, op.Mod(count_to(size) - shift, size), { axis = dim })
  end
  return a.dims and x or reshape(x, a.x.shape)
end

function rules.tile(a, y)
  local times, lacking = {}, #y.shape - #a.x.shape
  for d = 1, #y.shape do
    times[d] = a.times[d - #y.shape + #a.times] or 1
  end
  return op.Tile(lacking > 0 and op.Unsqueeze(a.x, values.range(0, lacking - 1)) or a.x, times)
end

function rules.repeat_interleave(a, y)
  values.require(not values.is(a.repeats), "with a tensor of repeats")
  local dim = a.dim or 0
  return op.Gather(
    a.dim and a.x or op.Reshape(a.x, { -1 }),
    count_to(y.shape[dim + 1]) / a.repeats,
    { axis = dim }
  )
end

function rules.tril(a)
  return op.Trilu(a.x, values.constant(a.diagonal, "int64"), { upper = 0 })
end

function rules.triu(a)
  return op.Trilu(a.x, values.constant(a.diagonal, "int64"), { upper = 1 })
end

function rules.pad(a)
  local rank, pads, x = #a.x.shape, {}, a.x
  for d = 1, rank do
    local before, after = a.pad[2 * (rank - d) + 1] or 0, a.pad[2 * (rank - d) + 2] or 0
    pads[d], pads[rank + d] = before, after
    if a.mode == "circular" and (before ~= 0 or after ~= 0) then
      local size = a.x.shape[d]
      x = op.Gather(x, op.Mod(count_to(size + before + after) - before, size), { axis = d - 1 })
    end
  end
  local mode = a.mode == "replicate" and "edge" or a.mode
  return mode == "circular" and x or op.Pad(x, pads, cast(a.value, x.dtype), { mode = mode })
end

-- ---- Joining and cutting ----

local function concat(list, dim, y, prepare)
  local inputs = {}
  for i, x in ipairs(list) do
    inputs[i] = prepare(cast(x, y.dtype))
  end
  inputs[#inputs + 1] = { axis = dim }
  return op.Concat(unpack(inputs))
end

function rules.cat(a, y)
  return concat(a.tensors, a.dim, y, function(x)
    return x
  end)
end

function rules.stack(a, y)
  return concat(a.tensors, a.dim, y, function(x)
    return op.Unsqueeze(x, { a.dim })
  end)
end

each("split chunk", function(a, ...)
  local sizes = {}
  for i, y in ipairs({ ... }) do
    sizes[i] = y.shape[a.dim + 1]
  end
  return op.Split(a.x, sizes, { axis = a.dim, outputs = #sizes })
end)

function rules.unbind(a, ...)
  local pieces = {}
  for i = 1, select("#", ...) do
    pieces[i] = select_one(a.x, a.dim, i - 1)
  end
  return unpack(pieces)
end

-- ---- Indexing ----

local function indices(positions)
  values.require(positions.dtype ~= "bool", "with a mask")
  positions = cast(positions, "int64")
  return positions - cast(op.Greater(positions, 0), "int64")
end

-- An id of 0, as from a tokenizer that counts from there, must fail. Gather would take it for the last.
function rules.embedding(a)
  values.require(not a.max_norm, "with max_norm")
  local ids = cast(a.input, "int64")
  return op.Gather(a.weight, op.Where(op.Greater(ids, 0), ids - 1, a.weight.shape[1]))
end

function rules.index_select(a)
  return op.Gather(a.x, op.Reshape(indices(a.index), { -1 }), { axis = a.dim })
end

function rules.take(a)
  return op.Gather(op.Reshape(a.x, { -1 }), indices(a.index))
end

function rules.gather(a)
  values.require(#a.x.shape > 0 and #a.index.shape > 0, "of a single number")
  return op.GatherElements(a.x, indices(a.index), { axis = a.dim })
end

local function scattered(a, reduction)
  local shape, source = a.index.shape, cast(a.src, a.x.dtype)
  local start = {}
  for d = 1, #shape do
    start[d] = 0
  end
  source = #source.shape == 0 and op.Expand(source, shape) or op.Slice(source, start, shape)
  return op.ScatterElements(a.x, indices(a.index), source, { axis = a.dim, reduction = reduction })
end

function rules.scatter(a)
  return scattered(a, "none")
end

function rules.scatter_add(a)
  return scattered(a, "add")
end

local function scattered_slices(a, source, reduction)
  values.require(#a.x.shape > 0 and #source.shape == #a.x.shape, "of a single number")
  local along = {}
  for d = 1, #a.x.shape do
    along[d] = d == a.dim + 1 and -1 or 1
  end
  local index = op.Expand(op.Reshape(indices(a.index), along), source.shape)
  source = a.alpha and source * a.alpha or source
  return op.ScatterElements(a.x, index, source, { axis = a.dim, reduction = reduction })
end

function rules.index_add(a)
  return scattered_slices(a, cast(a.source, a.x.dtype), "add")
end

function rules.index_copy(a)
  return scattered_slices(a, cast(a.source, a.x.dtype), "none")
end

function rules.diff(a, y)
  values.require(not a.prepend and not a.append, "with prepend or append")
  local x = cast(a.x, y.dtype == "bool" and "int32" or y.dtype)
  values.require(y.dtype ~= "bool" or a.n < 2, "of booleans, repeated")
  for _ = 1, a.n do
    x = slice(x, a.dim, 1, 2 ^ 62) - slice(x, a.dim, 0, -1)
  end
  return x
end

-- Each value is compared with the whole of its row.
function rules.searchsorted(a, y)
  values.require(type(a.values) == "table" and not a.sorter, "of a number, or with a sorter")
  values.require(a.values.dtype == a.sorted_sequence.dtype, "of two dtypes")
  local row = #a.sorted_sequence.shape > 1 and op.Unsqueeze(a.sorted_sequence, { -2 }) or a.sorted_sequence
  local is_right = a.right or a.side == "right"
  local is_after = op[is_right and "Less" or "LessOrEqual"](op.Unsqueeze(a.values, { -1 }), row)
  return cast(op.ReduceSum(cast(op.Not(is_after), "int64"), { -1 }, { keepdims = 0 }) + 1, y.dtype)
end

-- x's elements at paired positions. Their dimensions replace those indexed if these are neighbours, or else lead.
local function picked(x, rank, list, dims)
  dims = dims or values.range(0, #list - 1)
  if #list == 1 then
    return op.Gather(x, indices(list[1]), { axis = dims[1] })
  end
  local zeros, paired, order, indexed, columns = 0, 0, { unpack(dims) }, {}, {}
  for i, positions in ipairs(list) do
    zeros, paired, indexed[dims[i]] = indices(positions) * 0 + zeros, math.max(paired, #positions.shape), true
  end
  for i, positions in ipairs(list) do
    columns[i] = op.Unsqueeze(indices(positions) + zeros, { -1 })
  end
  for d = 0, rank - 1 do
    order[#order + 1] = not indexed[d] and d or nil
  end
  columns[#columns + 1] = { axis = -1 }
  local y = op.GatherND(values.transpose(x, order), op.Concat(unpack(columns)))
  local back = values.range(0, rank - #list + paired - 1)
  for d = 1, dims[#dims] - dims[1] == #dims - 1 and dims[1] or 0 do
    table.insert(back, d, table.remove(back, paired + d))
  end
  return values.transpose(y, back)
end

function rules.index(a)
  return picked(a.x, #a.x.shape, a.indices, a.dims)
end

function rules.index_put(a, y)
  local source, first = cast(a.values, y.dtype), a.indices[1]
  if first.dtype == "bool" and #a.indices == 1 and #source.shape == 0 and not a.accumulate then
    local rank, last = #y.shape, (a.dims and a.dims[1] or 0) + #first.shape
    return op.Where(last < rank and op.Unsqueeze(first, values.range(last - rank, -1)) or first, source, a.x)
  end
  local places = picked(reshape(count_to(product(y.shape)), y.shape), #y.shape, a.indices, a.dims)
  local updates = op.Reshape(op.Expand(source, op.Shape(places)), { -1 })
  local reduction = a.accumulate and "add" or "none"
  return reshape(
    op.ScatterElements(
      op.Reshape(a.x, { -1 }),
      op.Reshape(places, { -1 }),
      updates,
      { reduction = reduction }
    ),
    y.shape
  )
end

function rules.one_hot(a, y)
  return op.Equal(op.Unsqueeze(cast(a.x, "int64"), { -1 }), count_to(y.shape[#y.shape]) + 1)
end

return rules
