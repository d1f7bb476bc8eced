local Dataset = require("tycho.data.dataset")
local Epoch = require("tycho.data.epoch")
local check = require("tycho.check")
local class = require("tycho.support.class")
local job = require("tycho.support.job")
local random_splits = require("tycho.support.random_splits")
local recording = require("tycho.recording")
local sampling = require("tycho.data.sampling")
local ty = require("tycho")

---@class tycho.data.Sampler Chooses an epoch's samples. Both generators are seeded before `positions` is called.
---@field size fun(self: tycho.data.Sampler): integer
---@field positions fun(self: tycho.data.Sampler, epoch: integer): integer[]|tycho.Tensor

---@class tycho.data.LoaderOptions
---@field batch_size? integer For each rank. Default 1.
---@field shuffle? boolean
---@field sampler? tycho.data.Sampler In place of `shuffle`.
---@field drop_last? boolean Leave out a last batch that is not full.
---@field collate? fun(samples: any[]): ...
---@field workers? integer Threads that make batches. Default 0: the calling thread makes them.
---@field prefetch_factor? integer Batches that each worker keeps ready. Default 2.
---@field device? string Where the batches' tensors go.
---@field seed? integer Default: drawn from Tycho's generator, on rank 0.
---@field rank? integer Which share of each batch of `batch_size * world_size` samples to give, from 0.
---@field world_size? integer Both default to `ty.dist`'s, once it has been initialised.

---Gives a data set's samples in batches. The same seed gives the same batches with any number of workers.
---
---    for x, y in data.Loader(set, { batch_size = 128, shuffle = true }):iter() do end
---@class tycho.data.Loader: tycho.data.LoaderOptions
---@field set tycho.data.Dataset
---@field epoch integer The epoch in progress or, before `iter`, the one to come. Counts from 1.
---@field private start integer Where in its epoch the first `iter` starts.
---@field private current? tycho.data.Epoch
---@field private is_drained_by_hand? boolean Whether a loop other than `for` has run to an epoch's end.
---@field private assumed_ranks? integer
---@field private splits tycho.SplitRecord[]
---@field private dtypes table<string, string> What each field of numbers has become.
---@operator len: integer
---@overload fun(set: tycho.data.Dataset, options?: tycho.data.LoaderOptions): tycho.data.Loader
local Loader = class(nil, "loader")

local STATE_VERSION = 2 -- 1 had no splits, selection or dtypes
local MAX_WORKERS = 256

local function refuse_while_recording()
  if recording.active() then
    check.fail("data.Loader: a compiled function would replay one batch for ever; pass it each batch instead")
  end
end

local read_options = check.signature(
  "data.Loader",
  "batch_size? * shuffle? sampler? drop_last? collate? workers? prefetch_factor? device? seed? rank? world_size?",
  {
    batch_size = 1,
    shuffle = false,
    drop_last = false,
    workers = 0,
    prefetch_factor = 2,
  }
)

local function check_options(options)
  for _, name in ipairs({ "batch_size", "prefetch_factor", "world_size" }) do
    check.positive_integer("data.Loader: " .. name, options[name])
  end
  for _, name in ipairs({ "workers", "rank", "seed" }) do
    check.natural("data.Loader: " .. name, options[name])
  end
  check.range("data.Loader: workers", options.workers, 0, MAX_WORKERS)
  check.range("data.Loader: rank", options.rank, 0, options.world_size - 1)
  check.type("data.Loader: shuffle", options.shuffle, "boolean")
  check.type("data.Loader: drop_last", options.drop_last, "boolean")
  if options.collate then
    check.callable("data.Loader: collate", options.collate)
  end
  local sampler = options.sampler
  if sampler then
    local fits = (type(sampler) == "table" or class.fields(sampler)) and sampler.size and sampler.positions
    check.that(fits, "data.Loader: sampler", "a table with the methods size() and positions(epoch)", sampler)
    check.that(not options.shuffle, "data.Loader: shuffle", "false when a sampler sets the order", true)
  end
end

---@param set tycho.data.Dataset
---@param ... tycho.data.LoaderOptions
function Loader:init(set, ...)
  Dataset.measure("data.Loader", set)
  local options = read_options(...)
  local rank, ranks = job.rank(), job.size()
  local is_own_cluster = (options.rank or rank) == rank and (options.world_size or ranks) == ranks
  if not options.seed then
    options.seed = sampling.new_seed()
    options.seed = ranks > 1 and is_own_cluster and ty.dist.broadcast(options.seed) or options.seed
  end
  self.assumed_ranks = not options.world_size and ranks or nil
  options.world_size = options.world_size or ranks
  options.rank = options.rank or options.world_size == 1 and 0 or rank
  options.device = options.device and ty.empty({ 0 }, { device = options.device }).device
  check_options(options)
  for name, value in pairs(options) do
    self[name] = value
  end
  self.set, self.epoch, self.start = set, 1, 0
  self.splits, self.dtypes = random_splits.so_far(), {}
end

---@private
---@return integer
function Loader:sample_count()
  return (self.sampler or self.set):size()
end

