local Source = require("tycho.files.source")
local check = require("tycho.check")
local class = require("tycho.support.class")
local files = require("tycho.files")
local job = require("tycho.support.job")
local native = require("tycho.native")
local output = require("tycho.files.output")
local math_random = require("tycho.support.math_random")
local modes = require("tycho.support.modes")
local parts = require("tycho.files.checkpoint_parts")
local random_splits = require("tycho.support.random_splits")
local safetensors = require("tycho.files.safetensors")
local shards = require("tycho.support.shards")
local structure = require("tycho.files.structure")
local ty = require("tycho")

---Numbered snapshots of a run, in one folder, of which the last few and the best are kept. Each holds the
---states of the given objects, Tycho's default generator and `math.random`.
---
---    local checkpoints = ty.Checkpoints("run", { model = model, optimizer = opt, loader = loader })
---    local progress = checkpoints:restore() or { step = 0 }
---    checkpoints:save(progress, validation_loss)
---@class tycho.Checkpoints
---@field folder string
---@field best? { number: integer, score: number } Of this run, and of the one that it was restored from.
---@field private own table<integer, true> The numbers of the same runs' checkpoints, which alone are ever removed.
---@field private objects table<string, any>
---@field private splits tycho.SplitRecord[]
---@field private keep integer
---@field private mode "min"|"max"
---@overload fun(folder: string, objects: table<string, any>, options?: { keep?: integer, mode?: "min"|"max" }): self
local Checkpoints = class(nil, "checkpoints")

local VERSION = 2 -- 1 had no checksums, `dropped`, `splits` or `generators`
local PARTS_VERSION = 3 -- only for those with sharded tensors, so that older releases open the others

---@return any
local function method_of(object, module_name, generator_name)
  local has_methods = type(object) == "table" or type(object) == "userdata" and not check.is_tensor(object)
  return has_methods and not io.type(object) and (object[module_name] or object[generator_name])
end

local read_options = check.signature("ty.Checkpoints", "* keep? mode?", { keep = 3, mode = "min" })

---@param folder string
---@param objects table<string, any> Modules, optimisers, schedules, scalers, loaders and generators, by name.
---@param ... table
function Checkpoints:init(folder, objects, ...)
  local options = read_options(...)
  check.that(type(folder) == "string" and folder ~= "", "ty.Checkpoints: the folder", "a path", folder)
  local by_name = type(objects) == "table" and not getmetatable(objects)
  check.that(by_name, "ty.Checkpoints: the objects", "a table such as { model = model }", objects)
  for name, object in pairs(objects) do
    local fits = method_of(object, "state_dict", "get_state")
      and method_of(object, "load_state_dict", "set_state")
    check.that(
      fits,
      "ty.Checkpoints: " .. tostring(name),
      "an object with state_dict and load_state_dict",
      object
    )
  end
  check.positive_integer("ty.Checkpoints: keep", options.keep)
  check.one_of("ty.Checkpoints: mode", options.mode, { "min", "max" })
  self.folder, self.objects, self.keep, self.mode = folder, objects, options.keep, options.mode
  self.own, self.splits = {}, random_splits.so_far()
end

