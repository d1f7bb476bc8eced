-- Each operator's forward mode is also checked in spec/operators/table.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

local F, func, nn = ty.nn.functional, ty.func, ty.nn
local grad, vmap = func.grad, func.vmap

local function parameters_of(model)
  local parameters = {}
  for name, weight in model:named_parameters() do
    parameters[name] = weight:detach()
  end
  return parameters
end

devices.each("ty.func", function(device)
  local randn = devices.randn(device, "float64")

  before_each(function()
    ty.manual_seed(1)
  end)

  it("takes gradients by tables and by several arguments, and leaves no trace", function()
    local x, y = randn(3), randn(3)
    local grads, value, aux = func.grad_and_value(function(p, scale, q)
      return (p.x * q):sum() * scale, { q * 2, "note" }
    end, { 1, 3 }, true)({ x = x, unused = y }, 5, y)
    expect.close(y * 5, grads[1].x)
    expect.close(y * 0, grads[1].unused)
    expect.close(x * 5, grads[2])
    expect.close(x:dot(y) * 5, value)
    expect.close(y * 2, aux[1])
    assert.equal("note", aux[2])
    assert.is_false(x.requires_grad or grads[2].requires_grad or value.requires_grad or aux[1].requires_grad)
    expect.close(x:cos(), ty.no_grad(vmap(grad(ty.sin)), x))
  end)

  it("keeps nested variables apart", function()
    local x = randn()
    expect.close(-x:cos(), grad(grad(grad(ty.sin)))(x))
    -- d/dx (x * d/dy (x + y)) is 1, even where y is x.
    expect.close(
      1,
      grad(function(a)
        return a * grad(function(b)
          return a + b
        end)(a)
      end)(x)
    )
    expect.close(
      x * 2,
      select(
        2,
        func.jvp(function(a)
          return select(
            2,
            func.jvp(function(b)
              return a * a * b
            end, x, ty.ones_like(x))
          )
        end, x, ty.ones_like(x))
      )
    )
  end)

  it("lets backward through, to arguments and to captured tensors", function()
    local function fn(x, w)
      local function inner(v)
        return (v:matmul(w):tanh() * w[1]):sum()
      end
      local _, slope = func.jvp(inner, x[1], x[2])
      return vmap(grad(inner))(x):sum() + slope + func.hessian(inner)(x[1]):sum()
    end
    expect.gradients(fn, { randn(2, 3), randn(3, 3) })
  end)

  torch.it("agrees with torch.func in each nesting of two transforms", function()
    local x, w = randn(2, 3), randn(3, 3)
    local function fn(v)
      return (v:matmul(w):softmax(-1) * v):cumsum(-1):sin()
    end
    local transforms = {
      vmap = vmap,
      jacrev = func.jacrev,
      jacfwd = func.jacfwd,
      hessian = func.hessian,
    }
    for outer_name, outer in pairs(transforms) do
      for inner_name, inner in pairs(transforms) do
        local input = (outer == vmap or inner == vmap) and x or x[1]
        input = outer == vmap and inner == vmap and ty.stack({ x, x * 2 }) or input
        local code = "torch.func.%s(torch.func.%s(lambda v: ((v @ w).softmax(-1) * v).cumsum(-1).sin()))(x)"
        local wanted = torch.eval(code:format(outer_name, inner_name), { x = input:cpu(), w = w:cpu() })
        expect.close(wanted, outer(inner(fn))(input), 1e-9, outer_name .. " of " .. inner_name)
      end
    end
  end)

  it("gives a Jacobian for each result and argument", function()
    local a, b = randn(2), randn(3)
    for _, jacobian in ipairs({ func.jacrev, func.jacfwd }) do
      local blocks, aux = jacobian(function(x, rest)
        return { x:square(), outer = x:outer(rest.b), largest = x:argmax() }, 7
      end, { argnums = { 1, 2 }, has_aux = true, chunk_size = 2 })(a, { b = b })
      expect.close((a * 2):diag(), blocks[1][1])
      expect.close(ty.zeros(2, 3), blocks[1][2].b)
      expect.close(a:view(2, 1, 1) * ty.eye(3):to(a), blocks.outer[2].b)
      expect.close({ 0, 0 }, blocks.largest[1])
      assert.equal(7, aux)
    end
  end)

  it("pulls back more than once, through several results and a compiled function's tape", function()
    local x, y = randn(3), randn(3)
    local results, pull_back = func.vjp(function(a, b)
      return a * b, a + b
    end, x, y)
    expect.close(x + y, results[2])
    for _ = 1, 2 do
      local dx, dy = pull_back({ y, x })
      expect.close(y * y + x, dx)
      expect.close(x * y + x, dy)
    end
    local sine = ty.compile(ty.sin)(x:requires_grad_())
    expect.close(
      x:cos():diag(),
      vmap(function(row)
        return ty.grad(sine, x, row)[1]
      end)(ty.eye(3):to(y))
    )
  end)

  it("differentiates recurrent layers and attention forwards", function()
    local lstm, x, v = nn.LSTM(8, 8):to(device), randn(3, 2, 8):float(), randn(3, 2, 8):float()
    local function fn(input)
      local y = lstm(input):unsqueeze(1)
      return F.scaled_dot_product_attention(y, y, y, { is_causal = true })
    end
    local _, slope = func.jvp(fn, x, v)
    expect.close((fn(x + v * 0.01) - fn(x - v * 0.01)) / 0.02, slope, 2e-3)
  end)

  it("takes a custom operator forwards, unless its backward leaves the tape", function()
    local function slope(prepare)
      local triple = ty.custom_op({
        forward = function(_, x)
          return x * 3
        end,
        backward = function(_, g)
          return prepare(g) * 3
        end,
      })
      return func.jacfwd(triple)(randn())
    end
    expect.close(3, slope(ty.clone))
    expect.error(function()
      slope(ty.detach)
    end, "forward mode needs a backward that is made of differentiable operators")
  end)

  local models = {
    ["a convolutional network"] = function()
      return nn.Sequential(
        nn.Conv2d(2, 4, 3, { padding = 1, stride = 2 }),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 2, { groups = 2, dilation = 2, padding = 1 }),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 2, 2),
        nn.Flatten(),
        nn.Linear(18, 3)
      ),
        randn(4, 2, 2, 8, 8):float()
    end,
    ["a transformer with tied weights"] = function()
      local model = nn.Sequential(
        nn.Embedding(7, 16),
        nn.TransformerEncoderLayer(16, 2, 8, { batch_first = true }),
        nn.Linear(16, 7)
      )
      model[3].weight = model[1].weight
      return model, ty.randint(1, 7, { 4, 2, 5 }, { device = device })
    end,
  }
  for title, make in pairs(models) do
    it("gives each sample's gradients for " .. title .. ", also compiled", function()
      local model, x = make()
      local parameters = parameters_of(model:to(device):eval())
      local gradients = vmap(
        grad(function(weights, input)
          return func.functional_call(model, weights, input):square():mean()
        end),
        { false, 1 }
      )
      local compiled = ty.compile(function(input)
        return gradients(parameters, input)
      end)
      for _ = 1, 2 do
        local eager, replayed = gradients(parameters, x), compiled(x)
        for sample = 1, 4 do
          model:zero_grad()
          model(x[sample]):square():mean():backward()
          for name, weight in model:named_parameters() do
            expect.close(weight.grad, eager[name][sample], 1e-4, name)
            expect.close(weight.grad, replayed[name][sample], 1e-4, name)
            assert.is_false(replayed[name].requires_grad)
          end
        end
        for _, weight in pairs(parameters) do
          weight:mul_(0.9)
        end
        x = x:flip(1)
      end
      assert.equal(1, compiled:recording_count())
      assert.not_matches("its Lua", compiled:explain())
    end)

    it("trains an ensemble of " .. title, function()
      local members, x = {}, nil
      for i = 1, 3 do
        members[i], x = make()
        members[i]:to(device):eval()
      end
      local parameters, buffers = func.stack_module_state(members)
      local y = vmap(function(weights, state)
        return func.functional_call(members[1], { weights, state }, { x[1] })
      end)(parameters, buffers)
      y:square():sum():backward()
      for i, member in ipairs(members) do
        local own = member(x[1])
        own:square():sum():backward()
        expect.close(own, y[i], 1e-4)
        for name, weight in member:named_parameters() do
          expect.close(weight.grad, parameters[name].grad[i], 1e-3, name)
        end
      end
    end)
  end
