---`ty.func.vmap`. The core does the batching: see core/backend/samples.h.
local check = require("tycho.check")
local modes = require("tycho.support.modes")
local native = require("tycho.native")
local nests = require("tycho.func.nests")
local pack = require("tycho.support.pack")
local recording = require("tycho.recording")
local ty = require("tycho")

---@class tycho.func
local func = {}

local function dims_at(dims, i)
  return type(dims) == "number" and dims or type(dims) == "table" and dims[i]
end

---Calls `fn(item, dim)` for the tensors in a list of arguments or results, and leaves the rest as they are.
---@param fn fun(x: tycho.Tensor, dim: integer): any
---@param list { n: integer, [integer]: any }
---@param dims any
local function each_mapped(fn, list, dims)
  local mapped = { n = list.n }
  for i = 1, list.n do
    local own = dims_at(dims, i)
    mapped[i] = list[i]
    if own then
      mapped[i] = nests.map(function(item, dim)
        if dim and check.is_tensor(item) then
          return fn(item, dim)
        end
        return item
      end, list[i], own)
    end
  end
  return mapped
end

local function check_dim(name, dim, rank, x)
  if type(dim) ~= "number" or dim % 1 ~= 0 or dim == 0 or math.abs(dim) > rank then
    check.fail(
      "vmap: %s has %s for %s; dimensions count from 1, and false stands for none",
      name,
      check.describe(dim),
      check.describe(x)
    )
  end
end

local function check_count(name, dims, count, noun)
  if type(dims) == "table" and table.maxn(dims) > count then
    check.fail("vmap: %s has %d entries, for %d %s", name, table.maxn(dims), count, noun)
  end
end

---@return integer
local function count_samples(args, in_dims)
  local first, count
  check_count("in_dims", in_dims, args.n, "arguments")
  each_mapped(function(x, dim)
    check_dim("in_dims", dim, x:dim(), x)
    first, count = first or x, count or x:size(dim)
    if x:size(dim) ~= count then
      check.fail(
        "vmap: %s has %d samples, but %s has %d; give in_dims false for an argument that all share",
        check.describe(first),
        count,
        check.describe(x),
        x:size(dim)
      )
    end
  end, args, in_dims)
  return count or check.fail("vmap: no argument is a tensor to map over")
end

local function call_and_stack(how, mapping, samples)
  local results = pack(how.func(unpack(samples, 1, samples.n)))
  check_count("out_dims", how.out_dims, results.n, "results")
  for i = 1, results.n do
    results[i] = nests.map(function(item, dim)
      if check.is_tensor(item) and not dim and mapping:holds(item) then
        check.fail("vmap: out_dims has no dimension for result %d, which differs among the samples", i)
      end
      return dim and check.is_tensor(item) and mapping:stack(item) or item
    end, results[i], dims_at(how.out_dims, i))
  end
  return results
end

---The results for `count` samples from `start` on, along their first dimensions.
local function run_chunk(how, args, start, count)
  local mapping, constants = native.new_mapping(count, how.randomness), {}
  local samples = each_mapped(function(x, dim)
    x = dim == 1 and x or x:movedim(dim, 1)
    local sample = mapping:unstack(x:size(1) == count and x or x:narrow(1, start, count))
    constants[#constants + 1] = not x.requires_grad and sample or nil
    return sample
  end, args, how.in_dims)
  local results = modes.with("vmap", modes.MAPPING, mapping, call_and_stack, how, mapping, samples)
  for _, sample in ipairs(constants) do
    if not sample.is_leaf then
      check.fail("vmap: the function wrote values that need a gradient into an argument; return them instead")
    end
  end
  return results
end

local function run_in_chunks(how, args, count)
  local pieces = {} -- for each tensor of the first chunk's results
  local state = how.randomness == "same" and ty.get_rng_state()
  local first
  for start = 1, count, how.chunk_size do
    if state then
      ty.set_rng_state(state)
    end
    local results = run_chunk(how, args, start, math.min(how.chunk_size, count - start + 1))
    first = first
      or each_mapped(function(y)
        pieces[y] = {}
        return y
      end, results, how.out_dims)
    nests.map(function(y, piece)
      table.insert(pieces[y] or {}, piece)
    end, first, results)
  end
  return each_mapped(function(y)
    return ty.cat(pieces[y])
  end, first, how.out_dims)
end

local read_vmap = check.signature(
  "vmap",
  "func in_dims? out_dims? randomness? * chunk_size?",
  { in_dims = 1, out_dims = 1, randomness = "error" }
)

---Turns a function of one sample into a function of a batch, which runs each operator once for all samples.
---`in_dims` and `out_dims` are the dimension of the samples, or a list with one for each argument or result, where
---`false` marks one that all share. `randomness` is "error", "different" or "same". `chunk_size` saves memory.
---
---    local dots = ty.func.vmap(ty.dot, { in_dims = { 1, false } })
---    dots(ty.randn(100, 3), ty.randn(3))
---@param ... any `func`, `in_dims`, `out_dims`, `randomness`, and by name `chunk_size`.
---@return function
function func.vmap(...)
  local how = read_vmap(...)
  check.callable("vmap: func", how.func)
  check.one_of("vmap: randomness", how.randomness, { "error", "different", "same" })
  if how.chunk_size ~= nil then
    check.positive_integer("vmap: chunk_size", how.chunk_size)
  end
  for _, name in ipairs({ "in_dims", "out_dims" }) do
    local dims = how[name]
    local is_list = check.is_plain_table(dims) and type(next(dims) or 1) == "number"
    check.that(type(dims) == "number" or is_list, "vmap: " .. name, "a dimension or a list", dims)
  end
  return recording.watching(how, "vmap", function(...)
    if recording.is_export() then
      check.fail("vmap: cannot be exported; write the function for a batch")
    end
    local args = pack(...)
    local count = count_samples(args, how.in_dims)
    local results = count > (how.chunk_size or count) and run_in_chunks(how, args, count)
      or run_chunk(how, args, 1, count)
    results = each_mapped(function(y, dim)
      check_dim("out_dims", dim, y:dim(), y)
      return dim == 1 and y or y:movedim(1, dim)
    end, results, how.out_dims)
    return unpack(results, 1, results.n)
  end)
end

return func
