---`ty.cuda`: kernels of your own, in CUDA C++.
local check = require("tycho.check")
local devices = require("tycho.devices")
local native = require("tycho.native")

---`ty.cuda(x)` is `x:cuda()`.
---
---    ty.cuda(ty.ones(3))
---@class tycho.cuda
---@overload fun(x: tycho.Tensor): tycho.Tensor
local cuda = setmetatable({}, {
  __call = function(self, x, ...) -- luacheck: no unused
    return native.operators.cuda(x, ...)
  end,
})

---The name of the source's only `__global__` function.
---@param source string
---@return string
local function only_kernel(source)
  local code, names = source:gsub("/%*.-%*/", " "):gsub("//[^\n]*", ""):gsub("__[%w_]+__%s*%b()", " "), {}
  for name in code:gmatch("__global__[^(;]-([%w_]+)%s*%b()%s*{") do
    names[#names + 1] = name
  end
  if #names == 0 then
    check.fail("ty.cuda.kernel: found no __global__ function in the source")
  elseif #names > 1 then
    check.fail(
      "ty.cuda.kernel: the source has the kernels %s; give the name of one",
      table.concat(names, ", ")
    )
  end
  return names[1]
end

---A grid's or a block's three sizes.
---@param what string
---@param sizes any
---@param check_size fun(name: string, value: any)
local function three_sizes(what, sizes, check_size)
  sizes = type(sizes) == "table" and sizes or { sizes }
  check.list(what, sizes)
  check.that(#sizes >= 1 and #sizes <= 3, what, "a size, or a list of up to three", sizes)
  for _, size in ipairs(sizes) do
    check_size(what, size)
  end
  return sizes[1], sizes[2] or 1, sizes[3] or 1
end

---The GPU of a call's tensors.
---@param name string
---@param ... any
---@return string
local function device_of(name, ...)
  local device
  for i = 1, select("#", ...) do
    local x = select(i, ...)
    if check.is_tensor(x) and not x.is_cuda then
      check.fail('%s: argument %d is on the CPU; move it with :to("cuda")', name, i)
    end
    device = device or check.is_tensor(x) and x.device
  end
  return device or "cuda"
end

local read_kernel = check.signature("ty.cuda.kernel", "source name? * options?")

---Compiles a `__global__` function with NVRTC. Call the result with the function's arguments, and then with
---`{ grid, block, shared_mem }`. A pointer takes a contiguous tensor, which is only read if the pointer is to `const`.
---
---    local fill = ty.cuda.kernel("__global__ void fill(float *x, float value) { x[threadIdx.x] = value; }")
---    if device ~= "cpu" then fill(ty.empty({ 32 }, { device = device }), 7, { grid = 1, block = 32 }) end
---@param ... any `source`; `name`, such as "scale<float>", unless there is one kernel; by name, NVRTC's `options`.
---@return function
function cuda.kernel(...)
  local args = read_kernel(...)
  local source, options = args.source, {}
  check.that(type(source) == "string" and not source:find("%z"), "ty.cuda.kernel: source", "text", source)
  local name = args.name or only_kernel(source)
  check.that(type(name) == "string" and name:find("^[%a_:][%g ]*$"), "ty.cuda.kernel: name", "a name", name)
  check.list("ty.cuda.kernel: options", args.options or {})
  for i, option in ipairs(args.options or {}) do
    check.type("ty.cuda.kernel: each of the options", option, "string")
    options[i] = option
  end

  local built = {}
  local function build(device)
    built[device] = built[device] or { native.compile_kernel(device, source, name, options) }
    return unpack(built[device])
  end
  if native.gpu_count() > 0 then -- bad source is best refused where it is written
    build(devices.best_device())
  end

  local read_launch = check.signature(name, "* grid block shared_mem?", { shared_mem = 0 })
  return function(...)
    local given = select("#", ...) - 1
    local last = select(-1, nil, ...)
    if not check.is_plain_table(last) or last[1] ~= nil then
      check.fail("%s: the last argument must be a table such as { grid = 4, block = 256 }", name)
    end
    local launch = read_launch(last)
    local x, y, z = three_sizes(name .. ": grid", launch.grid, check.natural)
    local width, height, depth = three_sizes(name .. ": block", launch.block, check.positive_integer)
    check.natural(name .. ": shared_mem", launch.shared_mem)
    local kernel, count = build(device_of(name, ...))
    if given ~= count then
      check.fail("%s: the kernel has %d parameters, but got %d arguments", name, count, given)
    end
    native.launch_kernel(kernel, name, x, y, z, width, height, depth, launch.shared_mem, ...)
  end
end

return cuda
