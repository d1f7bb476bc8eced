---Sorts a model's weights into blocks, each of which is gathered at once. Any sorting gives the same results: it only
---decides the memory and the time.
local Embedding = require("tycho.nn.embedding")
local shards = require("tycho.support.shards")
local tree = require("tycho.nn.tree")

local blocks = {}

---@class tycho.dist.Block
---@field [integer] tycho.dist.Shard
---@field is_looked_up table<integer, boolean> By place. An embedding is not autocast, and its gradient does not read it.
---@field position integer In the model's order, which is taken to be the order of use.
---@field before? tycho.dist.Block
---@field after? tycho.dist.Block
---@field is_kept? boolean It stays gathered while the others come and go.

local SHARE = 1 / 16 -- of a model, above which a module is not kept together
local LEAST_BYTES = 2 ^ 18 -- worth a message of their own
local SMALL_SHARE, KEPT_SHARE = 1 / 2048, 1 / 64

---The block of a weight that no model has claimed.
---@param shard tycho.dist.Shard
---@return tycho.dist.Block
function blocks.alone(shard)
  return { shard, is_looked_up = {}, position = 0 }
end

---@return { [integer]: tycho.nn.Member, bytes: integer }
local function sharded(members)
  local list = { bytes = 0 }
  for _, member in ipairs(tree.distinct(members, "parameter")) do
    if shards.of[member.value] then
      list[#list + 1] = member
      list.bytes = list.bytes + member.value:numel() * member.value:element_size()
    end
  end
  return list
end

---Lists the weights of each largest module that has at most `most` bytes, and those of the modules above them.
local function find_pieces(module, most, pieces, seen)
  local all = sharded(tree.all(module))
  local members = all.bytes > most and tree.members(module)
  seen[module], pieces[#pieces + 1] = true, members and sharded(members) or all
  for _, child in ipairs(members and tree.distinct(members, "module") or {}) do
    if not seen[child.value] then
      find_pieces(child.value, most, pieces, seen)
    end
  end
  return pieces
end

local function add(block, piece)
  block.bytes = block.bytes + piece.bytes
  for _, member in ipairs(piece) do
    local shard = shards.of[member.value]
    block[#block + 1] = shard
    block.is_looked_up[#block] = tree.is_module(member.holder) and member.holder:is_a(Embedding)
    table.insert(shard.blocks, block)
  end
end

---Gives each divided weight of a module its blocks.
---@param module tycho.nn.Module
---@param bucket_bytes number Neighbours are joined up to this size.
function blocks.assign(module, bucket_bytes)
  local all = sharded(tree.all(module))
  for _, member in ipairs(all) do
    shards.of[member.value].blocks = {}
  end
  local most, last = all.bytes * SHARE, nil
  local room = math.min(bucket_bytes, math.max(most, LEAST_BYTES))
  -- A norm is often used before the layers that it is listed after.
  local kept = { is_looked_up = {}, position = 0, bytes = 0, is_kept = true }
  for _, piece in ipairs(find_pieces(module, math.max(most, room), {}, {})) do
    if piece.bytes <= all.bytes * SMALL_SHARE and kept.bytes + piece.bytes <= all.bytes * KEPT_SHARE then
      add(kept, piece)
    elseif last and last.bytes + piece.bytes <= room then
      add(last, piece)
    else
      local block =
        { is_looked_up = {}, position = last and last.position + 1 or 1, bytes = 0, before = last }
      add(block, piece)
      if last then
        last.after = block
      end
      last = block
    end
  end
end

---Puts a weight's new shard where its old one was.
---@param old tycho.dist.Shard
---@param new tycho.dist.Shard
function blocks.replace(old, new)
  new.blocks, old.blocks = old.blocks, { blocks.alone(old) }
  for _, block in ipairs(new.blocks) do
    for i, shard in ipairs(block) do
      block[i] = shard == old and new or shard
    end
  end
end

return blocks
