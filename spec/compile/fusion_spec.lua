-- What the passes make of a recording, as `explain` lists it.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

devices.each("ty.compile", function(device)
  local randn = devices.randn(device)

  -- Checks the result against the eager one. Returns the names in each kernel, and the whole explanation.
  local function kernels_of(fn, ...)
    local step, kernels = ty.compile(fn), {}
    expect.close(fn(...), step(...), 1e-4)
    for line in step:explain():gsub("stream %d+  ", ""):gmatch("\n +%d+  (.-)  %(") do
      kernels[#kernels + 1] = line
    end
    return kernels, step:explain()
  end

  it("drops dead and repeated work", function()
    assert.same({ "cumsum", "add" }, (kernels_of(function(x)
      x:matmul(x)
      return x:cumsum(1) + x:clone():cumsum(1)
    end, randn(8, 8))))
  end)

  it("does not take work for repeated across a write", function()
    kernels_of(function(x)
      local y = x + 0
      local before = y:cumsum(1)
      y:mul_(2)
      return before + y:cumsum(1)
    end, randn(8))
  end)

  it("makes one kernel of a residual sum, its norm and what follows", function()
    assert.equal(1, #kernels_of(function(x, y)
      return F.layer_norm(x + y, { 96 }):tanh():softmax(2):amax(2)
    end, randn(64, 96), randn(64, 96)))
  end)

  it("joins batch norm to its sum and ReLU", function()
    assert.same({ "batch_norm_statistics", "batch_norm + add + relu" }, (kernels_of(function(x, y)
      return (F.batch_norm(x, nil, nil, nil, nil, true) + y):relu()
    end, randn(4096, 16), randn(4096, 16))))
  end)

  it("gives a matmul its activation and that activation's gradient", function()
    ty.set_tf32(true) -- cuBLASLt's own ReLU drops NaN, so a GPU's float32 matmuls leave it out
    finally(function()
      ty.set_tf32(false)
    end)
    local first, second = nn.Linear(32, 64):to(device), nn.Linear(64, 16):to(device)
    local _, text = kernels_of(function(x)
      return ty.grad(second(first(x):relu()):sin():sum(), { first.weight })[1]
    end, randn(16, 32))
    assert.truthy(text:find("matmul + relu  ", 1, true), text)
    assert.truthy(text:find("matmul + relu_grad", 1, true), text)
  end)

  it("keeps the rounding of half-precision values that it no longer stores", function()
    local function chain(x)
      return (x:to("bfloat16") * 3 + 1):to("float16"):float()
    end
    local x = randn(500)
    assert.same(chain(x):totable(), ty.compile(chain)(x):totable())
  end)

  it("reuses memory along a chain", function()
    local _, text = kernels_of(function(x)
      for _ = 1, 40 do
        x = x:cumsum(2) / 4
      end
      return x:amax()
    end, randn(2 ^ 19, 4))
    assert.truthy(text:find("planned memory 16.0 MiB", 1, true), text)
  end)

  it("decodes into a cache at a position that is a tensor", function()
    local cache = ty.zeros({ 4, 2 }, { device = device })
    local step = ty.compile(function(position, value)
      cache:index_copy_(1, position, value)
      return cache:cumsum(1):sum(1)
    end)
    for i = 1, 4 do
      local total =
        step(ty.tensor({ i }, { dtype = "int64", device = device }), ty.ones({ 1, 2 }, { device = device }))
      assert.same({ i * (9 - i) / 2, i * (9 - i) / 2 }, total:totable())
    end
    assert.equal(1, step:recording_count())
  end)

  it("shows its kernels to a profile", function()
    local step, x = ty.compile(function(x)
      return x:cumsum(1):exp():cumsum(1)
    end), randn(8)
    step(x)
    assert.truthy(ty.profile(step, x):table({ by = "kernel" }):find("cumsum"))
  end)
end)

describe("a compiled recurrence on the CPU", function()
  it("does not run from its start again at each step of the backward pass", function()
    local step = ty.compile(function(x)
      local rows = ty.zeros(100, 512)
      for i = 1, 100 do
        x = x:tanh()
        rows[i] = x
      end
      rows:square():sum():backward()
    end)
    step(ty.randn(512):requires_grad_())
    local _, repeating = step:explain():gsub("tanh %+[^\n]*tanh_grad", "")
    assert.is_true(repeating <= 60) -- one tanh is cheap, so about every second step may take it again
  end)
end)
