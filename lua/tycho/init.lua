---Tycho: tensors, gradients and neural networks. The operators come from the core's table.
require("tycho.check") -- first, as it refuses any Lua but LuaJIT
local native = require("tycho.native")

---@class tycho
local ty = { version = native.version }

for _, part in ipairs({
  native.tensor_functions,
  require("tycho.tensor"),
  require("tycho.modes"),
  require("tycho.autograd"),
  require("tycho.devices"),
  require("tycho.generators"),
}) do
  for name, value in pairs(part) do
    ty[name] = value
  end
end

---What loads on first use: a module of that name, or a module's field after a colon.
---@type table<string, string>
local lazy = {
  Checkpoints = "tycho.files.checkpoints",
  Worker = "tycho.workers",
  amp = "tycho.amp",
  audio = "tycho.audio",
  compile = "tycho.compile",
  cuda = "tycho.cuda",
  data = "tycho.data",
  decode = "tycho.files:decode",
  defer_interrupts = "tycho.files.interrupts:defer_interrupts",
  detect_anomaly = "tycho.monitor.watch:detect_anomaly",
  dist = "tycho.dist",
  distributions = "tycho.distributions",
  encode = "tycho.files:encode",
  fft = "tycho.fft",
  from_blob = "tycho.exchange:from_blob",
  from_dlpack = "tycho.exchange:from_dlpack",
  func = "tycho.func",
  help = "tycho.help",
  hub = "tycho.hub",
  image = "tycho.image",
  interrupted = "tycho.files.interrupts:interrupted",
  linalg = "tycho.linalg",
  load = "tycho.files:load",
  logging = "tycho.monitor.logging",
  metrics = "tycho.metrics",
  models = "tycho.models",
  nn = "tycho.nn",
  nvtx_range = "tycho.monitor.watch:nvtx_range",
  onnx = "tycho.onnx",
  optim = "tycho.optim",
  plot = "tycho.plot",
  profile = "tycho.monitor.profile",
  progress = "tycho.monitor.progress",
  quantize = "tycho.nn.quantization:quantize",
  save = "tycho.files:save",
  signal = "tycho.signal",
  set_detect_anomaly = "tycho.monitor.watch:set_detect_anomaly",
  special = "tycho.special",
  t7 = "tycho.t7",
  timer = "tycho.monitor.timer",
  to_dlpack = "tycho.exchange:to_dlpack",
  tokenizers = "tycho.tokenizers",
  utils = "tycho.utils",
}

ty.cuda, ty.dist = nil, nil -- each module stands for its operator too

-- PyTorch's habit of `dtype = ty.float16` would otherwise give nil, and with it silently the default.
local dtypes = {}
for name in ("complex64 complex128 float16 float32 float64 int8 int16 int32 int64 uint8"):gmatch("%w+") do
  dtypes[name] = name
end

return setmetatable(ty, {
  lazy = { lazy }, -- for tycho.help.members
  __index = function(_, name)
    if not lazy[name] then
      return dtypes[name] or require("tycho.support.torch7_names").find("ty", name)
    end
    local module, field = lazy[name]:match("([^:]+):?(.*)")
    local value = require(module)
    ty[name] = field == "" and value or value[field]
    return ty[name]
  end,
})
