local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

-- Calls of `x`, which is [2, 4, 4] in the dtype under test, and of the float32 `w`, which is [4, 4].
local lowered = [[
  x:matmul(w); F.linear(x, w, w[1]); w:addmm(x[1], w); x:bmm(x); ty.einsum("bij,jk->bik", x, w); x[1]:mv(w[1]);
  F.conv1d(x, w:unsqueeze(3)); F.conv_transpose1d(x, w:unsqueeze(3)); F.scaled_dot_product_attention(x, w, w);
  nn.GRU(4, 4):to(x.device)(x); nn.MultiheadAttention(4, 2):to(x.device)(x, x, x)]]
local widened = [[
  x:exp(); x:log(); x ^ 2; x:square(); x:sum(); x:prod(); x:cumsum(1); x:norm(); x:logsumexp(1); x:softmax(1);
  x:log_softmax(1); F.softplus(x); F.layer_norm(x, 4, w[1]); F.group_norm(x, 2); F.normalize(x); ty.cdist(x, w);
  x[1][1]:dot(w[1]); F.mse_loss(x[1], w); F.cross_entropy(x[1], w); F.binary_cross_entropy_with_logits(x[1], w);
  x + w; ty.cat({ x[1], w }); x[1]:scatter_add(1, ty.ones_like(w):long(), w);
  w:scatter(1, ty.ones_like(w):long(), x[1]); w:index_add(1, ty.ones_like(w[1]):long(), x[1]);
  x[1]:index_copy(1, ty.ones_like(w[1]):long(), w)]]
local unchanged = [[
  x[1]:index_fill(1, ty.ones_like(w[1]):long(), w[1][1]); x:scatter_add(1, ty.ones_like(x):long(), x);
  x * 2; x:relu(); F.gelu(x); F.dropout(x); x:transpose(1, 2); x:amax(1); F.max_pool1d(x, 2);
  F.batch_norm(x, w[1]:detach():clone(), w[2]:detach():clone(), w[3], w[4], true); F.rms_norm(x, 4, w[1])]]

devices.each("under autocast", function(device)
  local function check(calls, dtype_for)
    for call in calls:gmatch("%s*([^;]+)") do
      local fn = assert(load("local ty, nn, F, x, w = ...; return " .. call, call))
      for _, dtype in ipairs({ "float32", "bfloat16" }) do
        local x = ty.rand({ 2, 4, 4 }, { dtype = dtype, device = device, requires_grad = true })
        local w = ty.rand({ 4, 4 }, { device = device, requires_grad = true })
        local y = ty.autocast("bfloat16", fn, ty, nn, F, x, w)
        assert.equal(dtype_for(dtype), y.dtype, call)
        y:sum():backward()
        assert.same({ dtype, "float32" }, { x.grad.dtype, (w.grad or w).dtype })
      end
    end
  end

  it("matmuls, convolutions and attention give half precision", function()
    check(lowered, function()
      return "bfloat16"
    end)
  end)

  it("sums, norms, losses and functions that can overflow give float32", function()
    check(widened, function()
      return "float32"
    end)
  end)

  it("the rest keep their input's dtype", function()
    check(unchanged, tostring)
  end)

  it("float64 and writes in place are left alone, and changed weights are seen", function()
    local layer, x = nn.Linear(1, 1, false):to(device), ty.ones({ 1 }, { device = device })
    ty.autocast("float16", function()
      assert.equal("float64", x:double():matmul(x:double()).dtype)
      assert.equal("float16", x:half():exp_().dtype)
      for value = 1, 2 do
        nn.init.constant_(layer.weight, value)
        expect.close({ value }, layer(x), 0)
      end
    end)
  end)
end)
