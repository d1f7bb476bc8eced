-- Each operator is also mapped by the generic checks in spec/operators/table.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local F, nn = ty.nn.functional, ty.nn
local grad, vmap = ty.func.grad, ty.func.vmap

local function looped(fn, x)
  local rows = {}
  for i = 1, x:size(1) do
    rows[i] = fn(x[i])
  end
  return ty.stack(rows)
end

devices.each("vmap", function(device)
  local randn = devices.randn(device, "float64")

  before_each(function()
    ty.manual_seed(1)
  end)

  it("maps over any dimension, through tables, and passes the rest on", function()
    local x, y, w = randn(3, 4), randn(4, 3), randn(4)
    local fn = vmap(function(pair, shared, scale)
      return { sum = (pair.x + pair[1]) * scale, shared * 2 }, pair.x:dim(), shared
    end, { in_dims = { { x = 1, -1 }, false }, out_dims = { { sum = 2, 1 } } })
    local results, rank, same = fn({ x = x, y }, w, 10)
    expect.close((x:t() + y) * 10, results.sum)
    expect.close((w * 2):expand(3, 4), results[1])
    assert.same({ 1, true }, { rank, rawequal(w, same) })
    expect.close(x:matmul(w), vmap(ty.dot, { nil, 2 })(w, x:t()))
  end)

  it("nests", function()
    local a, b, w = randn(3, 5), randn(4, 5), randn(5, 5):requires_grad_()
    local function form(x, y)
      return x:matmul(w):dot(y)
    end
    local all, wanted = vmap(vmap(form, { false, 1 }), { 1, false })(a, b), a:matmul(w):matmul(b:t())
    expect.close(wanted, all)
    expect.close(ty.grad(wanted:square():sum(), w)[1], ty.grad(all:square():sum(), w)[1])
    local x = randn(2, 3, 4, 5)
    expect.close(
      x:sort(-1):cumsum(-1),
      vmap(vmap(vmap(function(row)
        return row:sort():cumsum(1)
      end)))(x)
    )
  end)

  it("indexes by samples, and moves them between devices", function()
    local w, ids = randn(5, 2), ty.tensor({ 4, 1, 4 }, { dtype = "int64" })
    local rows, hot, counts = vmap(function(id)
      id = id:to(device)
      return w[id]:cpu(), F.one_hot(id, 5), id:view(1):bincount({ minlength = 5 })
    end)(ids)
    expect.close(w:cpu():index_select(1, ids), rows)
    expect.close(F.one_hot(ids, 5), hot)
    expect.close(hot, counts)
  end)

  it("takes no samples, one, and chunks", function()
    local w = randn(4, 2)
    local function fn(x)
      local y = x:matmul(w):cumsum(1)
      return y, { y, x }
    end
    for _, count in ipairs({ 0, 1, 5 }) do
      local x = randn(count, 4)
      local y, both = vmap(fn, { chunk_size = 2 })(x)
      expect.close(x:matmul(w):cumsum(2), y)
      expect.close(y, both[1])
      expect.close(x, both[2])
    end
  end)

  it("runs as many kernels for many samples as for few", function()
    local model =
      nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Flatten(3), nn.LSTM(4, 3))
        :to(device)
    local function kernels(count)
      local step = vmap(grad(function(x)
        local y = model(x):unsqueeze(1)
        return F.scaled_dot_product_attention(y, y, y):sort():cumsum(-1):square():sum()
      end))
      return #ty.profile(step, randn(count, 1, 2, 6, 6):float()).events
    end
    assert.equal(kernels(2), kernels(9))
  end)

  it("folds packed, shared and masked attention into one longer batch, in half precision", function()
    local mask = ty.rand({ 64, 64 }, { device = device }):gt(0.3)
    for batch, options in ipairs({ { is_causal = true }, { attn_mask = mask } }) do
      local shared = randn(batch, 2, 64, 64):bfloat16()
      for _, keys in ipairs({ false, shared }) do
        local slopes = grad(function(packed)
          local q, k, v = unpack(packed:permute(3, 1, 4, 2, 5):unbind(1))
          return F.scaled_dot_product_attention(q, keys or k, v, options):float():square():sum()
        end)
        local x = randn(3, batch, 64, 3, 2, 64):bfloat16()
        expect.close(looped(slopes, x), vmap(slopes)(x), 3e-2)
      end
    end
  end)

  it("writes into its arguments and into tensors that the function makes", function()
    local x = randn(3, 4)
    local wanted = x + 1
    local y = vmap(function(row)
      local filled = ty.ones({ 6 }, { device = device, dtype = "float64" })
      local earlier_view = filled:narrow(1, 1, 3)
      filled:narrow(1, 2, 4):mul_(row:add_(1))
      return earlier_view
    end)(x)
    expect.close(wanted, x)
    expect.close(ty.cat({ ty.ones_like(x):narrow(2, 1, 1), x:narrow(2, 1, 2) }, 2), y)
  end)

  it("refuses a write that would be lost, and leaves the tensor as it was", function()
    local x, total = randn(3, 4), randn(4)
    local before, w = total:clone(), randn(4):requires_grad_()
    for _, fn in ipairs({
      function(row)
        total:add_(row)
      end,
      function(row)
        total.data = row
      end,
      function(row)
        w:dot(row):backward()
      end,
      function(row)
        return F.batch_norm(row:view(4, 1), total:narrow(1, 1, 1), total:narrow(1, 2, 1), { training = true })
      end,
    }) do
      expect.error(function()
        vmap(fn)(x)
      end, "a tensor that all samples share")
    end
    expect.close(before, total, 0)
    assert.is_nil(w.grad)
    expect.error(function()
      vmap(function(row)
        row:mul_(w)
      end)(x)
    end, "need a gradient into an argument")
    expect.error(function()
      vmap(x.relu_)(randn(3, 4) * w)
    end, "clone() it first")
  end)

  it("draws only when told how", function()
    local x = ty.zeros({ 4, 500 }, { device = device })
    local function noisy(row)
      return row + ty.rand_like(row)
    end
    expect.error(function()
      vmap(noisy)(x)
    end, "randomness")
    local same = vmap(noisy, { randomness = "same", chunk_size = 3 })(x)
    expect.close(same[1]:expand(4, 500), same, 0)
    local draw = vmap(vmap(noisy, { randomness = "different" }), { randomness = "different" })
    local compiled, drawn = ty.compile(draw), {}
    for _, fn in ipairs({ draw, compiled }) do
      ty.manual_seed(2)
      drawn[fn] = ty.cat({ fn(x:view(2, 2, 500)), fn(x:view(2, 2, 500)) }):flatten()
    end
    expect.close(drawn[draw], drawn[compiled], 0)
    assert.is_true(drawn[draw]:unique():numel() > 3990)
    expect.close(0.5, drawn[draw]:mean(), 0.02)
  end)

  it("sums a shared weight's gradient without making one for each sample", function()
    local model = nn.Sequential(nn.Embedding(7, 6), nn.Conv1d(2, 3, 2), nn.Linear(5, 4)):to(device):double()
    local ids = ty.randint(1, 7, { 50, 2 }, { device = device })
    local wanted = ty.grad(model(ids):square():sum(), model:parameters())
    for i, d in ipairs(ty.grad(vmap(model)(ids):square():sum(), model:parameters())) do
      expect.close(wanted[i], d)
    end
    local wide, x = nn.Sequential(nn.Embedding(500, 500), nn.Linear(500, 500)):to(device), ids:select(2, 1)
    local loss = vmap(wide)(x):sum()
    collectgarbage()
    ty.reset_peak_memory_stats(device)
    local before = ty.memory_stats(device).live
    loss:backward()
    assert.is_true(ty.memory_stats(device).peak - before < 10 * 500 * 500 * 4)
  end)

  it("runs custom operators, hooks, checkpoints and compiled functions", function()
    local scale_gradient = ty.custom_op({
      forward = function(ctx, w, factor)
        ctx:save_for_backward(factor)
        return w * 1
      end,
      backward = function(ctx, g)
        return g * ctx.saved_tensors[1]
      end,
    })
    local x, w = randn(3, 4), randn(4):requires_grad_()
    local sine = ty.compile(ty.sin)
    local function fn(row)
      local y = ty.utils.checkpoint(function(v)
        return sine(scale_gradient(w, row) * v):exp()
      end, row) + w * row[1]
      y:register_hook(function(g)
        return g:clamp(-1, 1)
      end)
      return y
    end
    expect.close(ty.grad(looped(fn, x):square():sum(), w)[1], ty.grad(vmap(fn)(x):square():sum(), w)[1])
  end)

  it("is replayed by ty.compile, with a backward pass inside or after", function()
    local model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)):to(device):double()
    local function forward(x)
      return vmap(model, 2)(x):square():sum()
    end
    local after = ty.compile(forward)
    local inside = ty.compile(function(x)
      return ty.grad(forward(x), model[1].weight)[1]
    end)
    for _ = 1, 3 do
      local x = randn(4, 3)
      local wanted = ty.grad(model(x:t()):square():sum(), model[1].weight)[1]
      expect.close(wanted, ty.grad(after(x), model[1].weight)[1])
      expect.close(wanted, inside(x))
    end
    assert.same({ 1, 1 }, { after:recording_count(), inside:recording_count() })
    assert.not_matches("its Lua", after:explain() .. inside:explain())
  end)

  it("shows samples, but does not read them or let them out", function()
    local x, kept = randn(2, 3), nil
    vmap(function(row)
      kept = row * 2
      assert.matches("under vmap, each float64[3]", tostring(row), 1, true)
      for _, read in ipairs({ row.totable, row.nonzero, row.data_ptr, ty.encode }) do
        expect.error(function()
          read(row)
        end, "under vmap")
      end
      assert.equal(6, ty.tensor({ 1, 2, 3 }):sum():item())
      expect.close(3, ty.detect_anomaly(ty.exp, row):numel())
    end)(x)
    expect.error(function()
      return kept + 1
    end, "outside its vmap")
  end)
