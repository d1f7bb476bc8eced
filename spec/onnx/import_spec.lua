local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local runtime = require("spec.onnx.runtime")
local shell = require("spec.support.shell")
local ty = require("tycho")

local F = ty.nn.functional

local folder = shell.folder()

local function written(opset, text)
  local header = ('<ir_version: 9, opset_import: ["": %d, "local": 1]>'):format(opset)
  return runtime.write(folder .. "/model.onnx", header .. text)
end

local function agrees(path, device, ...)
  local model = ty.onnx.load(path, { device = device })
  for _, inputs in ipairs({ ... }) do
    local moved = {}
    for i, x in ipairs(inputs) do
      moved[i] = x:to(device)
    end
    local got = { model(unpack(moved)) }
    for i, wanted in ipairs(runtime.run(path, inputs)) do
      assert.same({ wanted.dtype, device }, { got[i].dtype, got[i].device })
      expect.close(wanted, got[i], 1e-4, "output " .. i)
    end
  end
  return model
end

-- As PyTorch writes a small transformer for opset 11: layers in pieces, and sizes from Shape.
local pieces = [[
  block (float[batch, length, 4] x) => (float[batch, 2, length, 2] y)
  <float[4, 4] w = {1, -2, 3, 0, 2, 1, 0, -1, 0, 3, 1, 2, -1, 0, 2, 1}, float[4] b = {0, 1, 0, -1},
   float[4] gain = {1, 2, 1, 2}, float[4] shift = {0, 0, 1, 1}, int64[2] heads = {2, 2}, int64[2] first = {0, 1},
   float two = {2}, float eps = {1e-5}, float root = {1.4142135}, float one = {1}, float half = {0.5}> {
    product = MatMul(x, w)
    z = Add(b, product)
    mean = ReduceMean<axes = [-1]>(z)
    centred = Sub(z, mean)
    squares = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(squares)
    padded = Add(variance, eps)
    deviation = Sqrt(padded)
    standard = Div(centred, deviation)
    scaled = Mul(standard, gain)
    n = Add(scaled, shift)
    inner = Div(n, root)
    error = Erf(inner)
    gate = Add(error, one)
    gated = Mul(n, gate)
    g = Mul(gated, half)
    shape = Shape(g)
    leading = Gather(shape, first)
    split = Concat<axis = 0>(leading, heads)
    apart = Reshape(g, split)
    y = Transpose<perm = [0, 2, 1, 3]>(apart)
  }]]