end)

describe("ty.func", function()
  it("puts a module's own tensors back after an error", function()
    local model = nn.Linear(2, 1)
    local weight = model.weight
    expect.error(function()
      func.functional_call(model, { weight = ty.ones(1, 3) }, ty.ones(2))
    end, "expected 3")
    assert.equal(weight, model.weight)
    assert.equal(2, #model:parameters())
  end)

  it("refuses wrong arguments", function()
    local x = ty.ones(2)
    for message, call in pairs({
      ["must return one real number as a tensor, got float32[2]"] = { grad(ty.sin), x },
      ["must be of floats, got int64[2]"] = { grad(ty.sum), x:long() },
      ["must be a tensor or a table of tensors, got 3"] = { grad(ty.sum), 3 },
      ["argnums has 2, but there is no such argument"] = { grad(ty.sum, 2), x },
      ["argnums must be a positive integer, got 0"] = { grad, ty.sum, 0 },
      ["must return two values, not 1"] = { grad(ty.sum, { has_aux = true }), x },
      ["changed its argument float32[2] in place"] = { func.jacrev(x.exp_), x:clone() },
      ["got float32[3] to go with float32[2]"] = { func.jvp, ty.sin, x, ty.ones(3) },
      ["got 2 to go with 1 tensors"] = { func.jvp, ty.sin, x, { x, x } },
      ["must be real"] = { func.jacfwd(ty.fft.fft), x },
      ['no parameter or buffer called "wieght"'] = {
        func.functional_call,
        nn.Linear(2, 1),
        { wieght = x },
        x,
      },
      ["modules 1 and 2 differ at bias"] = {
        func.stack_module_state,
        { nn.Linear(2, 1), nn.Linear(2, 1, false) },
      },
    }) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, message)
    end
  end)
end)
