local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn = ty.nn

devices.each("the tape", function(device)
  local function leaf(values)
    return ty.tensor(values, { device = device, requires_grad = true })
  end

  it("adds up paths and passes, and gives each leaf a gradient of its own", function()
    local a, b, upstream = leaf({ 1, 2 }), leaf({ 3, 4 }), ty.ones({ 2 }, { device = device });
    (a + b):backward(upstream);
    (a * a + a):sum():backward()
    expect.close({ 4, 6 }, a.grad)
    expect.close({ 1, 1 }, b.grad)
    expect.close({ 1, 1 }, upstream)
  end)

  it("gives a gradient its tensor's dtype and strides", function()
    local x = ty.ones({ 2, 3, 4 }, { device = device, dtype = "float16" }):permute(3, 1, 2):requires_grad_()
    x:double():cpu():sum():backward()
    assert.same({ x.dtype, x.device, x:stride() }, { x.grad.dtype, x.grad.device, x.grad:stride() })
  end)

  it("keeps an intermediate gradient only on request", function()
    local y = leaf(2) * 3
    local z = y * y
    z:retain_grad();
    (z * 5):backward()
    assert.same({ false, 5 }, { y.grad ~= nil, z.grad:item() })
  end)

  it("returns gradients from ty.grad without touching grad, to any order", function()
    local x = leaf(2)
    local y = x ^ 4
    for _, wanted in ipairs({ 32, 48, 48, 24 }) do
      y = ty.grad(y, { x }, { create_graph = true })[1]
      expect.close(wanted, y)
    end
    assert.is_nil(x.grad)
  end)

  it("gives a view the gradient of the diagonals and strided views taken from it", function()
    local x = leaf({ 1, 2, 3, 4, 5, 6 })
    for _, view in ipairs({
      x:narrow(1, 2, 4):view(2, 2),
      x:view(2, 3):narrow(2, 1, 2),
      x:narrow(1, 1, 2):expand(2, 2),
    }) do
      expect.close({ { 2, 1 }, { 1, 2 } }, ty.grad(view:trace() + view:sum(), { view })[1])
    end
    local middle = x:narrow(1, 2, 4)
    expect.close({ 2, 1, 1, 2 }, ty.grad(middle:as_strided({ 2 }, { 3 }):sum() + middle:sum(), { middle })[1])
    expect.close({ 0, 1, 0, 0, 0, 1 }, ty.grad(middle:as_strided({ 2 }, { 4 }):sum(), { x })[1])
  end)

  it("returns the gradients of more inputs than Lua's stack holds", function()
    local inputs = {}
    for i, x in ipairs(ty.ones({ 10000 }, { device = device }):split(1)) do
      inputs[i] = x:requires_grad_()
    end
    expect.close({ 3 }, ty.grad(inputs[10000]:sum() * 3, inputs, { allow_unused = true })[10000])
  end)

  it("takes grad_outputs whose first place is empty", function()
    local x = leaf({ 1, 2 })
    expect.close({ 7, 7 }, ty.grad({ x:sum(), x * 2 }, { x }, { nil, ty.full_like(x, 3) })[1])
  end)

  it("drops a long chain of tensors that are one another's gradients", function()
    collectgarbage()
    local live, x = ty.memory_stats("cpu").live, ty.ones(1)
    for _ = 1, 200000 do
      local y = ty.ones(1)
      y.grad = x
      x:free()
      x = y
    end
    x:free()
    assert.is_true(ty.memory_stats("cpu").live <= live)
  end)

  it("trains through a gradient penalty", function()
    local critic, x = nn.Linear(2, 1):to(device), leaf({ { 1, 2 }, { 3, 4 } })
    ty.grad(critic(x):sum(), { x }, { create_graph = true })[1]:square():sum():backward()
    expect.close(critic.weight * 4, critic.weight.grad)
  end)

  it("names an input that the output does not depend on", function()
    local x, unused = leaf(1), leaf(1)
    expect.error(function()
      ty.grad(x * 2, { x, unused })
    end, "input 2", "allow_unused")
    assert.is_nil(ty.grad(x * 2, { x, unused }, { allow_unused = true })[2])
  end)

  it("refuses a second pass over freed values, unless the first retained them", function()
    local x = leaf(3)
    local y = x:square()
    y:backward({ retain_graph = true })
    y:backward()
    expect.error(function()
      y:backward()
    end, "autograd_spec.lua:", "square", "retain_graph")
    expect.close(12, x.grad)
  end)

  it("refuses an output of several numbers without a gradient of their shape", function()
    local y = leaf({ 1, 2 }) * 2
    expect.error(function()
      y:backward()
    end, "float32[2]", "mean()")
    expect.error(function()
      y:backward(ty.ones({ 3 }, { device = device }))
    end, "float32[3]", "float32[2]")
  end)

  for name, spoil in pairs({
    ["an operator"] = function(y)
      y:mul_(2)
    end,
    ["a view"] = function(y)
      y[1]:zero_()
    end,
    ["an assignment"] = function(y)
      y[y:gt(0)] = 0
    end,
    ["a detached tensor"] = function(y)
      y.data:normal_()
    end,
    ["no_grad"] = function(y)
      ty.no_grad(y.copy_, y, y + 1)
    end,
  }) do
    it("notices a needed value that was overwritten through " .. name, function()
      local y = leaf({ 1, 2 }):exp()
      local loss = y:sum()
      spoil(y)
      expect.error(function()
        loss:backward()
      end, "exp", "changed in place")
    end)
  end

  it("notices weights that an optimiser changed before backward", function()
    local layer, x = nn.Linear(2, 2):to(device), leaf({ 1, 2 })
    local late = layer(x):sum()
    layer(x):sum():backward()
    ty.optim.SGD(layer:parameters()):step()
    expect.error(function()
      late:backward()
    end, "changed in place")
  end)

  it("refuses a write through a view that was made under no_grad", function()
    local y = ty.ones({ 2 }, { device = device, requires_grad = true }) * 2
    local view = ty.no_grad(y.narrow, y, 1, 1, 1)
    expect.error(function()
      view:mul_(3)
    end, "made under no_grad")
    assert.same({ 2, 2 }, y:totable())
  end)

  it("keeps a custom operator's result apart from the input that it returns", function()
    local reverse = ty.custom_op({
      forward = function(_, x)
        return x
      end,
      backward = function(_, g)
        return -g
      end,
    })
    local x = ty.ones({ 2 }, { device = device, requires_grad = true })
    local y = x * 2
    local total = (reverse(y):mul_(3) + y):sum()
    total:backward()
    assert.equal(16, total:item())
    assert.same({ -4, -4 }, x.grad:totable())
  end)

  it("lets a leaf, or a view of one, be changed only under no_grad", function()
    local x = leaf({ 1, 2 })
    for _, target in ipairs({ x, x[1] }) do
      expect.error(function()
        target:add_(1)
      end, "ty.no_grad")
      ty.no_grad(target.add_, target, 1)
    end
    expect.close({ 3, 3 }, x)
    assert.is_true(x.is_leaf)
  end)

  it("lets a compiled function write to an argument with a history, but not to a view of a leaf", function()
    local x, rectify = leaf({ -1, 2 }), ty.compile(function(y)
      return y:relu_()
    end)
    for _ = 1, 2 do
      expect.close({ 0, 4 }, rectify(x * 2))
      expect.error(function()
        rectify(x:view(2))
      end, "in place", "no_grad")
    end
    assert.is_true(x.is_leaf)
  end)

  it("follows values that are written into a plain tensor", function()
    local x, rows = leaf({ 1, 2 }), ty.zeros({ 3, 2 }, { device = device })
    local last = rows[3]
    for i = 1, 3 do
      rows[i] = x * i
    end
    rows[{ 2, 1 }] = 0
    (rows:sum() + last:sum() * 10):backward()
    expect.close({ 34, 36 }, x.grad)
  end)

  it("runs hooks in order, until they are removed", function()
    local x, seen = leaf(1), {}
    local doubling = x:register_hook(function(grad)
      return grad * 2
    end)
    x:register_hook(function(grad)
      seen[#seen + 1] = grad:item()
    end)
    x:register_post_accumulate_grad_hook(function(same)
      seen[#seen + 1] = same.grad:item()
    end);
    (x + x):backward()
    doubling:remove();
    (x + x):backward()
    assert.same({ 4, 4, 2, 6 }, seen)
  end)

  it("passes on a hook's error unchanged, and works afterwards", function()
    local x, thrown = leaf(1), {}
    local handle = x:register_hook(function()
      error(thrown)
    end)
    local y = x + 1
    assert.equal(thrown, select(2, pcall(y.backward, y)))
    handle:remove()
    y:backward()
    expect.close(1, x.grad)
  end)

  it("lets a hook run a backward pass of its own, or catch an error", function()
    local x, inner = leaf(1), leaf(3)
    x:register_hook(function(grad)
      assert.is_false(pcall(ty.matmul, grad, grad))
      ty.enable_grad(function()
        inner:square():backward()
      end)
      return grad * inner.grad
    end);
    (x * 2):backward()
    expect.close(12, x.grad)
  end)

  it("lets a hook run the backward pass that it is part of", function()
    local x, calls = leaf(1), 0
    local y = x + 1
    for _ = 1, 3 do
      y:register_hook(function()
        calls = calls + 1
        if calls == 1 then
          y:backward()
        end
      end)
    end
    y:backward()
    assert.same({ 6, 2 }, { calls, x.grad:item() })
  end)

  it("runs further hooks after one that clears the gradient", function()
    local x, seen = leaf(1), {}
    for i = 1, 2 do
      x:register_post_accumulate_grad_hook(function(same)
        seen[i] = same.grad and same.grad:item() or "cleared"
        same.grad = nil
        collectgarbage() -- from here, the sanitized run notices any use of the gradient
      end)
    end
    x.grad = ty.ones_like(x)
    x:backward()
    assert.same({ 2, "cleared" }, seen)
  end)

  describe("with ty.custom_op", function()
    local cube = ty.custom_op({
      forward = function(ctx, x, scale)
        ctx:save_for_backward(x)
        ctx.scale = scale
        return x * x * x * scale, x:gt(0)
      end,
      backward = function(ctx, grad)
        return grad * 3 * ctx.saved_tensors[1]:square() * ctx.scale
      end,
    })

    it("differentiates twice, beside plain arguments and results without a gradient", function()
      local x = leaf(2)
      local y, positive = cube(x, 10)
      local derivative = ty.grad(y, { x }, { create_graph = true })[1]
      derivative:backward()
      assert.same(
        { 80, 120, 120, false },
        { y:item(), derivative:item(), x.grad:item(), positive.requires_grad }
      )
    end)

    it("keeps its context's tensors, and gradients, past the end of a scope", function()
      local x, grad = leaf(3), nil
      local square = ty.custom_op({
        forward = function(ctx, value)
          ctx.derivative = value * 2
          return value * value
        end,
        backward = function(ctx, upstream)
          return upstream * ctx.derivative
        end,
      })
      local y = ty.scope(square, x)
      ty.scope(function()
        y:backward()
        grad = x.grad
      end)
      expect.close(6, grad)
    end)

    it("notices a saved tensor that was overwritten", function()
      local x = leaf(2) + 0
      local y = cube(x, 1)
      x:add_(1)
      expect.error(function()
        y:backward()
      end, "changed in place")
    end)

    it("names the layer whose gradient has the wrong shape", function()
      local Faulty = nn.Module:extend("Faulty")
      function Faulty.forward(_, x)
        return ty.custom_op({
          forward = function(_, value)
            return value * 2
          end,
          backward = function(_, grad)
            return grad:sum(1)
          end,
        })(x)
      end
      local y = nn.Sequential(nn.ReLU(), Faulty())(leaf({ { 1, 2 } }))
      expect.error(function()
        y:sum():backward()
      end, "Faulty", "float32[2]", "[1, 2]")
    end)
  end)

  describe("with rows that are read or written one at a time", function()
    local function position(i)
      return ty.tensor({ i }, { dtype = "int64", device = device })
    end
    local function sum_of(x, read)
      local total = 0
      for i = 1, #x do
        total = total + (read(i) * i):sin():sum()
      end
      return total
    end
    local losses = {}
    losses["by number"] = function(x)
      local rows, total = ty.zeros_like(x), 0
      for i = 1, #x do
        rows[i] = x[i]:sin() * (i > 1 and rows[i - 1]:clone() + 1 or 1)
        total = total + (x[{ i, i % 4 + 1 }] * rows[i]:clone()):sum()
      end
      return total + rows:sum()
    end
    losses["by index tensors"] = function(x)
      local rows = ty.zeros({ #x + 1, 4 }, { dtype = x.dtype, device = device })
      local total = sum_of(x, function(i)
        rows:index_copy_(1, position(i), ty.nn.functional.embedding(position(i), x):sin())
        rows[{ { 2, -1 } }]:index_add_(1, position(i), x:index_select(1, position(#x + 1 - i)))
        return rows[position(i + 1)] * rows[position(i)]
      end)
      return total / #x + rows:sum()
    end
    losses["through new views"] = function(x)
      local rest = x
      return sum_of(x, function(i)
        rest = i > 1 and rest[{ { 2, -1 } }] or rest
        return rest[1] * x.T[{ {}, i }] + x.T:view(2, 2, -1):index_select(3, position(i)):sum()
      end) / #x
    end

    local function penalty_of(fn)
      return function(x)
        return (ty.func.grad(fn)(x) / 4):sin():sum()
      end
    end
    local function bytes_allocated(fn, count)
      local x, bytes = ty.rand({ 4, count }, { device = device }):t():requires_grad_(), 0
      local profile = ty.profile(function()
        fn(x):backward()
      end)
      for _, event in ipairs(profile.events) do
        bytes = bytes + event.allocated
      end
      return bytes
    end

    for name, loss in pairs(losses) do
      it("has a cost that follows their number, " .. name, function()
        for _, fn in ipairs({ loss, penalty_of(loss), penalty_of(penalty_of(loss)) }) do
          expect.gradients(fn, { (ty.rand({ 4, 5 }, { dtype = "float64", device = device }) / 8):t() })
          assert.is_true(bytes_allocated(fn, 160) < 5 * bytes_allocated(fn, 40))
        end
      end)

      it("gives a compiled function the same gradient, " .. name, function()
        local x = ty.rand({ 4, 20 }, { dtype = "float64", device = device }):t():requires_grad_()
        expect.close(ty.grad(loss(x), { x })[1], ty.grad(ty.compile(loss)(x), { x })[1])
      end)

      it("has such a cost in a compiled function too, " .. name, function()
        local function bytes_moved(count)
          local step = ty.compile(function(x)
            loss(x):backward()
          end)
          step(ty.rand({ count, 4 }, { device = device }):requires_grad_())
          local bytes, units = 0, { bytes = 1, KiB = 2 ^ 10, MiB = 2 ^ 20 }
          for amount, unit in step:explain():gmatch("moves ([%d.]+) (%a+)") do
            bytes = bytes + amount * units[unit]
          end
          return bytes
        end
        assert.is_true(bytes_moved(240) < 5 * bytes_moved(60))
      end)
    end

    it("shows a view in between all of its gradient", function()
      local x = leaf({ { 1, 2, 3 }, { 4, 5, 6 } })
      local hooked, kept = x.T, x.T
      hooked:register_hook(function(grad)
        return grad * 10
      end)
      kept:retain_grad()
      local total = 0
      for i = 1, 3 do
        total = total + (hooked:view(3, 2)[i] + kept:view(3, 2)[i]):sum() * i
      end
      total:backward()
      assert.same({ { 1, 1 }, { 2, 2 }, { 3, 3 } }, kept.grad:totable())
      assert.same({ { 11, 22, 33 }, { 11, 22, 33 } }, x.grad:totable())
    end)

    it("finds the rows of a leaf that has been laid out anew since", function()
      local x = leaf({ { 1, 2 }, { 3, 4 } })
      local total = 0
      for i = 1, 4 do
        total = total + x.T[i % 2 + 1]:sum() * i
      end
      x.data = x.data:t()
      total:backward()
      assert.same({ { 6, 4 }, { 6, 4 } }, x.grad:totable())
    end)
  end)

  it("differentiates a loop that takes a gradient at each step", function()
    for _, slope in ipairs({
      ty.func.grad(function(x)
        return x:square():sum()
      end),
      function(x)
        return ty.grad(x:square(), { x }, { create_graph = true })[1]
      end,
    }) do
      local start = ty.tensor({ 3 }, { device = device, requires_grad = true })
      local x = start
      for _ = 1, 4 do
        x = x - slope(x) / 4
      end
      x:backward()
      assert.same({ 3 / 16, 1 / 16 }, { x:item(), start.grad:item() })
    end
  end)

  it("trains through the first handle of parameters that were fetched twice", function()
    local model = nn.Linear(1, 1, false)
    local first = model:parameters()
    nn.init.ones_(model:to(device):parameters()[1])
    model(ty.ones({ 1 }, { device = device })):sum():backward()
    ty.optim.SGD(first, { lr = 0.25 }):step()
    expect.close({ { 0.75 } }, model.weight)
  end)
end)