---@private
---@return integer[] # Of the checkpoints in the folder, rising.
function Checkpoints:numbers()
  local numbers = {}
  for _, name in ipairs(native.describe_path(self.folder) and native.list_folder(self.folder) or {}) do
    numbers[#numbers + 1] = tonumber(name:match("^checkpoint%-(%d%d%d%d%d%d+)%.safetensors$"))
  end
  table.sort(numbers)
  return numbers
end

local function path_of(folder, number)
  return ("%s/checkpoint-%06d.safetensors"):format(folder:gsub("/+$", ""), number)
end

---That of math.random, then that of the default generator.
local function random_state()
  return math_random.state() .. ty.get_rng_state()
end

local function is_whole(saved)
  for _, part in ipairs({ "objects", "random", "progress", "kept", "dropped", "splits", "generators" }) do
    if type(saved[part]) ~= "table" then
      return false
    end
  end
  local best = saved.best or { number = 0, score = 0 }
  local fits = type(best) == "table" and Source.is_count(best.number) and type(best.score) == "number"
  for number in pairs(saved.kept) do
    fits = fits and Source.is_count(number)
  end
  for number in pairs(saved.dropped) do
    fits = fits and Source.is_count(number)
  end
  for _, state in pairs(saved.random) do
    fits = fits and type(state) == "string" and #state == #random_state()
  end
  return fits
end

local function read_source(source)
  local file = safetensors.recognises(source:check_content()) and safetensors.parse(source)
  local saved = file and file:value() or files.read(source)
  if type(saved) ~= "table" or not saved.checkpoint_version then
    source:fail("not a checkpoint; read it with ty.load")
  elseif saved.checkpoint_version == 1 then
    saved.dropped, saved.splits, saved.generators = {}, {}, {}
  elseif saved.checkpoint_version ~= VERSION and saved.checkpoint_version ~= PARTS_VERSION then
    local text = "it has checkpoint version %s, and this Tycho reads up to %d; upgrade Tycho"
    source:fail(text, check.describe(saved.checkpoint_version), PARTS_VERSION)
  else
    source:expect(file and file.has_checksums, "its checksums are missing")
  end
  source:expect(is_whole(saved), "a part of the checkpoint is missing or wrong")
  return saved, saved.checkpoint_version == PARTS_VERSION and parts.open(source, saved.parts) or nil
end

---@return table saved
---@return tycho.files.Parts? parts
local function read(path)
  local source = Source.on_disk(path)
  local saved, its_parts = source:attempt(read_source)
  source:close()
  return saved, its_parts
end

---The file of a checkpoint, or nil if there is none.
---
---    ty.Checkpoints("runs/a", { model = model }):path("last")
---@param which? "last"|"best" Default "last".
---@return string?
function Checkpoints:path(which)
  check.one_of("checkpoints:path: which", which or "last", { "last", "best" })
  local last = table.remove(self:numbers())
  if which ~= "best" then
    return last and path_of(self.folder, last)
  end
  local best = self.best or last and read(path_of(self.folder, last)).best
  return best and path_of(self.folder, best.number)
end

---Calls `fn`, and fails on every rank if that has failed on any.
local function together(what, fn, ...)
  local ok, result = pcall(fn, ...)
  for rank, reason in ipairs(job.all_gather(ok or tostring(result))) do
    if not ok then
      error(result, 0)
    elseif reason ~= true then
      check.fail("%s: on rank %d: %s", what, rank - 1, (reason:gsub("^[^\n]-:%d+: ", "")))
    end
  end
  return result
end

---@private
---@return table<string, any>
function Checkpoints:states()
  local states = {}
  for _, name in ipairs(structure.sorted_keys(self.objects)) do
    local object = self.objects[name]
    states[name] =
      modes.with("save", shards.SAVING, true, method_of(object, "state_dict", "get_state"), object)
  end
  return states
end

---Has each rank write the tensors that only it has, if there are any, and leaves the rest of the states in `saved`.
---@private
---@param saved table
---@param number integer
function Checkpoints:write_parts(saved, number)
  local states, tensors
  local summary = together("checkpoints:save", function()
    states = self:states()
    return parts.summarize(states)
  end)
  saved.objects, tensors = parts.extract(states, job.all_gather(summary))
  if next(tensors) then
    local checksum = together("checkpoints:save", function()
      output.make_folder(self.folder)
      return parts.write(path_of(self.folder, number), tensors)
    end)
    saved.checkpoint_version, saved.parts = PARTS_VERSION, job.all_gather(checksum)
  end
end

---Whether a file is one that a kill has left of this checkpoint or an earlier one, or a part of one that was removed.
local function is_left_over(folder, name, saved, number)
  local partial = name:match("^(checkpoint%-%d+[%w.-]*%.safetensors)%.%d+%-%d+%.partial$")
  if partial then
    return tonumber(partial:match("%d+")) <= number
  end
  local of, rank = parts.parse_name(name)
  return of == number and rank >= #(saved.parts or {})
    or of and of < number and not native.describe_path(path_of(folder, of))
end

---Writing this file is what makes a checkpoint exist.
---@private
---@param saved table
---@param number integer
function Checkpoints:commit(saved, number)
  saved.objects = saved.objects or self:states()
  output.make_folder(self.folder)
  files.save(path_of(self.folder, number), saved)
  for earlier in pairs(saved.dropped) do
    os.remove(path_of(self.folder, earlier))
  end
  for _, name in ipairs(native.list_folder(self.folder)) do
    if is_left_over(self.folder, name, saved, number) then
      os.remove(self.folder .. "/" .. name)
    end
  end
end

---@private
---@param number integer Of a new checkpoint.
---@param best? { number: integer }
---@return table<integer, true>
function Checkpoints:kept_with(number, best)
  local kept, earlier =
    { [number] = true, [best and best.number or number] = true }, structure.sorted_keys(self.own)
  for i = math.max(#earlier - self.keep + 2, 1), #earlier do
    kept[earlier[i]] = true
  end
  return kept
end

---Ranks often seed their generators apart, so each rank's state is kept.
---@private
---@return table<string, string[]>
function Checkpoints:gather_generators()
  local states = {}
  for _, name in ipairs(job.size() > 1 and structure.sorted_keys(self.objects) or {}) do
    local object = self.objects[name]
    states[name] = require("tycho.recording").generators[object] and job.all_gather(object:get_state()) or nil
  end
  return states
end

---Writes a checkpoint, then removes those of this run that are neither recent nor the best. In a cluster every rank calls it.
---
---    ty.Checkpoints("runs/a", { model = model }):save({ epoch = 3 })
---@param progress? table Anything that `ty.save` takes, for `restore` to return.
---@param score? number|tycho.Tensor Decides which checkpoint is the best.
---@return string path
function Checkpoints:save(progress, score)
  check.type("checkpoints:save: progress", progress or {}, "table")
  local value = check.is_tensor(score) and (score --[[@as tycho.Tensor]]):item() or score --[[@as number?]]
  check.type("checkpoints:save: score", value or 0, "number")
  local number, best, sign =
    job.all_gather((table.remove(self:numbers()) or 0) + 1)[1], self.best, self.mode == "min" and 1 or -1
  if value and sign * value < (best and sign * best.score or math.huge) then
    best = { number = number, score = value }
  end
  local saved = { checkpoint_version = VERSION, progress = progress or {}, best = best }
  saved.random, saved.kept = job.all_gather(random_state()), self:kept_with(number, best)
  saved.generators = self:gather_generators()
  -- A run that goes on from here removes these again, in case a kill comes first.
  saved.dropped, saved.splits = {}, random_splits.state(self.splits)
  for earlier in pairs(self.own) do
    saved.dropped[earlier] = not saved.kept[earlier] or nil
  end
  if shards.is_active then
    self:write_parts(saved, number)
  end
  together("checkpoints:save", function()
    return job.rank() == 0 and self:commit(saved, number)
  end)
  self.best, self.own = best, saved.kept
  return path_of(self.folder, number)
end

---Puts the objects and generators back as they were at a checkpoint.
---
---    local progress = ty.Checkpoints("runs/a", { model = model }):restore()
---@param which? "last"|"best"|string Or a checkpoint's file. Default "last".
---@return table? progress What `save` was given, or nil if there is no checkpoint.
---@return string? path
function Checkpoints:restore(which)
  check.type("checkpoints:restore: which", which or "last", "string")
  local is_file = which and which ~= "last" and which ~= "best"
  local path = is_file and which or self:path(which)
  if not path then
    return nil
  end
  local names, saved, its_parts = structure.sorted_keys(self.objects), read(path)
  for _, name in ipairs(names) do
    if rawequal(saved.objects[name], nil) then
      local held = table.concat(structure.sorted_keys(saved.objects), ", ")
      check.fail("%s: nothing was restored: it has no %s, only %s", path, check.describe(name), held)
    end
  end
  if its_parts then
    together("checkpoints:restore", function()
      for _, name in ipairs(names) do
        local is_module = method_of(self.objects[name], "named_buffers", "named_buffers")
        saved.objects[name] = its_parts:resolve(saved.objects[name], is_module)
      end
      its_parts:verify()
    end)
  end
  random_splits.restore(self.splits, saved.splits)
  for _, name in ipairs(names) do
    local object = self.objects[name]
    local by_rank = saved.generators[name]
    local state = type(by_rank) == "table" and by_rank[job.rank() + 1] or saved.objects[name]
    local ok, reason = pcall(method_of(object, "load_state_dict", "set_state"), object, state)
    if not ok then
      check.fail("%s: cannot restore %s: %s", path, name, (tostring(reason):gsub("^[^\n]-:%d+: ", "")))
    end
  end
  if its_parts then
    its_parts:close()
  end
  local random = saved.random[job.rank() + 1] -- a rank that the saving run lacked keeps its own
  if random then
    ty.set_rng_state(random:sub(#math_random.state() + 1))
    math_random.set_state(random)
  end
  local is_here = select(3, native.describe_path(path:match("^.*/") or "."))
    == select(3, native.describe_path(self.folder))
  self.best = is_here and saved.best or nil
  for number in pairs(is_here and saved.kept or {}) do
    self.own[number] = true
  end
  for number in pairs(is_here and saved.dropped or {}) do
    self.own[number] = native.describe_path(path_of(self.folder, number)) and true
  end
  return saved.progress, path
end

return Checkpoints