---How many batches a whole epoch has.
---
---    local steps = 10 * loader:size()
---@return integer
function Loader:size(...)
  check.no_more("size", ...)
  local count, step = self:sample_count(), self.batch_size * self.world_size
  local has_tail = count % step > (count < step and self.rank or self.world_size - 1)
  return math.floor(count / step) + (has_tail and not self.drop_last and 1 or 0)
end

---@private
---@return tycho.Tensor
function Loader:order()
  local size = Dataset.measure("data.Loader", self.set)
  sampling.seed(self.seed, self.epoch, 0)
  if self.sampler then
    return Dataset.read_positions(
      "data.Loader: the sampler's positions",
      self.sampler:positions(self.epoch),
      size
    )
  end
  return self.shuffle and ty.randperm(size) or ty.arange(1, size + 1)
end

---Whether a `for` statement called the iterator that calls this, directly or through a few others.
local function is_called_by_for()
  for level = 2, 6 do
    local frame = debug.getinfo(level, "n")
    if not frame or frame.name == "(for generator)" then
      return frame ~= nil
    end
  end
  return false
end

---Starts an epoch or, after `load_state_dict`, goes on with one.
---
---    for x in loader:iter() do print(x.shape) end
---@return fun(): ...
function Loader:iter(...)
  check.no_more("iter", ...)
  refuse_while_recording()
  if (self.assumed_ranks or job.size()) ~= job.size() then
    check.fail("data.Loader: it was made before ty.dist.init(); make it after, or give it world_size = 1")
  elseif self.current then
    self:close()
    self.epoch, self.start, self.current = self.epoch + 1, 0, nil
  end
  local set, order = Dataset.resolve(self.set, sampling.apart(self.order, self))
  local plan = { set = set, order = order, seed = self.seed, epoch = self.epoch }
  plan.collate, plan.device, plan.dtypes = self.collate, self.device, self.dtypes
  local epoch = Epoch(self, plan, self.start)
  if epoch:span(self.start) then
    epoch:fill()
  end
  self.current = epoch
  return function()
    refuse_while_recording()
    local batch = epoch:next()
    if not batch then
      epoch.is_over, self.is_drained_by_hand = true, self.is_drained_by_hand or not is_called_by_for()
    elseif not epoch:span(epoch.position) then -- the last: will its caller come back to find the end?
      epoch.is_over = not (self.is_drained_by_hand or is_called_by_for())
    end
    if batch then
      return unpack(batch, 1, batch.n)
    end
  end
end

---@private
function Loader.__call()
  check.fail("data.Loader: a loop over a loader is written `for x, y in loader:iter() do`")
end

---@private
function Loader:__tostring()
  return ("Loader: %d batches of %d, epoch %d"):format(self:size(), self.batch_size, self.epoch)
end

---Ends the workers of an epoch that was left early. The next `iter`, or the collector, does so too.
---
---    loader:close()
function Loader:close(...)
  check.no_more("close", ...)
  if self.current then
    self.current:stop()
  end
end

---The place after the last batch handed out. A loop's epoch is over only once it has found no further batch, so
---a run that is saved on the last one still does what follows the loop.
---
---    ty.save("loader.safetensors", loader:state_dict())
---@return table
function Loader:state_dict(...)
  check.no_more("state_dict", ...)
  local state = { version = STATE_VERSION, seed = self.seed, epoch = self.epoch, position = self.start }
  state.samples, state.selection = self:sample_count(), Dataset.selection(self.set)
  state.splits, state.dtypes = random_splits.state(self.splits), {}
  for field, dtype in pairs(self.dtypes) do
    state.dtypes[field] = dtype
  end
  if self.current and self.current.is_over then
    state.epoch, state.position = self.epoch + 1, 0
  elseif self.current then
    state.position = self.current:span(self.current.position) and self.current.position or self.current.total
  end
  return state
end

---Makes the next `iter` go on from a saved place.
---
---    loader:load_state_dict(loader:state_dict())
---@param state table From `state_dict`, with any batch size and number of workers or ranks.
function Loader:load_state_dict(state)
  local name = "data.Loader:load_state_dict: "
  check.type(name .. "the state", state, "table")
  check.that(
    state.version == 1 or state.version == STATE_VERSION,
    name .. "the state's version",
    "1 or 2",
    state.version
  )
  for _, field in ipairs({ "seed", "epoch", "position", "samples" }) do
    check.natural(name .. field, state[field])
  end
  local dtypes = {}
  check.type(name .. "dtypes", state.dtypes or {}, "table")
  for field, dtype in pairs(state.dtypes or {}) do
    check.one_of(name .. "each dtype", dtype, { "int64", "float32" })
    dtypes[field] = dtype
  end
  local is_as_long = state.samples == self:sample_count()
  if state.position > 0 and not is_as_long then
    check.fail("%sthe state is from an epoch of %d samples, not %d", name, state.samples, self:sample_count())
  end
  random_splits.restore(self.splits, state.splits or {})
  local selection = Dataset.selection(self.set)
  if is_as_long and selection > 0 and (state.selection or 0) ~= 0 and state.selection ~= selection then
    check.fail(
      "%sthe state is from another subset of the samples; choose them with the same seed as then",
      name
    )
  end
  self:close()
  self.seed, self.epoch, self.start, self.current = state.seed, state.epoch, state.position, nil
  self.dtypes = dtypes
end

return Loader
