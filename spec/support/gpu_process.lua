-- Shell commands that see a GPU: the real one if there is one, else the emulated one.
local shell = require("spec.support.shell")
local ty = require("tycho")

local gpu_process = {}

gpu_process.is_real = ty.best_device() ~= "cpu" and not os.getenv("TYCHO_EMULATED")

-- The start of a command. Settings of variables may follow.
gpu_process.prefix = gpu_process.is_real and "env " or "tool/emulate env "

-- The end of a command that runs Lua source, in which `ty` is set.
function gpu_process.lua(source)
  return " luajit -e " .. shell.quote('local ty = require("tycho") ' .. source)
end

return gpu_process
