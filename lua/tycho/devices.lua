---Devices, their memory, and settings for the whole process.
local check = require("tycho.check")
local native = require("tycho.native")

local ty = {}

---The names of all usable devices, "cpu" first.
---
---    table.concat(ty.devices(), ", ")
---@return string[]
function ty.devices(...)
  check.no_more("devices", ...)
  local names = { "cpu" }
  for index = 0, native.gpu_count() - 1 do
    names[#names + 1] = "cuda:" .. index
  end
  return names
end

---The first GPU, or under `ty.dist` that of this rank; "cpu" if there is none.
---
---    model:to(ty.best_device())
---@return string
function ty.best_device(...)
  check.no_more("best_device", ...)
  return native.gpu_count() > 0 and "cuda:" .. native.own_gpu() or "cpu"
end

---A device's model name and its free and total memory in bytes.
---
---    ty.device_info("cpu").total_memory
---@param device? string The CPU by default.
---@return { device: string, name: string, free: number, total: number }
function ty.device_info(device, ...)
  check.no_more("device_info", ...)
  return native.device_info(device)
end

---@param action fun(device: string)
---@param device? string
local function on_one_or_all(action, device)
  for _, name in ipairs(device ~= nil and { device } or native.open_devices()) do
    action(name)
  end
end

---Waits for queued work, and raises any error that it met, such as a bad label on the GPU.
---
---    ty.synchronize(ty.best_device())
---@param device? string Every device in use by default.
function ty.synchronize(device, ...)
  check.no_more("synchronize", ...)
  on_one_or_all(native.synchronize, device)
end

---Bytes in tensors now, the most there have been, and bytes kept for reuse.
---
---    ty.memory_stats("cpu").peak
---@param device? string The CPU by default.
---@return { live: number, peak: number, cached: number }
function ty.memory_stats(device, ...)
  check.no_more("memory_stats", ...)
  return native.memory_stats(device)
end

---Starts the `peak` of `ty.memory_stats` again from the live bytes.
---
---    ty.reset_peak_memory_stats("cpu")
---@param device? string Every device in use by default.
function ty.reset_peak_memory_stats(device, ...)
  check.no_more("reset_peak_memory_stats", ...)
  on_one_or_all(native.reset_peak_memory, device)
end

---Collects dead tensors, and gives cached memory back to the system.
---
---    ty.empty_cache()
---@param device? string Every device in use by default.
function ty.empty_cache(device, ...)
  check.no_more("empty_cache", ...)
  pcall(jit.flush) -- a compiled trace may hold a dropped model
  collectgarbage()
  on_one_or_all(native.empty_cache, device)
end

---Makes allocations fail once Tycho would hold more than `bytes` on the device. No number lifts the limit.
---
---    ty.set_memory_limit("cpu", 8 * 2 ^ 30)
---@param device string
---@param bytes? number
function ty.set_memory_limit(device, bytes, ...)
  check.no_more("set_memory_limit", ...)
  check.type("set_memory_limit: device", device, "string")
  check.range("set_memory_limit: bytes", bytes or 1, 1)
  native.set_memory_limit(device, bytes or 0)
end

---Lets float32 matmuls and convolutions on a GPU round their inputs to 10 bits, for speed. Off by default.
---
---    ty.set_tf32(true)
---@param enabled boolean
function ty.set_tf32(enabled, ...)
  check.no_more("set_tf32", ...)
  check.type("set_tf32: enabled", enabled, "boolean")
  native.tf32(enabled)
end

---Makes every operator give the same bits on every run, or raise an error that names it.
---
---    ty.set_deterministic(true)
---@param enabled boolean
function ty.set_deterministic(enabled, ...)
  check.no_more("set_deterministic", ...)
  check.type("set_deterministic: enabled", enabled, "boolean")
  native.deterministic(enabled)
end

---Sets how many threads the CPU's kernels use.
---
---    ty.set_num_threads(1)
---@param count integer
function ty.set_num_threads(count, ...)
  check.no_more("set_num_threads", ...)
  check.positive_integer("set_num_threads: count", count)
  check.range("set_num_threads: count", count, 1, 1024)
  native.threads(count)
end

---How many threads the CPU's kernels use.
---
---    ty.get_num_threads()
---@return integer
function ty.get_num_threads(...)
  check.no_more("get_num_threads", ...)
  return native.threads()
end

return ty
