---A model's weights on disk: safetensors or PyTorch's format, in one file or in shards with an index.
local check = require("tycho.check")
local json = require("tycho.models.pretrained.json")
local native = require("tycho.native")
local output = require("tycho.files.output")
local safetensors = require("tycho.files.safetensors")
local ty = require("tycho")

local weight_files = {}

local SINGLE, INDEX, STAGED = "model.safetensors", "model.safetensors.index.json", ".new"

---One tensor of a file.
---@class tycho.models.StoredWeight
---@field key string Its name there.
---@field dtype string
---@field format? string The dtype that `read` gives instead, if it is a quantised one.
---@field shape integer[]
---@field read fun(options: { dtype: string, device: string }): tycho.Tensor In memory that nothing else uses.

---@class tycho.models.WeightFiles
---@field path string The file, or the index, for messages.
---@field misfit? string What they fail to fit, for messages, if it is not config.json.
---@field opened { close: function }[]
---@field [integer] tycho.models.StoredWeight

local function add_safetensors(files, path)
  local file = safetensors.open(path)
  table.insert(files.opened, file)
  for _, key in ipairs(file.names) do
    local function read(options)
      return file:read(key, options)
    end
    files[#files + 1] =
      { key = key, dtype = file.entries[key].dtype, shape = file.entries[key].shape, read = read }
  end
end

---PyTorch's format is read whole.
local function add_pickle(files, path)
  local tensors = ty.load(path)
  check.that(type(tensors) == "table", path .. ": the content", "weights by name", tensors)
  for key, x in pairs(tensors) do
    check.tensor(("%s: %s"):format(path, tostring(key)), x)
    local function read(options)
      return ty.empty(x.shape, options):copy_(x)
    end
    files[#files + 1] = { key = tostring(key), dtype = x.dtype, shape = x.shape, read = read }
  end
end

local function open_all(title, paths)
  local files = { path = title, opened = {} }
  for _, path in ipairs(paths) do
    (path:find("%.safetensors$") and add_safetensors or add_pickle)(files, path)
  end
  return files
end

local function shards_of(index, path)
  check.type(path .. ": weight_map", index.weight_map, "table")
  local names, seen = {}, {}
  for _, name in pairs(index.weight_map) do
    check.type(path .. ": each file in weight_map", name, "string")
    names[#names + 1], seen[name] = not seen[name] and name or nil, true
  end
  table.sort(names)
  return names
end

---@param source string
---@param revision? string
---@return tycho.models.WeightFiles
function weight_files.open(source, revision)
  local if_any = { revision = revision, optional = true }
  for _, name in ipairs({ SINGLE, "pytorch_model.bin" }) do
    local path = ty.hub.download(source, name, if_any)
    if path then
      return open_all(path, { path })
    end
    local index, _, index_path = json.read(source, name .. ".index.json", if_any)
    if index then
      local paths = {}
      for i, shard in ipairs(shards_of(index, index_path)) do
        paths[i] = ty.hub.download(source, shard, { revision = revision })
      end
      return open_all(index_path, paths)
    end
  end
  local path = ty.hub.download(source, SINGLE, { revision = revision }) -- to say what is missing
  return open_all(path, { path })
end

---@param files tycho.models.WeightFiles
function weight_files.close(files)
  for _, file in ipairs(files.opened) do
    file:close()
  end
end

local function into_shards(tensors, max_bytes)
  local keys, shards, room, total = {}, {}, 0, 0
  for key in pairs(tensors) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  for _, key in ipairs(keys) do
    local bytes = output.length(tensors[key])
    if bytes > room or #shards == 0 then
      shards[#shards + 1], room = {}, max_bytes
    end
    shards[#shards][key], room, total = tensors[key], room - bytes, total + bytes
  end
  return shards, total
end

local function is_weight_file(name)
  return name == SINGLE or name == INDEX or name:find("^model%-%d+%-of%-%d+%.safetensors$")
end

local function remove_files(folder, is_unwanted)
  for _, name in ipairs(native.list_folder(folder)) do
    if is_unwanted(name) then
      os.remove(folder .. "/" .. name)
    end
  end
end

local function write_staged(folder, shards, total)
  local names, weight_map = {}, {}
  for i, shard in ipairs(shards) do
    names[i] = #shards == 1 and SINGLE or ("model-%05d-of-%05d.safetensors"):format(i, #shards)
    safetensors.write(folder .. "/" .. names[i] .. STAGED, shard)
    for key in pairs(shard) do
      weight_map[key] = names[i]
    end
  end
  if #shards > 1 then
    names[#names + 1] = INDEX
    output.write(
      folder .. "/" .. INDEX .. STAGED,
      { json.encode({ metadata = { total_size = total }, weight_map = weight_map }) }
    )
  end
  return names
end

---Writes the tensors to a folder. The files of an earlier save stay until all the new ones are whole.
---@param folder string
---@param tensors table<string, tycho.Tensor>
---@param max_bytes number Of a shard, unless one tensor is larger.
function weight_files.write(folder, tensors, max_bytes)
  local ok, names = pcall(write_staged, folder, into_shards(tensors, max_bytes))
  local kept = {}
  for _, name in ipairs(ok and names or {}) do
    kept[name] = assert(os.rename(folder .. "/" .. name .. STAGED, folder .. "/" .. name))
  end
  remove_files(folder, function(name)
    local staged = name:sub(-#STAGED) == STAGED and is_weight_file(name:sub(1, -#STAGED - 1))
    return staged or ok and is_weight_file(name) and not kept[name]
  end)
  if not ok then
    error(names, 0)
  end
end

return weight_files