end)

describe("vmap", function()
  it("refuses wrong arguments", function()
    local x = ty.ones(2, 3)
    for message, call in pairs({
      ["float32[2, 3] has 2 samples, but float32[3] has 3"] = { {}, x, x[1] },
      ["in_dims has 0 for float32[2, 3]; dimensions count from 1"] = { { in_dims = 0 }, x, x },
      ["in_dims has 3 for"] = { { in_dims = { 1, 3 } }, x, x },
      ["in_dims has 3 entries, for 2 arguments"] = { { in_dims = { 1, 1, 1 } }, x, x },
      ["in_dims must be a dimension or a list"] = { { in_dims = { x = 1 } }, x, x },
      ["no argument is a tensor to map over"] = { { in_dims = { false, false } }, x, x },
      ["out_dims has 3 for"] = { { out_dims = 3 }, x, x },
      ["out_dims has no dimension for result 1"] = { { out_dims = { false } }, x, x },
      ["chunk_size must be"] = { { chunk_size = 0 }, x, x },
      ["randomness must be"] = { { randomness = true }, x, x },
      ["8 dimensions in all"] = { { in_dims = { 1, false } }, x, ty.ones(1, 1, 1, 1, 1, 1, 1, 1) },
    }) do
      expect.error(function()
        vmap(ty.add, call[1])(unpack(call, 2))
      end, message)
    end
    expect.close({ 3, 3 }, vmap(ty.sum)(x))
  end)
end)
