local c_program = require("spec.support.c_program")
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ffi = require("ffi")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

local folder = shell.folder()

local function collect()
  for _ = 1, 2 do
    collectgarbage()
    ty.empty(0) -- the next call into the core lets go of owners
  end
  collectgarbage()
end

devices.each("DLPack", function(device)
  it("shares the elements of any dtype and view, both ways", function()
    for dtype in ("bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"):gmatch("%S+") do
      local x = ty.tensor({ { 0, 1, 0 }, { 1, 1, 0 } }, { dtype = dtype, device = device })
      local y = ty.from_dlpack(ty.to_dlpack(x:t():narrow(1, 2, 2)))
      assert.same({ dtype, device, { 2, 2 }, { 1, 3 } }, { y.dtype, y.device, y.shape, y:stride() })
      assert.is_true(y:data_ptr() == x:data_ptr() + 1)
    end
  end)

  it("lets each side see the other's writes, at an address that is not aligned for vectors", function()
    local x = ty.zeros({ 65 }, { device = device })
    local y = ty.from_dlpack(ty.to_dlpack(x:narrow(1, 2, 64)))
    y:add_(2)
    x:mul_(3)
    assert.same({ 384, 384 }, { x:sum():item(), y:sum():item() })
    assert.equal(288, y:reshape(8, 8):mm(y:reshape(8, 8))[{ 1, 1 }]:item())
  end)

  it("carries a single number and an empty tensor", function()
    assert.equal(7, ty.from_dlpack(ty.to_dlpack(ty.tensor(7, { device = device }))):item())
    local empty = ty.from_dlpack(ty.to_dlpack(ty.zeros({ 0, 3 }, { device = device })))
    assert.same({ 0, 0, 0 }, empty:sum(1):totable())
  end)

  it("keeps the memory until the consumer is done, and no longer", function()
    collect()
    local before, x = ty.memory_stats(device).live, ty.ones({ 100000 }, { device = device })
    local y = ty.from_dlpack(ty.to_dlpack(x))
    x:free()
    assert.equal(100000, y:sum():item())
    assert.is_true(ty.memory_stats(device).live >= before + 400000)
    y:free()
    collect()
    assert.equal(before, ty.memory_stats(device).live)
  end)

  it("shows a compiled function what was written from outside", function()
    local x = ty.ones({ 4 }, { device = device })
    local y = ty.from_dlpack(ty.to_dlpack(x))
    local total = ty.compile(function()
      return y:to("float64"):sum()
    end)
    assert.same({ 4, 4 }, { total():item(), total():item() })
    x:fill_(2)
    assert.equal(8, total():item())
  end)

  torch.it("exchanges tensors with PyTorch through the C API", function()
    local library = shell.read("/proc/self/maps"):match("/[^\n]*/libtycho%.so")
    local python = os.getenv("TYCHO_PYTHON") or "python3"
    local command = ("%s spec/exchange/with_pytorch.py %s %s"):format(python, shell.quote(library), device)
    local output, status = shell.run(command)
    if output:find("PyTorch has no CUDA") or output:find("ASan runtime") then
      return pending(output)
    end
    assert.equal(0, status, output)
  end)
end)

