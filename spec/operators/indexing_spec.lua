local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

devices.each("indexing", function(device)
  local function tensor(values, dtype)
    return ty.tensor(values, { device = device, dtype = dtype })
  end
  local function at(...)
    return tensor({ ... }, "int64")
  end
  local function counting(...)
    local x = ty.empty({ ... })
    return ty.range(1, x:numel(), { dtype = "float32", device = device }):reshape(x.shape)
  end
  -- A GPU reports a bad position at the next synchronisation.
  local function refused(fn, ...)
    expect.error(function()
      fn()
      ty.synchronize(device)
    end, ...)
  end

  it("gives a view along the first dimension, always a tensor", function()
    local x = counting(3, 2)
    expect.close({ 3, 4 }, x[2])
    expect.close({ 5, 6 }, x[-1])
    assert.same({}, x[2][1].shape)
    x[2]:fill_(0)
    expect.close({ { 1, 2 }, { 0, 0 }, { 5, 6 } }, x)
  end)

  it("takes positions, everything and inclusive ranges", function()
    local x = counting(2, 2, 5)
    expect.close({ { 13, 14, 15 }, { 18, 19, 20 } }, x[{ 2, {}, { 3, 5 } }])
    expect.close({ 9, 10 }, x[{ 1, -1, { -2, -1 } }])
    assert.same({ 2, 1, 5 }, x[{ {}, { 2, 2 } }].shape)
    assert.same({ 2, 2, 0 }, x[{ {}, {}, { 1, 0 } }].shape)
    assert.same({ 2, 2, 5 }, x[{}].shape)
  end)

  it("refuses keys that mean nothing, naming the value", function()
    local x = counting(3, 4)
    for key, words in pairs({
      [0] = "counting starts at 1",
      [4] = "position 4 is outside dimension 1 of float32[3, 4]",
      [-4] = "position -4",
      [1.5] = "whole number, got 1.5",
      [true] = "got a boolean",
      [{ 1, 5 }] = "position 5 is outside dimension 2",
      [{ 1, 1, 1 }] = "too many subscripts",
      [{ {}, { 2, 5 } }] = "{ 2, 5 } is not a range",
      [{ { 3, 1 } }] = "{ 3, 1 } is not a range",
      [{ { 1, 2, 3 } }] = "use an integer tensor",
      [{ { first = 1 } }] = "an inner table",
      [{ [2] = 1 }] = "no nil",
      [{ "1" }] = "got a string",
      [tensor({ 1 })] = ":long()",
      [at(1, 4)] = "position 4 is outside 1..3",
      [at(0)] = "counting starts at 1",
      [{ at(1), at(5) }] = "position 5 is outside 1..4",
      [{ at(1, 2), at(1, 2, 3) }] = "do not broadcast",
      [tensor({ true, false })] = "mask bool[2] does not match",
    }) do
      refused(function()
        return x[key]
      end, words)
      refused(function()
        x:clone()[key] = 1
      end, words)
    end
    refused(function()
      x[1] = { 1, 2, 3, 4 }
    end, "ty.tensor")
  end)

  it("assigns numbers, booleans, int64 cdata and broadcast tensors", function()
    local x = ty.zeros({ 3, 3 }, { device = device, dtype = "int64" })
    x[1] = 7
    x[{ 2, 2 }] = true
    x[{ { 2, 3 }, 3 }] = ty.tensor({ { 4, 5 } })
    assert.same({ { 7, 7, 7 }, { 0, 1, 4 }, { 0, 0, 5 } }, x:totable())
    local large = require("ffi").new("int64_t", 2 ^ 53) + 1
    x[at(3)] = large
    x[x:eq(7)] = large
    assert.is_true(x[3][1]:item() == large and x[1][1]:item() == large)
  end)

  it("leaves the target alone where a position is bad", function()
    local x = counting(3)
    refused(function()
      x[at(9)] = 0
    end, "position 9")
    for _, key in ipairs({ { at(9), at(2) }, { at(1), at(9) } }) do
      refused(function()
        x:view(1, 3)[key] = 0
      end, "position 9")
    end
    expect.close({ 1, 2, 3 }, x)
  end)

  it("adds to a few narrow elements at full precision, and leaves the others", function()
    local function add(x, index, source)
      return x:clone():index_add_(1, index, source)
    end
    -- In bfloat16, 256 + 1 is 256.
    local x, index = (counting(40, 2) * 256):bfloat16(), at(1, 1, 1, 1, 40)
    local source, wanted = tensor({ 1, 1, 1, 1, 0 }, "bfloat16"):view(5, 1):expand(5, 2), x:float()
    wanted[1] = wanted[1] + 4
    expect.close(wanted, add(x, index, source):float(), 0)
    expect.close(wanted, ty.compile(add)(x, index, source):float(), 0)
    local mapped = ty.func.vmap(ty.index_add, { false, false, 1, false })(x, 1, index:expand(3, 5), source)
    expect.close(wanted:expand(3, 40, 2), mapped:float(), 0)
    local before = x:clone()
    refused(function()
      x:index_add_(1, at(41), source:narrow(1, 1, 1))
    end, "position 41")
    expect.close(before, x, 0)
  end)

  it("copies slices of a transposed tensor into one that can be viewed flat", function()
    local x = counting(3, 4):t()
    expect.close({ { 4, 8, 12 }, { 1, 5, 9 } }, x[at(4, 1)])
    for _, y in ipairs({ x[at(4, 1)], x:index_select(2, at(3, 1)), x:flip(1) }) do
      expect.close(y:reshape(-1), y:view(-1), 0)
    end
  end)

  it("refuses values that do not match the mask's count", function()
    local x = counting(4)
    for _, count in ipairs({ 0, 2, 4 }) do
      refused(function()
        x:clone()[x:gt(1)] = ty.zeros({ count }, { device = device })
      end, "3", tostring(count))
    end
  end)

  it("reads a source that overlaps the target before writing", function()
    local x = counting(4)
    x[at(2, 3, 4, 1)] = x
    expect.close({ 4, 1, 2, 3 }, x)
    local order = at(2, 3, 1)
    order[order] = at(7, 8, 9)
    expect.close({ 9, 7, 8 }, order)
  end)

  it("takes CPU positions of any integer dtype, and counts negative ones from the end", function()
    for _, dtype in ipairs({ "int64", "int32", "int8" }) do
      expect.close({ 50, 10 }, (counting(5) * 10)[ty.tensor({ -1, 1 }, { dtype = dtype })])
    end
  end)

  it("reads pairs of positions from a view without copying the view", function()
    local x = counting(50, 60)
    local windows = x:unfold(1, 20, 1):unfold(2, 30, 1)
    ty.reset_peak_memory_stats(device)
    local before = ty.memory_stats(device).live
    local crops = windows[{ at(3, -1), at(31, 2) }]
    assert.is_true(ty.memory_stats(device).peak - before < 4 * windows:numel() / 10)
    expect.close(ty.stack({ x[{ { 3, 22 }, { 31, 60 } }], x[{ { 31, 50 }, { 2, 31 } }] }), crops)
    expect.close({ { 2, 6, 10 }, { 15, 19, 23 } }, counting(2, 3, 4)[{ at(1, 2), {}, at(2, 3) }])
    expect.close({ 3, 1 }, counting(3):expand(4, 3)[{ at(4, 2), at(3, 1) }])
    refused(function()
      local _ = windows[{ at(1), at(32) }]
    end, "position 32")
  end)

  torch.it("reads and writes as PyTorch does, gradients included", function()
    local names = { i = at(3, 1), j = at({ 2 }, { 4 }, { 1 }), m = counting(3, 4):remainder(3):eq(0) }
    names.v = tensor({ true, false, true, true })
    local i, j, m, v = names.i, names.j, names.m, names.v
    for python, key in pairs({
      ["1, :, 2:4"] = { 2, {}, { 3, 4 } },
      ["i - 1"] = i,
      ["i - 1, j - 1"] = { i, j },
      [":, j - 1, i - 1"] = { {}, j, i },
      ["i - 1, :, j - 1"] = { i, {}, j },
      ["i - 1, 1:3, -1"] = { i, { 2, 3 }, -1 },
      ["0, :, i - 1"] = { 1, {}, i },
      ["m"] = m,
      ["m, 1:3"] = { m, { 2, 3 } },
      [":, v"] = { {}, v },
      ["1, v, j - 1"] = { 2, v, j },
    }) do
      for _, transposed in ipairs({ false, true }) do
        local x = (transposed and counting(5, 4, 3):permute(3, 2, 1) or counting(3, 4, 5))
          :detach()
          :requires_grad_()
        local read = x[key]
        local values, written = (read:detach() * -2):requires_grad_(), x:clone()
        written[key] = values
        local grads = ty.grad(read:square():sum() + written:square():sum(), { x, values })
        names.x, names.values = x, values
        local code = [[
          read, written = x[KEY], x.clone()
          written[KEY] = values
          read, written, *torch.autograd.grad(read.square().sum() + written.square().sum(), [x, values])
        ]]
        local wanted = { torch.eval(code:gsub("KEY", python), names) }
        for k, got in ipairs({ read, written, grads[1], grads[2] }) do
          expect.close(wanted[k], got, 0, python .. ", result " .. k)
        end
      end
    end
  end)
end)
