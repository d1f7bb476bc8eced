---`ty.save` and `ty.load`, and their forms for strings of bytes.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local map_tensors = require("tycho.support.map_tensors")
local output = require("tycho.files.output")
local ty = require("tycho")

local files = {}

---@class tycho.files.Reader
---@field recognises fun(source: tycho.files.Source): boolean
---@field read fun(source: tycho.files.Source): any, table?

---The modules that read formats, asked in this order whether a file is theirs.
---@type string[]
local readers = {
  "tycho.files.gguf",
  "tycho.files.safetensors",
  "tycho.files.npy",
  "tycho.files.pytorch",
  "tycho.files.npz",
  "tycho.files.t7",
}

local writers = { npy = "tycho.files.npy", npz = "tycho.files.npz" }

---Saves a tensor, or nested tables of tensors, numbers, strings and booleans: as NumPy's format if the path
---ends in ".npy" or ".npz", otherwise as safetensors. An earlier file stays whole until the new one is on disk.
---
---    ty.save("model.safetensors", model:state_dict())
---@param path string
---@param value any
---@param ... nil
function files.save(path, value, ...)
  check.type("ty.save: the path", path, "string")
  if rawequal(value, nil) or select("#", ...) > 0 then
    check.fail("ty.save: takes a path and one value; put several values in a table")
  end
  local writer = writers[path:lower():match("%.(%w+)$")] or "tycho.files.safetensors"
  output.write(path, require(writer).pieces(value))
end

---The content of the file that `ty.save` would write: "safetensors", "npy" or "npz".
---
---    local bytes = ty.encode({ x = ty.ones(2), step = 7 })
---@param value any
---@param format? "safetensors"|"npy"|"npz"
---@return string
function files.encode(value, format, ...)
  check.no_more("ty.encode", ...)
  check.that(not rawequal(value, nil), "ty.encode: the value", "something that ty.save takes", value)
  check.one_of("ty.encode: format", format or "safetensors", { "safetensors", "npy", "npz" })
  return output.string(require(writers[format] or "tycho.files.safetensors").pieces(value))
end

local function fail_foreign(source)
  if source.size < 9 then
    source:fail("truncated: it has only %d bytes", source.size)
  end
  local start = source:string(0, math.min(source.size, 16)):gsub("[^ -~]", ".")
  source:fail("not a safetensors, GGUF, NumPy, PyTorch or Torch7 file: it starts with %q", start)
end

---The system would end the process before an allocation failed.
local function check_fits(source)
  local is_large = source.file and source.size > 2 ^ 30 and (source.device or "cpu") == "cpu"
  if is_large and source.size > ty.device_info("cpu").total then
    source:fail(
      "too large: it has %.1f GiB, more than this machine's memory; pass mmap = true",
      source.size / 2 ^ 30
    )
  end
end

---The value of a file of any format, wherever its bytes are.
---@param source tycho.files.Source
---@return any
---@return table? metadata Of a GGUF file.
function files.read(source)
  source:check_content()
  for _, name in ipairs(readers) do
    local reader = require(name) --[[@as tycho.files.Reader]]
    if reader.recognises(source) then
      check_fits(source)
      local value, metadata = reader.read(source)
      source:check_unchanged()
      value = not source.device and value
        or map_tensors(value, function(x)
          return x:to(source.device)
        end)
      return value, metadata
    end
  end
  fail_foreign(source)
end

local load_arguments = check.signature("ty.load", "path * device? mmap?", { mmap = false })

---Loads a file of any format that Tycho knows, which it tells from the content. Nothing in the file is run.
---Tensors come on the CPU unless `device` is given. `mmap = true` maps a file that is too large to read, which
---no other program may then change. A GGUF file gives its metadata too.
---
---    model:load_state_dict(ty.load("model.safetensors"))
---@overload fun(path: string, options?: { device?: string, mmap?: boolean }): any, table?
function files.load(...)
  local args = load_arguments(...)
  check.type("ty.load: mmap", args.mmap, "boolean")
  local source = Source.on_disk(args.path)
  source.device = args.device
  local value, metadata = source:attempt(function()
    return files.read(args.mmap and source:mapped() or source)
  end)
  source:close()
  if metadata then
    return value, metadata
  end
  return value
end

local read_decode = check.signature("ty.decode", "bytes * device?")

---As `ty.load`, from the content of a file.
---
---    local saved = ty.decode(ty.encode({ x = ty.ones(2), step = 7 }))
---@overload fun(bytes: string, options?: { device?: string }): any, table?
function files.decode(...)
  local args = read_decode(...)
  check.type("ty.decode: bytes", args.bytes, "string")
  local source = Source.from_string("ty.decode", args.bytes)
  source.device = args.device
  local value, metadata = files.read(source)
  if metadata then
    return value, metadata
  end
  return value
end

return files