describe("DLPack's versioned struct", function()
  it("carries read-only tensors, which the older struct cannot", function()
    local array = ffi.new("float[2]", 3, 4)
    local x = ty.from_blob(array, { 2 }, { read_only = true })
    local y = ty.from_dlpack(ty.to_dlpack(x, { versioned = true }))
    assert.same({ 3, 4 }, y:totable())
    expect.error(function()
      y:zero_()
    end, "read-only")
    expect.error(function()
      ty.to_dlpack(x)
    end, "versioned")
  end)

  it("is known by the option or by the pointer's type, and gives its memory back", function()
    ffi.cdef("struct DLManagedTensorVersioned;")
    collect()
    local before = ty.memory_stats("cpu").live
    for ctype, options in pairs({
      ["void *"] = { versioned = true },
      ["struct DLManagedTensorVersioned *"] = {},
    }) do
      local x = ty.zeros(1000)
      ty.from_dlpack(ffi.cast(ctype, ty.to_dlpack(x, { versioned = true })), options):add_(1)
      assert.equal(1000, x:sum():item())
    end
    collect()
    assert.equal(before, ty.memory_stats("cpu").live)
  end)

  it("is refused in another major version, and taken in a later minor one", function()
    local pointer = ty.to_dlpack(ty.ones(1), { versioned = true })
    local version = ffi.cast("uint32_t *", pointer)
    version[0] = 2
    expect.error(function()
      ty.from_dlpack(pointer)
    end, "2.0")
    version[0], version[1] = 1, 99
    assert.equal(1, ty.from_dlpack(pointer):item())
  end)
end)

describe("ty.from_dlpack", function()
  it("refuses what is no pointer, a null pointer, and one already taken", function()
    local pointer = ty.to_dlpack(ty.ones(1))
    ty.from_dlpack(pointer)
    for value, text in pairs({
      [pointer] = "already taken",
      [ffi.new("void *")] = "NULL",
      [ty.ones(1)] = "must be a DLManagedTensor",
      [ffi.new("float[64]")] = "must be",
      [ffi.new("int64_t", 5)] = "must be",
    }) do
      expect.error(function()
        ty.from_dlpack(value)
      end, text)
    end
  end)
end)

describe("ty.from_blob", function()
  it("reads and writes the program's memory, with the pointer's dtype and any strides", function()
    local array = ffi.new("int16_t[6]", 1, 2, 3, 4, 5, 6)
    local x = ty.from_blob(array, { 3, 2 }, { strides = { 1, 3 } })
    array[0] = 9
    x[3]:neg_()
    assert.same({ "int16", { { 9, 4 }, { 2, 5 }, { -3, -6 } }, -6 }, { x.dtype, x:totable(), array[5] })
  end)

  it("tells signed bytes from unsigned ones", function()
    assert.same({ -1 }, ty.from_blob(ffi.new("int8_t[1]", -1), { 1 }):totable())
    assert.same({ 255 }, ty.from_blob(ffi.new("uint8_t[1]", 255), { 1 }):totable())
  end)

  it("keeps the owner for as long as a view lives", function()
    local alive = setmetatable({}, { __mode = "v" })
    local function make()
      local array = ffi.new("double[4]", 1, 2, 3, 4)
      alive.owner = { array }
      return ty.from_blob(array + 1, { 3 }, { owner = alive.owner })[2]
    end
    local view = make()
    collect()
    assert.is_table(alive.owner)
    assert.equal(3, view:item())
    view:free()
    collect()
    assert.is_nil(alive.owner)
  end)

  it("refuses writes through const, and what does not fit an array or an address", function()
    local array = ffi.new("float[6]")
    for text, call in pairs({
      ["read-only"] = function()
        ty.from_blob(ffi.cast("const float *", array), { 6 }):zero_()
      end,
      ["needs 28 bytes, and the array has 24"] = function()
        ty.from_blob(array, { 2, 2 }, { strides = { 5, 1 } })
      end,
      ["dtype must be"] = function()
        ty.from_blob(ffi.cast("void *", array), { 6 })
      end,
      ["cannot lie at the address"] = function()
        ty.from_blob(ffi.cast("char *", array) + 1, { 2 }, { dtype = "float32" })
      end,
    }) do
      expect.error(call, text)
    end
  end)
end)

describe("the C interface for foreign memory", function()
  it("passes its own checks", function()
    if select(2, shell.run("echo '#include <dlpack/dlpack.h>' | " .. shell.CC .. " -E -")) ~= 0 then
      return pending("the C interface for foreign memory: no compiler, or no dlpack.h")
    end
    local output, status = shell.run(c_program("spec/exchange/exchange.c", folder))
    assert.equal(0, status, output)
  end)
end)
