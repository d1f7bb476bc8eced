---Making one batch from a data set's `get`: the same code on the main thread and in workers.
local check = require("tycho.check")
local collate = require("tycho.data.collate")
local errors = require("tycho.support.errors")
local native = require("tycho.native")
local pack = require("tycho.support.pack")
local sampling = require("tycho.data.sampling")

local batch = {}

---@class tycho.data.Plan What an epoch's batches are made from.
---@field set tycho.data.Dataset
---@field order tycho.Tensor The position in the set of the sample at each place of the epoch.
---@field seed integer
---@field epoch integer
---@field collate? function
---@field device? string
---@field dtypes table<string, string> What each field of numbers has become in earlier batches.

---@class tycho.data.Batch The results of `collate`.
---@field n integer
---@field dtypes? table<string, string> What its fields of numbers became.

---@param caught tycho.Caught
local function fail_at(samples, caught)
  caught.value = ("data.Loader: %s: %s"):format(samples, tostring(caught.value))
  errors.rethrow(caught)
end

local function sample_from(position, ok, ...)
  if not ok or rawequal((...), nil) then
    fail_at(("sample %d"):format(position), ok and { value = "get returned nothing" } or ...)
  end
  return select("#", ...) > 1 and setmetatable({ ... }, collate.Several) or ...
end

local function batch_from(positions, ok, ...)
  if not ok or rawequal((...), nil) then
    local shown = table.concat(positions, ", ", 1, math.min(#positions, 8))
      .. (#positions > 8 and ", ..." or "")
    fail_at("samples " .. shown, ok and { value = "collate returned nothing" } or ...)
  end
  return pack(...)
end

local function make(plan, first, count)
  local positions, samples = plan.order:narrow(1, first, count):totable(), {}
  for i, position in ipairs(positions) do
    if native.worker_is_stopping() then
      return { n = 0 }
    end
    sampling.seed(plan.seed, plan.epoch, first + i - 1)
    samples[i] = sample_from(position, errors.catch(plan.set.get, plan.set, position))
  end
  sampling.seed(plan.seed, plan.epoch, -first)
  local results, dtypes = collate.run(plan.collate or collate.default_collate, samples, plan.dtypes)
  local made = batch_from(positions, unpack(results, 1, results.n)) --[[@as tycho.data.Batch]]
  made.dtypes = dtypes
  return made
end

---The batch of the `count` places from `first`.
---@param plan tycho.data.Plan
---@param first integer
---@param count integer
---@return tycho.data.Batch
function batch.make(plan, first, count)
  return sampling.apart(make, plan, first, count)
end

---Notes a batch's dtypes in the plan. False if it must be made again: a worker gave int64 where float32 is due.
---@param plan tycho.data.Plan
---@param made tycho.data.Batch
---@return boolean
function batch.note_dtypes(plan, made)
  local fits = true
  for field, dtype in pairs(made.dtypes) do
    if plan.dtypes[field] == "int64" and dtype ~= "int64" then
      check.fail(
        "data.Loader: %s has fractions, but its earlier batches were whole numbers and so int64; "
          .. "have `get` return ty.tensor(number), which is always float32",
        field
      )
    end
    plan.dtypes[field] = plan.dtypes[field] or dtype
    fits = fits and plan.dtypes[field] == dtype
  end
  return fits
end

return batch
