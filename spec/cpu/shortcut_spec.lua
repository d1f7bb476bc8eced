local expect = require("spec.support.expect")
local native = require("tycho.native")
local ty = require("tycho")

describe("the short cut for element-wise calls", function()
  it("gives the bits that strided arguments get, for every operator", function()
    local compared = 0
    for _, row in ipairs(native.operator_rows()) do
      local _, commas = row.args:gsub(",", "")
      if row.elementwise and not row.in_place_of and not row.args:find("[=*]") then
        local flat, strided = {}, {}
        for i = 1, commas + 1 do
          strided[i] = ty.randn(3, 7, 2):select(3, 1)
          flat[i] = strided[i]:contiguous()
        end
        local ok, wanted = pcall(native.operators[row.name], unpack(strided))
        local also_ok, got = pcall(native.operators[row.name], unpack(flat))
        assert.equal(ok, also_ok, row.name)
        if ok then
          assert.equal(wanted.dtype, got.dtype, row.name)
          expect.close(wanted, got, 0, row.name)
          compared = compared + 1
        end
      end
    end
    assert.is_true(compared > 40)
  end)

  it("leaves promotion, broadcasting and gradients to the full path", function()
    local x = ty.tensor({ 1, 2 })
    assert.equal("float64", (x + x:double()).dtype)
    assert.same({ { 2, 3 }, { 3, 4 } }, (x + x:reshape(2, 1)):totable())
    expect.error(function()
      return x + ty.ones(3)
    end, "cannot broadcast")
    local leaf = x:clone():requires_grad_()
    local product = x * leaf
    product:sum():backward()
    assert.same({ 1, 2 }, leaf.grad:totable())
  end)

  it("keeps to the modes of the coroutine that calls it", function()
    local x, leaf, made = ty.ones(3), ty.ones(3):requires_grad_(), nil
    ty.no_grad(function()
      assert.is_false((x * leaf).requires_grad)
    end)
    ty.scope(function()
      made = x + 1
    end)
    assert.equal("a freed tensor", tostring(made))
  end)

  it("counts a small result as live for as long as a view holds it", function()
    collectgarbage()
    local x = ty.arange(0, 20):float()
    collectgarbage()
    local before = ty.memory_stats("cpu").live
    local sum = x + x
    local view = sum:narrow(1, 19, 2)
    sum:free()
    local other = x * 5
    assert.same({ { 36, 38 }, 95 }, { view:totable(), other:totable()[20] })
    assert.equal(before + 2 * 128, ty.memory_stats("cpu").live)
    view:free()
    other:free()
    assert.equal(before, ty.memory_stats("cpu").live)
  end)
end)
