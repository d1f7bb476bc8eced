---The latest random splits of data sets. One without a seed differs from run to run, so saved states carry the
---seeds, and a resumed run takes them over instead of training on what was held out.
local check = require("tycho.check")

local random_splits = {}

---@class tycho.RandomSplit
---@field order tycho.Tensor Its parts are views of this.
---@field shuffle fun(size: integer, seed: integer): tycho.Tensor
---@field was_read? boolean Whether anything may have been computed from its parts.

---@alias tycho.SplitRecord { seed: integer, size: integer, is_seeded: boolean }

local MAX_RECORDS = 16

local records = {} ---@type tycho.SplitRecord[]
local splits = setmetatable({}, { __mode = "v" }) ---@type table<tycho.SplitRecord, tycho.RandomSplit>

---@param split tycho.RandomSplit
---@param seed integer
---@param is_seeded boolean Whether the program chose the seed.
function random_splits.add(split, seed, is_seeded)
  local record = { seed = seed, size = #split.order, is_seeded = is_seeded }
  table.insert(records, 1, record)
  splits[record], records[MAX_RECORDS + 1] = split, nil
end

---Those made so far, the latest first. A loader or a folder of checkpoints keeps the list from when it was made,
---which is the same place in every run of a program.
---@return tycho.SplitRecord[]
function random_splits.so_far()
  return { unpack(records) }
end

---@param list tycho.SplitRecord[]
---@return { seed: integer, size: integer }[]
function random_splits.state(list)
  local state = {}
  for i, record in ipairs(list) do
    state[i] = { seed = record.seed, size = record.size }
  end
  return state
end

---@param list tycho.SplitRecord[]
---@param state any From `state`.
function random_splits.restore(list, state)
  local saved_seeds = {}
  check.type("the saved splits", state, "table")
  for _, saved in ipairs(state) do
    check.natural("a saved split's seed", type(saved) == "table" and saved.seed)
    saved_seeds[saved.seed] = true
  end
  for i, record in ipairs(list) do
    local saved, split = state[i], splits[record]
    if
      saved
      and split
      and saved.size == record.size
      and not (record.is_seeded or saved_seeds[record.seed])
    then
      if split.was_read then
        check.fail(
          "data.split chose other samples than in the saved run, and some have been read; give it { seed = %.0f }",
          saved.seed
        )
      end
      split.order:copy_(split.shuffle(record.size, saved.seed))
      record.seed = saved.seed
    end
  end
end

return random_splits
