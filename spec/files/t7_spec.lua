local expect = require("spec.support.expect")
local public_data = require("spec.support.public_data")
local shell = require("spec.support.shell")
local ty = require("tycho")
local writer = require("spec.files.t7_writer")

describe("ty.load of Torch7 files", function()
  local path = shell.folder() .. "/sample.t7"
  local function load(value, encoding)
    return ty.load(shell.write(path, writer.encode(value, encoding)))
  end
  local function sample(name)
    return ty.load(public_data.path("t7/objects/" .. name .. ".t7"))
  end

  public_data.it("reads the public tensors", function()
    assert.same({ { 1, 2, 3 }, { 4, 5, 6.9 } }, sample("doubletensor"):totable())
    local floats = sample("floattensor")
    assert.same({ "float32", { 2, 3, 4 } }, { floats.dtype, floats.shape })
    expect.close({ 0.86353117, 12.972417 }, { floats[1][1][1]:item(), floats:sum():item() }, 1e-6)
    local statistics = ty.load(public_data.path("t7/models/preproc.t7"))
    expect.close({ 0.401662, 0.420971, 0.386187 }, statistics.mean, 1e-6)
    expect.close({ 0.243850, 0.237302, 0.255859 }, statistics.std, 1e-6)
  end)

  public_data.it("reads the public tables and objects", function()
    assert.same({ hello = 123 }, sample("hello=123"))
    assert.same({ "hello", "world", "third item", 123 }, sample("list_table"))
    assert.same({ [0] = "zero", "hello", "world", "third item", 123 }, sample("map_table1"))
    assert.same({ a = "non number key", "hello", "world", "third item", 123 }, sample("map_table2"))
    local loop, object = sample("recursive_kv_table"), sample("recursive_class")
    assert.equal(loop, loop[loop])
    assert.equal(object, object.a)
    assert.same({ "A", "Blah" }, { ty.t7.typename(object), ty.t7.typename(sample("custom_class")) })
    assert.same({}, sample("custom_class"))
    assert.same({ 123, 456 }, sample("tds_vec"))
    assert.same({ 2, 3, [10] = 11 }, sample("tds_hash"))
    assert.equal("nn.gModule", ty.t7.typename(sample("gmodule_with_linear_identity")))
  end)

  for _, encoding in ipairs({ 8, 4, "ascii" }) do
    describe(encoding == "ascii" and "in ASCII" or ("with longs of %d bytes"):format(encoding), function()
      it("reads plain values", function()
        local value = { 0.1, "", "two\nlines ", yes = true, no = false, inner = { [-2.5] = math.huge } }
        assert.same(value, load(value, encoding))
      end)

      it("reads each type of tensor, and those of CUDA on the CPU", function()
        for dtype, prefix in pairs({ uint8 = "CudaByte", int32 = "Int", int64 = "CudaLong", float32 = "Cuda" }) do
          local x = ty.tensor({ { 10, 32 }, { 13, 0 } }, { dtype = dtype })
          local got = load({ writer.tensor(x, prefix), "after" }, encoding)
          assert.same({ dtype, "cpu", x:totable(), "after" }, { got[1].dtype, got[1].device, got[1]:totable(), got[2] })
        end
      end)

      it("keeps views of one storage shared", function()
        local storage = writer.storage(ty.arange(1, 7):double())
        local whole = writer.view(storage, 1, { 2, 3 }, { 1, 2 })
        local got = load({ whole, writer.view(storage, 5, { 2 }, { 1 }) }, encoding)
        got[2]:zero_()
        assert.same({ { 1, 3, 0 }, { 2, 4, 0 } }, got[1]:totable())
      end)

      it("skips functions, and keeps what they captured", function()
        local bytecode = string.dump(function()
          _G.ran_from_file = true
        end)
        for kind = 6, 8 do
          local shared = writer.tensor(ty.ones(2))
          local fn, foreign = writer.closure(kind, bytecode, { shared }), writer.closure(kind, "\27LuaS\0", {})
          local got = load({ fn, shared, fn, [foreign] = 1, f = foreign }, encoding)
          assert.same({ 1, 1 }, got[2]:totable())
          got[2] = nil
          assert.same({}, got)
          assert.is_nil(_G.ran_from_file)
        end
      end)

      it("names the file wherever it is cut", function()
        local whole = writer.encode({ x = ty.ones(3), name = "abc" }, encoding)
        for length = 9, #whole - 2 do
          shell.write(path, whole:sub(1, length))
          expect.error(function()
            ty.load(path)
          end, path, encoding == 4 and "" or "truncated")
        end
      end)
    end)
  end

  it("keeps 64-bit integers exact in ASCII", function()
    local x = ty.tensor({ 9007199254740993LL, -9007199254740993LL }, { dtype = "int64" })
    assert.is_true(load(x, "ascii"):eq(x):all():item())
  end)

  it("reads a table of 123 entries, whose ninth byte is a safetensors header's brace", function()
    assert.equal(123, #load(ty.ones(123):totable()))
  end)

  it("reads any NaN as a number", function()
    local value = ty.load(shell.write(path, "\1\0\0\0" .. "\1\2\3\4\5\128\253\255"))
    assert.is_true(type(value) == "number" and value ~= value)
  end)

  it("refuses a view outside its storage, a storage larger than the file, and deep nesting", function()
    expect.error(function()
      load(writer.view(writer.storage(ty.ones(4)), 2, { 2, 2 }, { 2, 1 }))
    end, path, "outside its storage")
    local huge = writer.encode(writer.storage(ty.ones(4))):sub(1, -25) .. "\0\0\0\0\0\1\0\0" .. ("\0"):rep(16)
    expect.error(function()
      ty.load(shell.write(path, huge))
    end, path, "truncated")
    local deep = {}
    for _ = 1, 2001 do
      deep = { deep }
    end
    expect.error(function()
      load(deep)
    end, path, "nest more than 2000")
  end)

  it("names a class with an encoding of its own", function()
    expect.error(function()
      load(writer.object("my.Packed", {}, 1, 42))
    end, path, "my.Packed")
  end)
end)
