---The ways in which a loader gets its batches. A feed is asked for spans of the epoch, and gives their batches in
---the same order, with their uploads started.
local TensorDataset = require("tycho.data.tensor_dataset")
local batch = require("tycho.data.batch")
local errors = require("tycho.support.errors")
local map_tensors = require("tycho.support.map_tensors")
local native = require("tycho.native")

---@class tycho.data.Feed
---@field ask fun(first: integer, count: integer) Announces a span, well before it is taken.
---@field take fun(first: integer, count: integer): tycho.data.Batch
---@field stop fun()
---@field is_parents? fun(): boolean Whether its threads stayed behind when this process was forked.

local function nothing() end

local function rows_of(plan, x, first, count)
  if x.device == "cpu" and x:is_contiguous() then
    return native.upload_rows(x, plan.order, first, count, plan.device)
  end
  local rows = x:detach():index_select(1, plan.order:narrow(1, first, count):to(x.device))
  return native.start_upload(rows, plan.device)
end

---A copy of a few rows is quicker than handing it to a thread.
local function gathering(plan)
  local function take(first, count)
    local made = { n = #plan.set.tensors }
    for i, x in ipairs(plan.set.tensors) do
      made[i] = rows_of(plan, x, first, count)
    end
    return made
  end
  return { ask = nothing, take = take, stop = nothing }
end

local function on_this_thread(plan)
  local function upload(x)
    return native.start_upload(x, plan.device)
  end
  local function take(first, count)
    local made = batch.make(plan, first, count)
    batch.note_dtypes(plan, made)
    return map_tensors(made, upload)
  end
  return { ask = nothing, take = take, stop = nothing }
end

local function on_workers(plan, workers, describe_job, finish)
  return {
    ask = function(first, count)
      workers:submit(describe_job(first, count))
    end,
    take = function(first, count)
      repeat -- in short waits, which lets Ctrl-C through
      until workers:wait(0.1)
      local bytes, tensors = workers:take(plan.device)
      return finish(bytes, tensors, first, count)
    end,
    stop = function()
      workers:stop()
    end,
    is_parents = function()
      return workers:is_parents()
    end,
  }
end

local function on_lua_workers(plan, count)
  local workers = require("tycho.workers.threads").start(count, {
    value = plan,
    root = { owner = "data.Loader", name = "loader", remedy = "use workers = 0" },
    runner = "tycho.data.worker",
  })
  return on_workers(plan, workers, function(first, size)
    return require("string.buffer").encode({ first = first, count = size, dtypes = plan.dtypes })
  end, function(made_bytes, made_tensors, first, size)
    local made = require("tycho.workers.serializer").unpack(made_bytes, made_tensors)
    if made.caught then
      errors.rethrow(made.caught)
    end
    return batch.note_dtypes(plan, made) and made or on_this_thread(plan).take(first, size)
  end)
end

local function on_image_workers(plan, count, recipe)
  local set = plan.set
  local workers = native.start_image_workers(count, recipe, set.channels, plan.seed, plan.epoch, plan.device)
  return on_workers(plan, workers, function(first, size)
    local fields = { ("%d"):format(first) }
    for i, position in ipairs(plan.order:narrow(1, first, size):totable()) do
      fields[i + 1] = set.paths[position]
    end
    return table.concat(fields, "\0")
  end, function(_, tensors, first, size)
    return { n = 2, tensors[1], rows_of(plan, set.labels, first, size) }
  end)
end

---@param plan tycho.data.Plan
---@param workers integer
---@return tycho.data.Feed
return function(plan, workers)
  local set = plan.set --[[@as any]]
  if set.get == TensorDataset.get and not plan.collate then
    return gathering(plan)
  elseif workers == 0 then
    return on_this_thread(plan)
  end
  local ImageFolder = package.loaded["tycho.data.image_folder"]
  local recipe = ImageFolder and set.get == ImageFolder.get and not plan.collate and set:recipe()
  return recipe and on_image_workers(plan, workers, recipe) or on_lua_workers(plan, workers)
end
