-- Inputs that once cost far more than their size.
local shell = require("spec.support.shell")
local ty = require("tycho")

describe("a small input takes little time and memory:", function()
  local folder = shell.folder()

  it("a PNG whose chunk claims 2 GB", function()
    local path = folder .. "/image.png"
    ty.image.save(path, ty.rand(3, 2, 2))
    local bytes = shell.read(path)
    shell.write(path, bytes:sub(1, 33) .. "\121\0\0\0tEXt" .. bytes:sub(34))
    local output = shell.lua(([[print(pcall(require("tycho").image.load, %q))
      print(io.open("/proc/self/status"):read("*a"):match("VmPeak:%%s*%%d+"))]]):format(path))
    assert.is_truthy(output:find("truncated"), output)
    assert.is_true(
      os.getenv("TYCHO_SANITIZE") ~= nil or tonumber(output:match("VmPeak:%s*(%d+)")) < 1.9e6,
      output
    )
  end)

  it("softmax along the empty dimension of a vast shape", function()
    assert.same({ 0, 2 ^ 31, 2 ^ 20 }, ty.empty(0, 2 ^ 31, 2 ^ 20):softmax(1).shape)
    assert.same({ 0, 0 }, ty.empty(0, 2):sum(1):totable())
  end)
end)
