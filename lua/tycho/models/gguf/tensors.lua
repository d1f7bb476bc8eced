---A decoder's weights under GGUF's names and in its layouts, and back.
local architectures = require("tycho.models.gguf.architectures")
local check = require("tycho.check")
local gguf = require("tycho.files.gguf")
local native = require("tycho.native")
local quantization = require("tycho.nn.quantization")
local ty = require("tycho")

local tensors = {}

local function heads_of(architecture, config, stem)
  return architecture.interleaves
    and (
      stem == "blk.#.attn_q" and config.num_attention_heads
      or stem == "blk.#.attn_k" and config.num_key_value_heads
    )
end

---Takes each head's rows as a matrix of the given shape, and transposes that.
local function shuffle_rows(x, heads, rows, columns)
  return quantization.by_rows(function(stored)
    return stored:unflatten(1, { heads, rows, columns }):transpose(2, 3):contiguous():view(stored.shape)
  end, x)
end

local function stack(...)
  return ty.stack({ ... })
end

local function is_norm(architecture, stem)
  return architecture.norms_add_one and stem:find("norm$")
end

local function is_transposed(architecture, stem, shape)
  return architecture.transposes and stem:find("^blk") and #shape == 2
end

local function stored_weight(architecture, config, entry, stem, key)
  local heads, transposed =
    heads_of(architecture, config, stem), is_transposed(architecture, stem, entry.shape)
  local may_stay_quantized = #entry.shape == 2 and not transposed and stem ~= "position_embd"
  local function read(options)
    if is_norm(architecture, stem) then
      return (gguf.tensor(entry):float() - 1):to(options.device, options.dtype)
    end
    local x = gguf.tensor(entry, options)
    x = may_stay_quantized and x or x:to(options.dtype)
    return heads and shuffle_rows(x, heads, -1, 2) or transposed and x:t() or x
  end
  return {
    key = key,
    dtype = native.block_formats[entry.dtype] and "float32" or entry.dtype,
    format = may_stay_quantized and native.block_formats[entry.dtype] and entry.dtype or nil,
    shape = transposed and { entry.shape[2], entry.shape[1] } or entry.shape,
    read = function(options)
      return ty.scope(read, options)
    end,
  }
end

---@param file tycho.files.Gguf
---@param config table
---@return tycho.models.WeightFiles
function tensors.list(file, config)
  local architecture = architectures[file.metadata["general.architecture"]]
  local list = { path = file.path, opened = {}, misfit = "its own metadata" }
  for _, entry in ipairs(file.entries) do
    local layer, stem, kind = entry.name:match("^blk%.(%d+)%."), entry.name:match("^(.*)(%.%a+)$")
    stem = (stem or ""):gsub("^blk%.%d+", "blk.#")
    local own = architecture.tensors[stem]
    local key = own and own:gsub("#", layer or "") .. kind or entry.name
    if own and own:find("@") and entry.shape[1] == config.num_experts and entry.bytes > 0 then
      for i = 1, entry.shape[1] do
        list[#list + 1] =
          stored_weight(architecture, config, gguf.slice(entry, i), stem, (key:gsub("@", i - 1)))
      end
    elseif stem ~= "rope_freqs" then
      list[#list + 1] = stored_weight(architecture, config, entry, stem, key)
    end
  end
  return list
end

---llama.cpp wants float32 for all but the matrices that it multiplies by or looks tokens up in.
local function as_stored(architecture, config, stem, x)
  local heads = heads_of(architecture, config, stem)
  x = (x:dim() == 1 or x.dtype == "float64" or stem == "position_embd" or stem:find("gate_inp$"))
      and x:float()
    or x
  return heads and shuffle_rows(x, heads, 2, -1)
    or is_norm(architecture, stem) and x + 1
    or is_transposed(architecture, stem, x.shape) and x:t()
    or x
end

---@param weights table<string, tycho.Tensor> As transformers stores them.
---@param architecture tycho.models.GgufArchitecture
---@param config table
---@return table<string, tycho.Tensor>
function tensors.for_file(weights, architecture, config)
  local stems, stored, stacks = {}, {}, {}
  for stem, own in pairs(architecture.tensors) do
    stems[own] = stem
  end
  for key, x in pairs(weights) do
    local own, kind = key:match("^(.*)(%.%a+)$")
    local layer, expert = key:match("%.(%d+)%."), key:match("%.experts%.(%d+)%.")
    local stem = stems[(own or ""):gsub("%.%d+%.", ".#.", 1):gsub("%.%d+%.", ".@.", 1)]
    if not stem then
      check.fail("GGUF has no place for %s", key)
    end
    local name = stem:gsub("#", layer or "") .. kind
    if expert then
      stacks[name] = stacks[name] or {}
      stacks[name][expert + 1] = x
    else
      stored[name] = as_stored(architecture, config, stem, x)
    end
  end
  for name, matrices in pairs(stacks) do
    stored[name] = as_stored(architecture, config, name, quantization.by_rows(stack, unpack(matrices)))
  end
  return stored
end

return tensors
