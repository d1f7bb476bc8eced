local c_program = require("spec.support.c_program")
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local gpu_process = require("spec.support.gpu_process")
local shell = require("spec.support.shell")
local ty = require("tycho")

local F = ty.nn.functional

devices.gpu("faults", function(device)
  local function long(values)
    return ty.tensor(values, { dtype = "int64", device = device })
  end

  it("come at the next synchronisation, once, and name the first bad value", function()
    local scores = ty.zeros({ 2, 5 }, { device = device })
    F.cross_entropy(scores, long({ 1, 6 }))
    F.cross_entropy(scores, long({ 1, 0 }))
    expect.error(ty.synchronize, "label 6", "5")
    ty.synchronize()
    expect.close(math.log(5), F.cross_entropy(scores, long({ 1, 5 })))
    expect.error(function()
      F.cross_entropy(scores, long({ 1, 0 })):item()
    end, "label 0")
  end)

  it("leave memory alone when a position is far out of range", function()
    local x = ty.zeros({ 3, 4 }, { device = device })
    x:index_add_(1, long({ 2, 2 ^ 40 }), ty.ones({ 2, 4 }, { device = device }))
    expect.error(ty.synchronize, "1099511627776")
    assert.same({ 0, 4, 0 }, x:sum(2):totable())
  end)
end)

devices.gpu("filling with zeros", function(device)
  it("touches just the view's elements, and keeps the sign of a negative zero", function()
    for _, dtype in ipairs({ "uint8", "bfloat16", "float64" }) do
      local x = ty.ones({ 3, 4 }, { dtype = dtype }):to(device)
      x[{ 1, { 2, 3 } }], x[{ 2, 2 }], x[{ { 2, 3 }, 4 }] = 0, 0, 0
      assert.same({ { 1, 0, 0, 1 }, { 1, 0, 1, 0 }, { 1, 1, 1, 0 } }, x:totable())
    end
    assert.equal(-math.huge, 1 / ty.full({ 2 }, -1 / math.huge, { device = device })[2]:item())
  end)
end)

describe("a nearly full GPU", function()
  it("keeps room for its libraries unless live tensors need it", function()
    local output = shell.run("tool/emulate env TYCHO_EMULATOR_MIB=320" .. gpu_process.lua([[
      local function take(mebibytes) return ty.empty({ mebibytes, 2 ^ 18 }, { device = "cuda" }) end
      local least = math.huge
      for _, mebibytes in ipairs({ 10, 14, 20, 28, 40, 56 }) do
        take(mebibytes):free()
        least = math.min(least, ty.device_info("cuda").free / 2 ^ 20)
      end
      print(least >= 256, take(100):numel() / 2 ^ 18)]]))
    assert.equal("true\t100\n", output)
  end)
end)

describe("waiting for the whole GPU", function()
  local folder = shell.folder()

  it("works while another thread captures, and leaves its capture whole", function()
    local program = c_program("spec/cuda/wait_beside_capture.c", folder)
    assert.same({ "waiting: done\ncapturing: done\n", 0 }, { shell.run(gpu_process.prefix .. program) })
  end)
end)

devices.gpu("memory", function(device)
  it("refuses more than the GPU has, and goes on", function()
    local total = ty.device_info(device).total
    expect.error(function()
      ty.empty({ total + 2 ^ 21 }, { dtype = "uint8", device = device })
    end, "out of memory on cuda:0", "live", "cached")
    assert.equal(4, ty.ones({ 4 }, { device = device }):sum():item())
  end)

  it("takes back dropped tensors and cached blocks before it gives up", function()
    collectgarbage()
    ty.set_memory_limit(device, ty.memory_stats(device).live + 2 ^ 24)
    finally(function()
      ty.set_memory_limit(device)
    end)
    for mebibytes = 8, 15 do
      assert.equal(mebibytes * 2 ^ 18, ty.empty({ mebibytes, 2 ^ 18 }, { device = device }):numel())
    end
    local kept = ty.empty({ 9, 2 ^ 18 }, { device = device })
    expect.error(function()
      ty.empty_like(kept)
    end, "out of memory on cuda:0", "9")
  end)

  it("does not let a late kernel spoil a block that was used again", function()
    local totals = {}
    for i = 1, 50 do
      local x = ty.full({ 4096 }, i, { device = device })
      totals[i] = x:sum()
      x:free()
    end
    assert.is_true(ty.equal(ty.stack(totals):to("cpu"), ty.range(1, 50):to("float32") * 4096))
  end)
end)
