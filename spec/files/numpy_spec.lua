local expect = require("spec.support.expect")
local public_data = require("spec.support.public_data")
local shell = require("spec.support.shell")
local ty = require("tycho")

describe("NumPy files", function()
  local folder = shell.folder()
  local function sample(name)
    return ty.load(public_data.path("npy/" .. name))
  end
  local function refuses(content, ...)
    local path = shell.write(folder .. "/bad.npy", content)
    expect.error(function()
      ty.load(path)
    end, path, ...)
  end
  local function saved(name, value)
    ty.save(folder .. "/" .. name, value)
    return shell.read(folder .. "/" .. name)
  end

  public_data.it("of each type and order are read", function()
    local orders = { c = { { 0, 1, 2 }, { 3, 4, 5 } }, f = { { 0, 2, 4 }, { 1, 3, 5 } } }
    for _, name in ipairs(public_data.list("npy", "^data_%w+_2x3_.order%.npy$")) do
      local dtype, order = name:match("^data_(%w+)_2x3_(.)")
      assert.same({ dtype, orders[order] }, { sample(name).dtype, sample(name):totable() }, name)
    end
    local block = ty.arange(0, 24):reshape(2, 3, 4):totable()
    for _, name in ipairs({
      "data_float64_2x3x4_corder.npy",
      unpack(public_data.list("npy", "^example_f64.*")),
    }) do
      assert.same(block, sample(name):totable(), name)
    end
    expect.close(42, sample("data_float64_scalar_corder.npy"), 0)
    expect.close({ 0 / 0, -math.huge, 0, math.huge }, sample("nans_inf.npy"), 0)
    local flags = (ty.arange(0, 24) % 5 % 2):eq(0):reshape(2, 3, 4)
    assert.same(flags:totable(), sample("example_bool_standard.npy"):totable())
  end)

  public_data.it("are read from stored and deflated archives", function()
    assert.same({ { 0, 1, 2 }, { 3, 4, 5 } }, sample("data_float64_corder.npz").arr0:totable())
    assert.same({ { 0, 2, 4 }, { 1, 3, 5 } }, sample("data_float64_forder.npz").arr0:totable())
    expect.close(ty.arange(0, 6):reshape(6, 1), sample("data_float64_forder.npz").arr1, 0)
    local packed = sample("compressed.npz")
    assert.same({ { 1, 2, 3, 4 }, { { 1 }, { 2 } } }, { packed.ints:totable(), packed.floats:totable() })
  end)

  public_data.it("of types that Tycho lacks are refused by name", function()
    refuses(shell.read(public_data.path("npy/structured.npy")), "structured")
  end)

  it("that are cut anywhere are called truncated", function()
    for _, whole in ipairs({ saved("x.npy", ty.ones(3)), saved("x.npz", { x = ty.ones(3) }) }) do
      for length = 1, #whole - 1 do
        refuses(whole:sub(1, length), "truncated")
      end
    end
  end)

  it("that claim more than they hold, or whose checksum is wrong, are refused", function()
    refuses(
      (saved("x.npy", ty.ones(3)):gsub("%(3,%), }" .. (" "):rep(12), "(3000000000000,), }")),
      "truncated"
    )
    refuses((saved("x.npz", { x = ty.ones(3) }):gsub("\128%?", "\128@", 1)), '"x.npy"', "checksum")
  end)

  it("hold tensors only, of NumPy's dtypes", function()
    for name, case in pairs({
      ["a.npy"] = { { x = ty.ones(1) }, "must be a tensor" },
      ["b.npy"] = { ty.ones(1):to("bfloat16"), ":float()" },
      ["c.npz"] = { { lr = 0.1 }, '"lr" must be a tensor' },
      ["d.npz"] = { ty.ones(1), "a table of tensors" },
    }) do
      expect.error(function()
        saved(name, case[1])
      end, case[2])
      assert.is_nil(io.open(folder .. "/" .. name))
    end
  end)
end)
