local c_program = require("spec.support.c_program")
local gpu_process = require("spec.support.gpu_process")
local shell = require("spec.support.shell")

describe("generated kernels", function()
  local folder = shell.folder()

  it("agree with the CPU on random loops, launched at once and replayed", function()
    local processes, count = gpu_process.is_real and 5 or 1, 32
    local program = c_program("spec/cuda/schedules.c", folder)
    local command = "seq 0 %d %d | xargs -P 0 -I FIRST %s%s FIRST %d"
    local output = shell.run(command:format(count, processes * count - 1, gpu_process.prefix, program, count))
    assert.equal(("%d of %d agree\n"):format(count, count):rep(processes), output)
  end)
end)
