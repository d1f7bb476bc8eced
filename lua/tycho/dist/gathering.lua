---Supplies the kernels that read sharded weights. The first use of a block gathers it, frees the one before, and starts
---to gather the one that should come next. What is gathered depends only on the calls of the present pass, so that
---every recording of a step asks for the same collectives.
local Shard = require("tycho.dist.shard")
local backward_pass = require("tycho.support.backward_pass")
local check = require("tycho.check")
local modes = require("tycho.support.modes")
local native = require("tycho.native")
local negotiation = require("tycho.dist.negotiation")
local recording = require("tycho.recording")
local shards = require("tycho.support.shards")
local transfer = require("tycho.dist.transfer")
local ty = require("tycho")
local world = require("tycho.dist.world")

local gathering = {}

---A whole weight in some dtype.
---@class tycho.dist.Copy
---@field shard tycho.dist.Shard
---@field values tycho.Tensor
---@field stamp number
---@field has_arrived? boolean

---@class tycho.dist.Gathered
---@field copies table<integer, tycho.dist.Copy> By key.
---@field block? tycho.dist.Block The one in use.
---@field is_backward? boolean
---@field half? string The dtype that autocast asks for in this pass.
---@field finish? fun() Waits for what is on its way.
---@field at_exit? userdata

---@type tycho.dist.Gathered
local eager = { copies = {} }

---@type table<tycho.RecordingNotes, tycho.dist.Gathered>
local recorded = setmetatable({}, { __mode = "k" })

-- A key is a number that names a weight and the dtype in which it is wanted.
local CODES, DTYPES = { bfloat16 = 1, float16 = 2 }, { "bfloat16", "float16" }

local function key_of(shard, dtype)
  return 3 * shard.id + (dtype and CODES[dtype] or 0)
end

local function parse(key)
  local shard = Shard.by_id[math.floor(key / 3)]
    or check.fail("ShardedDataParallel: another rank uses a model that this one has dropped")
  return shard, DTYPES[key % 3]
end

local function all_versions()
  local sum = 0
  for _, shard in pairs(Shard.by_id) do
    sum = sum + native.storage_version(shard.memory)
  end
  return sum
end
jit.off(all_versions) -- Debian 12's LuaJIT can miscompile `next`

---Changes when the weight does. A write to an empty part leaves no trace, so then one to any part counts.
local function stamp_of(shard)
  local is_blind = shard.layout.count == 0 and not recording.active()
  return (is_blind and all_versions() or native.storage_version(shard.memory)) + shards.updates
end

local function current_copy(gathered, key)
  local copy = gathered.copies[key]
  return copy and copy.stamp == stamp_of(copy.shard) and copy or nil
end

local function finish(gathered)
  local pending = gathered.finish
  gathered.finish = nil
  if pending then
    pending()
  end
end

local function free_copies(gathered, is_spared)
  finish(gathered)
  for key, copy in pairs(gathered.copies) do
    if not (is_spared and is_spared(copy.shard)) then
      copy.values:free()
      gathered.copies[key] = nil
    end
  end
end
jit.off(free_copies)

local function clear(gathered)
  free_copies(gathered)
  gathered.block, gathered.half = nil, nil
end

local function gathered_here()
  local notes = recording.notes
  if notes and not recorded[notes] then
    if notes.is_export then
      check.fail("a sharded model cannot be exported; load its state_dict() into one that is not sharded")
    end
    recorded[notes] = { copies = {} }
    recording.on_each_call(function()
      clear(eager)
    end)
    recording.at_end(function(succeeded)
      if not succeeded then
        world.abandon("an error in a compiled step of a sharded model")
      end
      clear(recorded[recording.notes])
    end)
  end
  return notes and recorded[notes] or eager
end

-- ---- Gathering together ----

---Starts to gather `keys`, which all ranks have agreed on. This rank keeps those that it `wanted`.
local function start(gathered, keys, wanted)
  finish(gathered)
  local from, to, copies, is_wanted = {}, {}, {}, {}
  for _, key in ipairs(wanted) do
    is_wanted[key] = true
  end
  for i, key in ipairs(keys) do
    local shard, dtype = parse(key)
    from[i] = dtype and shard.memory:to(dtype) or shard.memory
    to[i] = from[i]:new_empty(shard.whole_shape)
    copies[i] = is_wanted[key] and { shard = shard, values = to[i], stamp = stamp_of(shard) }
  end
  local wait = transfer.start({ kind = "all_gather" }, from, to)
  for i, key in ipairs(keys) do
    if copies[i] and gathered.copies[key] then
      gathered.copies[key].values:free()
    end
    gathered.copies[key] = copies[i] or gathered.copies[key]
  end
  function gathered.finish()
    wait()
    for i, copy in ipairs(copies) do
      if DTYPES[keys[i] % 3] then
        from[i]:free()
      end
      if copy then
        copy.has_arrived = true
      else
        to[i]:free()
      end
    end
  end
  if not wanted[1] then
    finish(gathered)
  end
end

