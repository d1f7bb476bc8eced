local shell = require("spec.support.shell")

describe("tool/test", function()
  local folder = shell.folder()

  it("counts failures, errors, crashes and files that do not load, and runs the rest", function()
    shell.write(
      folder .. "/mixed_spec.lua",
      [[it("passes", function() end)
      it("fails", function() assert.equal(1, 2) end)
      it("raises", function() error("boom") end)
      pending("waits")]]
    )
    shell.write(
      folder .. "/exit_spec.lua",
      'it("leaves", function() local c = require("ffi"); c.cdef("void _exit(int);"); c.C._exit(0) end)'
    )
    shell.write(folder .. "/broken_spec.lua", "not Lua")
    local output, status = shell.run("tool/test " .. folder)
    assert.matches("last spec: leaves", output)
    assert.matches("\n1 passed, 4 failed, 1 skipped\n$", output)
    assert.equal(1, status)
    assert.equal(0, select(2, shell.run(("tool/test %s/mixed_spec.lua --filter passes"):format(folder))))
  end)
end)
