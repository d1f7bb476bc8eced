local c_program = require("spec.support.c_program")
local gpu_process = require("spec.support.gpu_process")
local shell = require("spec.support.shell")

describe("generated kernels", function()
  local folder = shell.folder()

  it("agree with the CPU on random loops, launched at once and replayed", function()
    local count = gpu_process.is_real and 160 or 32
    local program = c_program("spec/cuda/schedules.c", folder)
    local output = shell.run(("%s%s 0 %d"):format(gpu_process.prefix, program, count))
    assert.equal(("%d of %d agree\n"):format(count, count), output)
  end)
end)