---A rank that is waiting elsewhere may be a step ahead, and its part would not belong with the others.
local function check_parts_match(keys)
  local flags, versions = {}, {}
  for i, key in ipairs(keys) do
    local shard = parse(key)
    versions[i] = native.storage_version(shard.memory)
    local cannot_tell = shard.layout.count == 0 and not current_copy(eager, key)
    flags[i] = cannot_tell and "-" or versions[i] == shard.gathered_version and "0" or "1"
  end
  local all = world.exchange("a comparison of a sharded model's parts", table.concat(flags))
  for rank, theirs in ipairs(all) do
    for i = 1, theirs ~= all[1] and #keys or 0 do
      if theirs:sub(i, i) ~= "-" and theirs:sub(i, i) ~= all[1]:sub(i, i) then
        check.fail(
          "ShardedDataParallel: of ranks 0 and %d, one has changed its part of a weight and the other has not; "
            .. "change parts on all ranks, and put a dist.barrier() after code that only some ranks run",
          rank - 1
        )
      end
    end
  end
  for i, key in ipairs(keys) do
    parse(key).gathered_version = versions[i]
  end
end

---Outside compiled functions, a rank sends its parts wherever it is waiting.
---@param requests string[] Of the ranks that made one.
---@param own? string
function world.serve(requests, own)
  local keys = negotiation.union(requests)
  check_parts_match(keys)
  ty.scope(false, start, eager, keys, own == table.concat(keys, " ") and keys or negotiation.union({ own }))
end

---Holds rounds until one is about something other than the weights that other ranks want.
---@param wish tycho.dist.Wish
---@param numbers integer[]
---@return tycho.dist.Wish chosen
---@return integer[] numbers
function gathering.negotiate(wish, numbers)
  local gathered = gathered_here()
  local chosen, all = negotiation.round(wish, numbers)
  while chosen == "gather" and wish ~= "gather" do
    start(gathered, all, {})
    chosen, all = negotiation.round(wish, numbers)
  end
  return chosen, all
end

local function request(gathered, keys)
  if not keys[1] then
    return
  elseif gathered == eager then
    table.sort(keys)
    world.exchange(world.REQUEST, table.concat(keys, " "))
  else
    start(gathered, select(2, gathering.negotiate("gather", keys)), keys)
  end
end

-- ---- Choosing what to gather ----

---The keys that a block is likely to be asked for, and that are not here.
local function missing_keys(gathered, block, but)
  local keys = {}
  for i, shard in ipairs(block) do
    local is_looked_up = block.is_looked_up[i]
    local key = key_of(shard, shard.is_autocast and not is_looked_up and gathered.half)
    if not (shard == but or is_looked_up and gathered.is_backward or current_copy(gathered, key)) then
      keys[#keys + 1] = key
    end
  end
  return keys
end

local function nearest_block(shard, position)
  local best = shard.blocks[1]
  for _, block in ipairs(shard.blocks) do
    best = math.abs(block.position - position) < math.abs(best.position - position) and block or best
  end
  return best
end

local function is_in_use(gathered, shard)
  for _, block in ipairs(shard.blocks) do
    if block == gathered.block or block.is_kept then
      return true
    end
  end
  return false
end

local function gather(gathered, shard, dtype, block)
  local key, last, is_backward = key_of(shard, dtype), gathered.block, backward_pass.running() ~= nil
  local enters = not block.is_kept and (block ~= last or is_backward ~= gathered.is_backward)
  gathered.half = dtype or ty.autocast_dtype() or is_backward and gathered.half or nil
  if is_backward and shard.model then -- none of its own weights need have a gradient
    shard.model:check()
  end
  if enters then
    gathered.block, gathered.is_backward = block, is_backward
    free_copies(gathered, function(other)
      return is_in_use(gathered, other)
    end)
  end
  local copy = current_copy(gathered, key)
  local keys = (enters or block.is_kept) and missing_keys(gathered, block, shard) or {}
  keys[#keys + 1] = not copy and key or nil
  request(gathered, keys)
  finish(gathered)
  -- A checkpointed region runs forward within a backward pass.
  local next_block = block[is_backward and not (last and last.after == block) and "before" or "after"]
  if enters and next_block then
    request(gathered, missing_keys(gathered, next_block))
    -- When Lua closes it finalizes the newest first, and so waits here before it frees what MPI writes to.
    gathered.at_exit = gathered == eager and newproxy(true) or nil
    if gathered.at_exit then
      getmetatable(gathered.at_exit).__gc = function(proxy)
        return eager.at_exit == proxy and finish(eager)
      end
    end
  end
end

---All of a weight's elements, in memory order.
---@param shard tycho.dist.Shard
---@param dtype? string If not its own.
---@return tycho.Tensor
function gathering.fetch(shard, dtype)
  local gathered, key = gathered_here(), key_of(shard, dtype)
  local block, copy =
    nearest_block(shard, gathered.block and gathered.block.position or 0), current_copy(gathered, key)
  local is_current = block.is_kept
    or block == gathered.block and gathered.is_backward == (backward_pass.running() ~= nil)
  if not (copy and copy.has_arrived and is_current) then
    modes.with("fetch", modes.CHECKPOINT, nil, ty.scope, false, gather, gathered, shard, dtype, block)
  end
  return gathered.copies[key].values
end

---Frees all that is gathered.
function gathering.release()
  clear(gathered_here())
end

return gathering
