-- A compiled function never gives a stale answer: whatever it depends on takes effect, or is refused.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn = ty.nn

devices.each("ty.compile's guards", function(device)
  local function tensor(values)
    return ty.tensor(values, { device = device })
  end

  it("record again for another shape, dtype or strides, and keep each recording", function()
    local step = ty.compile(function(x)
      return (x * 2):sum(1)
    end)
    local x = tensor({ { 1, 2 }, { 3, 4 } })
    for _ = 1, 2 do
      assert.same({ 8, 12 }, step(x):totable())
      assert.same({ 6, 14 }, step(x:t()):totable())
      assert.same({ 2, 4 }, step(x:narrow(1, 1, 1)):totable())
      assert.same({ 6, 8 }, step(x:narrow(1, 2, 1)):totable())
      assert.equal("float64", step(x:double()).dtype)
    end
    assert.equal(4, step:recording_count())
    assert.truthy(step:explain():find("the strides of tensor argument 1 changed", 1, true))
  end)

  it("follow plain arguments, tables of tensors and the number of arguments", function()
    local step = ty.compile(function(batch, factor, extra)
      return { y = batch.x * factor + batch.more[1], sign = 1 / factor }, nil, extra
    end)
    local function call(x, ...)
      return step({ x = tensor({ x }), more = { tensor({ 1 }) } }, ...)
    end
    assert.same({ 7 }, call(3, 2).y:totable())
    assert.same({ 9 }, call(4, 2).y:totable())
    assert.equal(1, step:recording_count())
    assert.equal(math.huge, call(4, 0).sign)
    assert.equal(-math.huge, call(4, -1 / math.huge).sign)
    assert.equal("tag", select(3, call(4, 2, "tag")))
    assert.equal(3, select("#", call(4, 2)))
  end)

  it("tell aliased arguments from separate ones", function()
    local step = ty.compile(function(a, b)
      a:add_(1)
      return a + b
    end)
    local x = tensor({ 1, 2, 3 })
    assert.same({ 12, 13 }, step(tensor({ 1, 2 }), tensor({ 10, 10 })):totable())
    assert.same({ 5, 6 }, step(x:narrow(1, 1, 2), x:narrow(1, 2, 2)):totable())
    assert.same({ 2, 3, 3 }, x:totable())
    local y = tensor({ 1, 2 })
    assert.same({ 4, 6 }, step(y, y):totable())
  end)

  it("tell an argument that is also captured from one that is not", function()
    local state = tensor({ 1, 2 })
    local step = ty.compile(function(x)
      state:add_(1)
      return x * 2
    end)
    assert.same({ 4, 6 }, step(state):totable())
    assert.same({ 20, 20 }, step(tensor({ 10, 10 })):totable())
    assert.same({ 8, 10 }, step(state):totable())
    assert.equal(2, step:recording_count())
  end)

  it("give each call its own view of a captured tensor", function()
    local x, w = tensor({ { 1, 2 } }), tensor({ { 3, 4 } }):requires_grad_()
    local views = ty.compile(function()
      return x:t(), w:detach(), w:t(), x
    end)
    for call = 1, 2 do
      local turned, detached, weights, same = views()
      assert.same({ false, false, true }, { turned.requires_grad, detached.requires_grad, same == x })
      turned:requires_grad_()
      detached:requires_grad_()
      weights:sum():backward()
      expect.close({ { call, call } }, w.grad)
    end
  end)

  it("give the eager gradients when one tensor is passed twice and written", function()
    local weight = tensor({ 1 }):requires_grad_()
    local step = ty.compile(function(a, b)
      weight.grad = nil
      b:add_(weight)
      local _ = (a * 3 + weight):sum():backward()
    end)
    for _ = 1, 2 do
      local x = tensor({ 1 })
      step(x, x)
      assert.equal(4, weight.grad:item())
      step(tensor({ 1 }), tensor({ 1 }))
      assert.equal(1, weight.grad:item())
    end
  end)

  it("return views that share their history with their bases", function()
    local weight = tensor({ 1 }):requires_grad_()
    local step = ty.compile(function(x)
      local y = x * 2
      return x:narrow(1, 1, 1), y:narrow(1, 1, 2), y:narrow(1, 2, 1)
    end)
    for call = 1, 2 do
      local x = tensor({ 1, 2, 3 })
      local of_x, wide, narrow = step(x)
      of_x:add_(weight)
      narrow:add_(weight * 10)
      local _ = (x:sum() + wide:sum()):backward()
      assert.equal(11 * call, weight.grad:item())
    end
  end)

  it("write through to arguments wherever they lie", function()
    local step = ty.compile(function(x)
      x:sub_(x:cumsum(1):cumsum(1):amax())
      return x
    end)
    local wide = ty.ones({ 2, 40 }, { device = device })
    for column = 1, 40 do
      local x = wide:select(2, column)
      assert.is_true(step(x) == x)
      expect.close({ -2, -2 }, step(ty.ones({ 2 }, { device = device })))
    end
    expect.close(ty.full({ 2, 40 }, -2), wide)
    assert.equal(2, step:recording_count())
  end)

  it("follow upvalues, globals, and fields of tables and modules", function()
    local Scale = nn.Module:extend("Scale")
    local power = 1
    function Scale:forward(x)
      return x ^ power * self.factor
    end
    local layer, options, offset = Scale(), {}, tensor({ 0 })
    layer.factor = 2
    local environment = { shift = 0 }
    local read_shift = setfenv(assert(loadstring("return shift")), environment)
    local step = ty.compile(function(x)
      return layer(x) + read_shift() + (options.extra or 0) + offset
    end)
    local x = tensor({ 3 })
    assert.equal(6, step(x):item())
    power = 2
    assert.equal(18, step(x):item())
    layer.factor = 1
    assert.equal(9, step(x):item())
    environment.shift = 10
    assert.equal(19, step(x):item())
    options.extra = 100
    assert.equal(119, step(x):item())
    offset = tensor({ 1000 })
    assert.equal(1119, step(x):item())
    offset:add_(1)
    assert.equal(1120, step(x):item())
    assert.equal(5, step:recording_count()) -- another `offset` needs no other kernels
    assert.truthy(step:explain():find("layer.factor changed from 2 to 1", 1, true))
  end)

  it("follow a parent class through a subclass with no methods of its own", function()
    local Base, factor = nn.Module:extend("Base"), 2
    function Base.forward(_, x)
      return x * factor
    end
    local step = ty.compile(Base:extend("Child")())
    assert.equal(2, step(tensor({ 1 })):item())
    factor = 3
    assert.equal(3, step(tensor({ 1 })):item())
  end)

  it("pass over a loader within reach", function()
    local trainer = { model = nn.ReLU() }
    trainer.loader = ty.data.Loader(ty.data.TensorDataset(ty.ones(8, 2)), { batch_size = 2, device = device })
    local step = ty.compile(function(x)
      return trainer.model(x)
    end)
    for x in trainer.loader:iter() do
      assert.equal(4, step(x):sum():item())
    end
    assert.equal(1, step:recording_count())
  end)

  it("give up older recordings when memory is short", function()
    local step = ty.compile(function(x, length)
      return x:expand({ length }):cumsum(1):cumsum(1):amax()
    end)
    collectgarbage()
    ty.set_memory_limit(device, ty.memory_stats(device).live + 60 * 2 ^ 20)
    finally(function()
      ty.set_memory_limit(device, nil)
    end)
    for length = 2 ^ 21, 2 ^ 21 + 4 do
      assert.equal(length * (length + 1) / 2, step(tensor({ 1 }):long(), length):item())
    end
    expect.error(function()
      step(tensor({ 1 }):long(), 2 ^ 24)
    end, "memory")
    assert.equal(6, step(tensor({ 1 }):long(), 3):item())
  end)

  it("follow hooks and layers added later", function()
    local model = nn.Sequential(nn.ReLU())
    local step, x = ty.compile(model), tensor({ -1, 2 })
    assert.same({ 0, 2 }, step(x):totable())
    local hook = model[1]:register_forward_hook(function(_, _, y)
      return y + 1
    end)
    assert.same({ 1, 3 }, step(x):totable())
    hook.remove()
    model:append(nn.Tanh())
    expect.close({ 0, math.tanh(2) }, step(x))
  end)

  it("follow the modes", function()
    local layer = nn.Linear(8, 8):to(device)
    local step, x = ty.compile(layer), ty.ones({ 8, 8 }, { device = device })
    assert.is_true(step(x).requires_grad)
    assert.is_false(ty.no_grad(step, x).requires_grad)
    assert.equal("bfloat16", ty.autocast("bfloat16", step, x).dtype)
    assert.equal("float32", step(x).dtype)
  end)

  it("keep state that the function makes on first use, or rebinds", function()
    local cache, total = {}, tensor({ 0 })
    local step = ty.compile(function(x)
      cache.count = cache.count or ty.zeros_like(x)
      total = total + cache.count:add_(1) * x
      return total
    end)
    for _, wanted in ipairs({ 2, 6, 12, 20 }) do
      assert.equal(wanted, step(tensor({ 2 })):item())
      assert.equal(wanted, total:item())
    end
  end)

  it("rebind again after the caller has put the old value back", function()
    local state, front, back = {}, tensor({ 1 }), tensor({ 0 })
    local step = ty.compile(function(x)
      state.total = (state.total or 0) + x
      return state.total
    end)
    local double = ty.compile(function()
      front, back = back:copy_(front * 2), front
    end)
    for _ = 1, 2 do
      state.total = nil
      for i = 1, 2 do
        assert.equal(3 * i, step(tensor({ 3 })):item())
        double()
      end
    end
    assert.equal(16, front:item())
    assert.truthy(step:explain():find("inside the function, state.total is another tensor", 1, true))
  end)

  it("keep state in a list, made on first use or growing", function()
    local sums, history = {}, {}
    local add = ty.compile(function(x)
      sums[1] = sums[1] or ty.zeros_like(x)
      return sums[1]:add_(x) * 1
    end)
    local append = ty.compile(function(x)
      history[#history + 1] = x
      return ty.cat(history, 1):sum()
    end)
    for i, wanted in ipairs({ 1, 3, 6, 10 }) do
      assert.equal(wanted, add(tensor({ i })):item())
      assert.equal(wanted, append(tensor({ i })):item())
    end
    assert.equal(2, add:recording_count())
  end)

  it("follow the user's Lua modules and classes, however they are named", function()
    local settings, Class = { a = 1, b = 1 }, {}
    Class.__index = Class
    package.loaded.jitter = settings
    rawset(_G, "jitter", settings)
    finally(function()
      package.loaded.jitter = nil
      rawset(_G, "jitter", nil)
    end)
    local object = setmetatable({}, Class)
    for _, name in ipairs({ "jitter.a", "_G.jitter.a", "require('jitter').a", "(object.a or 1)" }) do
      local source = "local object = ... return function(x) return x * %s end"
      local step = ty.compile(assert(loadstring(source:format(name)))(object))
      settings.a, Class.a = 1, nil
      assert.equal(1, step(tensor({ 1 })):item())
      settings.a, Class.a = 2, 2
      assert.equal(2, step(tensor({ 1 })):item(), name)
    end
  end)

  it("follow an object that is only a key", function()
    local set = { [{ factor = 1 }] = true }
    local step = ty.compile(function(x)
      return x * next(set).factor
    end)
    assert.equal(1, step(tensor({ 1 })):item())
    next(set).factor = 2
    assert.equal(2, step(tensor({ 1 })):item())
  end)

  it("follow hooks on a gradient, and what they read", function()
    local captured, passed, factor = tensor({ 1 }):requires_grad_(), tensor({ 1 }):requires_grad_(), 5
    local step = ty.compile(function(weight)
      return ty.cat(ty.grad((captured * weight):sum(), { captured, weight }), 1)
    end)
    local function scale(grad)
      return grad * factor
    end
    assert.same({ 1, 1 }, step(passed):totable())
    local hook = captured:register_hook(scale)
    assert.same({ 5, 1 }, step(passed):totable())
    factor = 6
    assert.same({ 6, 1 }, step(passed):totable())
    hook.remove()
    assert.same({ 1, 1 }, step(passed):totable())
    passed:register_hook(scale)
    assert.same({ 1, 6 }, step(passed):totable())
  end)

  it("warn once when recordings pile up", function()
    local path = os.tmpname()
    local channel = ty.logging.channel("tycho", { file = path, stderr = false })
    local step = ty.compile(function(x, factor)
      return x * factor
    end)
    for factor = 2, 30 do
      assert.equal(factor, step(tensor({ 1 }), factor):item())
    end
    channel:configure({ file = false, stderr = true })
    local file = assert(io.open(path))
    local text = file:read("*a")
    file:close()
    os.remove(path)
    assert.equal(1, select(2, text:gsub("\n", "")))
    assert.truthy(text:find("argument 2 changed from 12 to 13.*as a tensor"))
  end)

  describe("refuse", function()
    local function refuses(fn, ...)
      expect.error(function()
        ty.compile(fn)(tensor({ 1, 2 }))
      end, ...)
      assert.equal(3, tensor({ 1, 2 }):sum():item())
    end

    it("files and loaders", function()
      local path = os.tmpname()
      finally(function()
        os.remove(path)
      end)
      ty.save(path, ty.ones(2))
      refuses(function(x)
        ty.save(path, x)
      end, "inside a compiled function")
      refuses(function()
        return ty.load(path)
      end, "inside a compiled function")
      assert.same({ 1, 1 }, ty.load(path):totable())
      refuses(
        ty.data.Loader(ty.data.TensorDataset(ty.ones(4)), { batch_size = 2 }):iter(),
        "pass it each batch"
      )
    end)

    it("seeding", function()
      refuses(function()
        ty.manual_seed(1)
      end, "seeded")
    end)

    it("yielding", function()
      coroutine.wrap(refuses)(function()
        coroutine.yield()
      end, "cannot yield")
      refuses(coroutine.yield, "cannot yield")
    end)

    it("reading values", function()
      for _, read in ipairs({ "item", "totable", "nonzero", "data_ptr" }) do
        refuses(function(x)
          local y = x:sum({ 1 }, { keepdim = true })
          return y[read](y)
        end, "inside a compiled function", "after the call")
      end
      refuses(tostring, "inside a compiled function")
      for count, option in pairs({ [ty.bincount] = "minlength", [ty.nn.functional.one_hot] = "num_classes" }) do
        refuses(function(x)
          return count(x:long())
        end, "inside a compiled function", option)
      end
      refuses(function(x)
        return x[x:gt(1)]
      end, "inside a compiled function")
    end)

    it("a gradient that would come back through a tensor that it wrote into", function()
      local weight, buffer = tensor({ 2 }):requires_grad_(), tensor({ 0, 0 })
      local step = ty.compile(function(x)
        buffer:narrow(1, 1, 1):copy_(x * weight)
        return x:mul_(weight)
      end)
      for i = 1, 4 do
        local y = step(tensor({ i }))
        assert.same({ 2 * i, 2 * i }, { y:item(), buffer:sum():item() })
        for _, written in ipairs({ y, buffer }) do
          expect.error(function()
            (written + weight):sum():backward()
          end, "cannot flow back into a compiled function")
        end
      end
    end)

    it("a gradient that would come back through an argument that it wrote into", function()
      local weight, total = tensor({ 2 }):requires_grad_(), tensor({ 0, 0 })
      local add = ty.compile(function(sum, x)
        sum:add_(x * weight)
      end)
      for i = 1, 4 do
        add(total:narrow(1, 1, 1), tensor({ 1 }))
        assert.equal(2 * i, total:sum():item())
        expect.error(function()
          (total + weight):sum():backward()
        end, "cannot flow back into a compiled function")
      end
    end)

    it("history that an alias would hide, before any gradient is made", function()
      local weight, x = tensor({ 2 }):requires_grad_(), tensor({ 1, 1, 1 })
      local function step(a, b)
        b:add_(weight)
        local _ = (a * 3 + weight):sum():backward()
      end
      expect.error(function()
        ty.compile(step)(x:narrow(1, 1, 2), x:narrow(1, 2, 2))
      end, "overlaps", ":clone()")
      assert.is_nil(weight.grad)
    end)

    it("a gradient from a value that was overwritten through an alias", function()
      local weight, state = tensor({ 2 }):requires_grad_(), tensor({ 1 })
      expect.error(function()
        ty.compile(function(x)
          local y = x * weight
          state:add_(1)
          y:sum():backward()
        end)(state:view(1))
      end, "changed in place")
    end)

    it("a write into a returned view that had to be a copy", function()
      local images = ty.ones({ 2, 3, 3, 2 }, { device = device }):permute(1, 4, 2, 3)
      local flat = ty.compile(function(x)
        return x:view(2, -1)
      end)(images)
      expect.error(function()
        flat:add_(1)
      end, "copy")
    end)

    it("too many tensors", function()
      local list, x = {}, tensor({ 1 })
      for i = 1, 10000 do
        list[i] = x
      end
      expect.error(function()
        ty.compile(type)(list)
      end, "at most 4096 tensors")
    end)

    it("none of as many as that", function()
      local list = ty.arange(0, 4096):to(device):unbind(1)
      local reverse = ty.compile(function(given)
        local reversed = {}
        for i, x in ipairs(given) do
          reversed[#given + 1 - i] = x
        end
        return reversed
      end)
      for _ = 1, 2 do
        assert.equal(4095, reverse(list)[1]:item())
      end
    end)

    it("what cannot be called", function()
      expect.error(function()
        ty.compile(3)
      end, "ty.compile: fn")
    end)
  end)
end)