devices.each("an imported model", function(device)
  before_each(function()
    ty.manual_seed(2)
  end)

  runtime.it("takes inputs of any size, in any order", function()
    agrees(written(11, pieces), device, { ty.randn(2, 3, 4) }, { ty.randn(5, 1, 4) }, { ty.randn(2, 3, 4) })
  end)

  runtime.it("multiplies integers as a dynamically quantized layer does", function()
    local graph = [[
      layer (float[batch, length, 3] x) => (float[batch, length, 2] y, int32[batch, length, 2] sums)
      <int8[3, 2] w = {-60, 3, 17, 63, 0, -5}, int8[2] w_zero = {1, -2}, float[2] w_scale = {0.01, 0.5},
       float[2] bias = {1, -1}> {
        codes, x_scale, x_zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(codes, w, x_zero, w_zero)
        floats = Cast<to = 1>(sums)
        scale = Mul(x_scale, w_scale)
        scaled = Mul(floats, scale)
        y = Add(bias, scaled)
      }]]
    agrees(written(13, graph), device, { ty.randn(2, 19, 3) }, { ty.randn(1, 1, 3) })
  end)

  runtime.it("shrinks by the nearest element as opset 10 did", function()
    local graph = [[
      shrink (float[2, 4] x) => (float[3, 2] y) <float[2] scales = {1.5, 0.6}> { y = Resize(x, scales) }]]
    agrees(written(10, graph), device, { ty.randn(2, 4) })
  end)

  runtime.it("suppresses overlaps among thousands of boxes", function()
    local graph = [[
      detect (float[1, N, 4] boxes, float[1, 2, N] scores, int64[1] most) => (int64[K, 3] y)
      <float[1] iou = {0.3}, float[1] least = {0.1}> { y = NonMaxSuppression(boxes, scores, most, iou, least) }]]
    ty.manual_seed(1)
    local low = ty.rand(1, 3000, 2) * 30
    local boxes = ty.cat({ low, low + 1 + ty.rand(1, 3000, 2) }, 3)
    local scores = ty.randperm(6000):reshape(1, 2, 3000) / 6000
    local all, few = ty.tensor({ 0x7FFFFFFFFFFFFFFFLL }), ty.tensor({ 450 }):long()
    agrees(written(11, graph), device, { boxes, scores, all }, { boxes, scores, few })
  end)

  runtime.it("saturates bytes where a cubic resize overshoots", function()
    local graph = [[
      edge (uint8[4] x) => (uint8[8] y)
      <float[1] scales = {2}> { y = Resize<mode = "cubic">(x, , scales) }]]
    local model = ty.onnx.load(written(18, graph), { device = device })
    local y = model(ty.tensor({ 0, 0, 255, 255 }, { dtype = "uint8", device = device })):totable()
    assert.same({ 0, 0, 0, 255, 255, 255 }, { y[1], y[2], y[3], y[6], y[7], y[8] })
  end)

  runtime.it("keeps a layer's pieces apart when one of them is an output too", function()
    local text =
      pieces:gsub("2%] y%)", "2] y, float[batch, length, 4] centred, float[batch, length, 4] product)")
    agrees(written(11, text), device, { ty.randn(2, 3, 4) })
  end)

  runtime.it("is fine-tuned through ty.compile as it is eagerly, and only its weights change", function()
    local eager = ty.onnx.load(written(11, pieces), { device = device })
    local compiled, names = eager:clone(), {}
    for name in eager:named_parameters() do
      names[#names + 1] = name
    end
    assert.same({ "w", "b", "gain", "shift" }, names)
    local function step_of(model)
      local opt = ty.optim.SGD(model:parameters(), { lr = 0.05 })
      return function(x)
        opt:zero_grad()
        local loss = F.mse_loss(model(x), x:reshape(#x, 2, -1, 2))
        loss:backward()
        opt:step()
        return loss
      end
    end
    local eager_step, compiled_step = step_of(eager), ty.compile(step_of(compiled))
    local batches, losses = { ty.randn(4, 3, 4):to(device), ty.randn(2, 5, 4):to(device) }, {}
    for i = 1, 12 do
      losses[i] = eager_step(batches[i % 2 + 1]):item()
      expect.close(losses[i], compiled_step(batches[i % 2 + 1]), 1e-4)
      collectgarbage()
    end
    assert.is_true(losses[12] < 0.8 * losses[2])
    expect.close(eager.w, compiled.w, 1e-4)
  end)

  runtime.it("has the gradients of its arithmetic", function()
    local model = ty.onnx.load(written(11, pieces), { device = device }):to("float64")
    expect.gradients(model, { ty.randn({ 2, 1, 4 }, { dtype = "float64" }):to(device) })
  end)

  runtime.it("runs in half precision, inside ty.scope, and exports again", function()
    local model, x = ty.onnx.load(written(11, pieces), { device = device }), ty.randn(3, 2, 4):to(device)
    local wanted = ty.scope(model, x)
    expect.close(wanted, ty.scope(model, x))
    ty.onnx.export(model, { x }, folder .. "/again.onnx")
    expect.close(wanted, runtime.run(folder .. "/again.onnx", { x:cpu() })[1], 1e-4)
    local y = model:to("float16")(x:half())
    assert.equal("float16", y.dtype)
    expect.close(wanted, y, 2e-2)
  end)

  runtime.it("does not train statistics or settings", function()
    local path = written(
      13,
      [[g (float[n, 2, 2, 2] x) => (float[n, 2, 4, 6] y)
        <float[2] s = {1, 2}, float[2] b = {0, 1}, float[2] m = {1, 0}, float[2] v = {4, 1}, float[2] keep = {1, 1},
         float[2] grow = {2, 3}> {
          normal = BatchNormalization(x, s, b, m, v)
          scales = Concat<axis = 0>(keep, grow)
          y = Resize<mode = "linear">(normal, "", scales)
        }]]
    )
    local model = agrees(path, device, { ty.randn(3, 2, 2, 2) })
    assert.same({ model.s, model.b }, model:parameters())
    assert.is_truthy(model:state_dict().v)
    local x = ty.randn(1, 2, 2, 2):to(device)
    expect.close(model(x), ty.compile(model)(x))
  end)

  runtime.it("runs the file's own functions, and loops and branches that use outer values", function()
    local path = written(
      18,
      [[g (float[n] x, int64 turns) => (float[n] y, float[t, n] all) <float[1] w = {0.5}> {
          y, all = Loop<body = body (int64 i, bool going, float[n] sum) => (bool on, float[n] next, float[n] seen) {
            on = Identity(going)
            two = Constant<value_int = 2>()
            early = Less(i, two)
            next = If<then_branch = a () => (float[n] p) { p = local.Leak<slope = 0.3>(sum) },
                      else_branch = b () => (float[n] q) { q = Mul(sum, w) }>(early)
            seen = Add(next, x)
          }>(turns, "", x)
        }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope> (v) => (u) { u = LeakyRelu<alpha: float = @slope>(v) }]]
    )
    agrees(path, device, { ty.randn(5), ty.tensor(4):long() }, { ty.randn(2), ty.tensor(1):long() })
  end)

  runtime.it("agrees with ONNX Runtime on uneven padding", function()
    local path = written(
      19,
      [[g (float[2, 2, 7, 6] x, float[2, 2, 3, 2] w) => (float[a, b, c, d] p, int64[a, b, c, d] at,
          float[a, b, e, f] q, float[a, b, g, h] r, float[a, b, i, j] s, float[a, b, k, l] t) {
          p, at = MaxPool<kernel_shape = [3, 2], pads = [2, 0, 1, 1], strides = [2, 2], ceil_mode = 1>(x)
          q = AveragePool<kernel_shape = [3, 3], pads = [0, 2, 1, 0], strides = [2, 3], count_include_pad = 1>(x)
          r = Conv<auto_pad = "SAME_LOWER", strides = [2, 1]>(x, w)
          s = ConvTranspose<pads = [1, 0, 0, 1], strides = [2, 2], output_padding = [1, 0]>(x, w)
          t = LpPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER", p = 3>(x)
        }]]
    )
    agrees(path, device, { ty.randn(2, 2, 7, 6), ty.randn(2, 2, 3, 2) })
  end)

  runtime.it("agrees with ONNX Runtime on recurrent layers of either direction, with lengths", function()
    for cell, gates in pairs({ RNN = 1, GRU = 3, LSTM = 4 }) do
      for _, extra in ipairs({ "", ", clip = 0.7", cell == "GRU" and ", linear_before_reset = 1" or nil }) do
        local text = [[g (float[5, 3, 2] x, float[2, a, 2] w, float[2, a, 4] r, float[2, c] b, int32[3] n,
          float[2, 3, 4] h) => (float[5, 2, 3, 4] y, float[2, 3, 4] last) {
          y, last = %s<hidden_size = 4, direction = "bidirectional"%s>(x, w, r, b, n, h) }]]
        local w, r, b = ty.randn(2, 4 * gates, 2), ty.randn(2, 4 * gates, 4), ty.randn(2, 8 * gates)
        local inputs = { ty.randn(5, 3, 2), w, r, b, ty.tensor({ 5, 2, 4 }):int(), ty.randn(2, 3, 4) }
        agrees(written(14, text:format(cell, extra)), device, inputs)
      end
    end
  end)

  runtime.it("draws dropout masks and Bernoulli numbers at the stated rates", function()
    local text =
      [[g (float[n] x) => (float[n] y, bool[n] kept, float[n] coins) <float r = {0.25}, bool on = {1}> {
      y, kept = Dropout(x, r, on)
      coins = Bernoulli(x) }]]
    local y, kept, coins =
      ty.onnx.load(written(15, text), { device = device })(ty.full({ 40000 }, 0.3):to(device))
    expect.close(kept * 0.4, y)
    expect.close({ 0.75, 0.3 }, { kept:float():mean():item(), coins:mean():item() }, 0.01)
  end)

  runtime.it("returns constants that the caller may overwrite", function()
    local model =
      ty.onnx.load(written(13, "g (float[n] x) => (int64[1] y) { y = Shape(x) }"), { device = device })
    model(ty.ones(3):to(device)):zero_()
    assert.same({ 3 }, model(ty.ones(3):to(device)):totable())
  end)
end)

describe("an imported model's errors", function()
  runtime.it("name the input that is wrong, or the node that failed", function()
    local model = ty.onnx.load(written(11, pieces))
    for text, inputs in pairs({
      ['the input "x" must be float32[batch, length, 4], got nil'] = {},
      ["got int64[1, 1, 4]"] = { ty.ones(1, 1, 4):long() },
      ["got float32[1, 4]"] = { ty.ones(1, 4) },
      ["takes 1 inputs (x), got 2"] = { ty.ones(1, 1, 4), 2 },
      ["the file was made for [batch, length, 4]"] = { ty.ones(1, 1, 5) },
    }) do
      expect.error(function()
        model(unpack(inputs))
      end, "import_spec.lua", "model.onnx", text)
    end
    expect.error(function()
      ty.onnx.load(written(11, pieces), { check_sizes = false })(ty.ones(1, 1, 5))
    end, 'node "z"')
  end)

  runtime.it("refuse another batch size only where the graph may have it built in", function()
    local mean = "g (float[2] x) => (float[1] y) { n = Constant<value_float = 2.0>() s = ReduceSum(x) y = Div(s, n) }"
    expect.error(function()
      ty.onnx.load(written(18, mean))(ty.ones(3))
    end, "made for [2]", "check_sizes")
    local plain = ty.onnx.load(written(18, "g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    assert.same({ -1, -1, -1 }, plain(ty.ones(3)):totable())
  end)

  runtime.it("list everything that is unsupported, at load", function()
    local path = written(
      18,
      [[g (float[2, 2] x, string[1] s) => (float[2, 2] y) {
          a = Det(x)
          b = com.example.Magic(a)
          c = Relu<strength = 2>(b)
          d = Pad<mode = "fancy">(c, c)
          y = If<then_branch = t () => (float[2] p) { p = DFT(d) },
                 else_branch = e () => (float[2] q) { q = Identity(d) }>(d)
        }]]
    )
    expect.error(
      function()
        ty.onnx.load(path)
      end,
      path,
      'DFT, Det, Pad with mode "fancy", Relu with the attribute strength, com.example.Magic, string tensors'
    )
    expect.error(function()
      ty.onnx.load(written(30, "g (float[1] x) => (float[1] y) { y = Relu(x) }"))
    end, "opset 30", "up to 29")
  end)
end)

describe("the manual", function()
  it("lists the operators", function()
    local listed = {}
    for name in shell.read("docs/onnx.md"):match("\n(Abs, .-)\n\n"):gmatch("%w+") do
      listed[#listed + 1] = name
    end
    assert.same(ty.onnx.operators(), listed)
  end)
end)
