local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local ty = require("tycho")

-- A mistake, and what its message must hold. `x` is float32[2, 3] and `labels(...)` makes an int64 tensor.
local mistakes = {
  { "x + x:t()", "add", "float32[2, 3]", "float32[3, 2]" },
  { "x:matmul(x)", "matmul", "inner sizes 3 and 2" },
  { "x:reshape(4, -1)", "reshape", "6 elements", "[4, -1]" },
  { "x:t():view(6)", "view", "use reshape" },
  { "ty.stack({ x, x[1] })", "stack", "tensor 2 is float32[3]" },
  { "F.mse_loss(x, x[1])", "mse_loss", "differ in shape" },
  { "nn.Linear(6, 1):to(device)(x)", "Linear 6 -> 1", "3 features, expected 6" },
  { "nn.Sequential(nn.ReLU(), nn.Conv1d(3, 1, 1)):to(device)(x)", "model[2] (Conv1d", "2 channels" },
  { "x:item()", "item", "totable()" },
  { "ty.zeros(2, -1)", "zeros", "negative" },
  { "ty.zeros(2 ^ 62, 4)", "zeros", "more elements" },
  { "ty.zeros({ 2 ^ 45 }, { device = device })", "out of memory", "128.0 TiB" },
  { "ty.tensor({ { 1, 2 }, { 3 } })", "tensor", "ragged" },

  { "x:matmul(x:t():double())", "matmul", "float64[3, 2]", ":to(" },
  { "ty.cat({ x, x:long() })", "cat", "int64[2, 3]" },
  { "x:long():mean()", "mean", ":float()" },
  { "x:long():div_(2)", "div_", "float32 result into int64" },
  { "F.cross_entropy(x, x:sum(2))", "cross_entropy", ":long()" },
  { "x[x]", "integer tensor", ":long()" },
  { "ty.randperm(256, { dtype = 'uint8' })", "randperm", "256 does not fit in uint8" },
  { "x:to('flaot32')", '"flaot32"' },
  { "x:to('gpu')", '"gpu"', '"cuda"' },
  { "x:to('cuda:15')", "to: " },
  { "ty.zeros({ 1 }, { device = 'tpu' })", "zeros", '"tpu"' },

  { "x:narrow(1, labels(1), 1)", "narrow", ":item()" },
  { "x:sum(0)", "sum", "counting starts at 1" },
  { "x:sum(3)", "sum", "no dimension 3" },
  { "x[0]", "position 0", "counting starts at 1" },
  { "x[{ 1, { 2, 4 } }]", "4", "float32[2, 3]" },
  { "F.cross_entropy(x, labels(0, 1)):item()", "label 0", "1..3" },
  { "F.cross_entropy(x, labels(1, 4)):item()", "label 4", "1..3" },
  { "F.embedding(labels(3), x):sum():item()", "3", "1..2" },
  { "x:gather(1, labels(5):view(1, 1)):item()", "5", "1..2" },

  { "x:sum(1, { keepdims = true })", "sum", 'did you mean "keepdim"' },
  { "nn.Linear(3, 1, { bais = false })", "nn.Linear", 'did you mean "bias"' },
  { "ty.optim.SGD({ x }, { learning_rate = 1 })", "optim.SGD", 'did you mean "lr"' },
  { "x:sum(1, { dim = 2 })", "both by position and by name" },
  { "x:exp(2)", "exp", "at most 1 argument," },
  { "ty.manual_seed(1, 2)", "manual_seed", "surplus" },
  { "nn.ReLU()(x, x)", "ReLU", "surplus" },
  { "nn.ReLU(x)", "nn.ReLU()(x)" },
  { "ty.arange(5)", "arange", "stop is missing" },
  { "x.size()", "needs a colon" },
  { "nn.ReLU().parameters()", "needs a colon" },
  { "x:requires_grad_():sum().backward()", "loss:backward()" },
  { "ty.optim.SGD({ x }).step()", "opt:step()" },
  { "ty.optim.lr_scheduler.StepLR(ty.optim.SGD({ x }), 1).step()", "schedule:step()" },
  { "ty.amp.GradScaler().scale(x)", "scaler:scale(loss)" },
  { "ty.distributions.Normal(0, 1).sample()", "distribution:sample()" },
  { "nn.ReLU()(nn.Module(), x)", "self.layer(x)" },
  { "nn.CrossEntropyLoss(x, labels(1, 2))", "nn.CrossEntropyLoss()(x)" },
  { "nn.Dropout(x)", "nn.Dropout()(x)" },
  { "ty.tensor({ 1, 2, dtype = 'int64' })", "dtype is inside a list" },
  { "nn.MaxPool2d({ 2, 2, stride = 1 })", "stride is inside a list" },
  { "ty.optim.SGD({ { params = { x } }, lr = 1 })", "lr is inside a list" },
  { "ty.optim.SGD({ { params = { x } }, head = { params = {} } })", "plain list", '"head"' },
  { "ty.optim.SGD({ weight = x })", "plain list", '"weight"' },
  { "nn.utils.clip_grad_norm_({ x, bias = x }, 1)", "plain list", '"bias"' },
  { "ty.Generator().get_state()", "generator:get_state()" },
  { "nn.ReLU().clone()", "needs a colon" },
  { "nn.ReLU().is_a(nn.ReLU)", "module:is_a(class)" },
  { "x + nil", "add", "missing" },
  { "x:backward()", "does not require a gradient" },
}

local function attempt(source, device)
  local chunk = assert(load("local _ = 0\nlocal _ = " .. source, "=train.lua", "t", {
    ty = ty,
    nn = ty.nn,
    F = ty.nn.functional,
    device = device,
    x = ty.ones({ 2, 3 }, { device = device }),
    labels = function(...)
      return ty.tensor({ ... }, { dtype = "int64", device = device })
    end,
  }))
  return chunk
end

devices.each("a mistake", function(device)
  for _, mistake in ipairs(mistakes) do
    it("is reported at the caller's line, and the program goes on: " .. mistake[1], function()
      local message = expect.error(attempt(mistake[1], device), unpack(mistake, 2))
      assert.matches("^train%.lua:2: ", message)
      assert.is_nil(message:find("%.lua:%d", 12), message)
      assert.equal(6, ty.ones({ 2, 3 }, { device = device }):sum():item())
    end)
  end

  it("leaks no tensor", function()
    local function live_after_all()
      for _, mistake in ipairs(mistakes) do
        pcall(attempt(mistake[1], device))
      end
      collectgarbage()
      collectgarbage()
      return ty.memory_stats(device).live
    end
    assert.equal(live_after_all(), live_after_all())
  end)
end)

devices.gpu("tensors on two devices", function(device)
  for _, source in ipairs({
    "x + ty.ones(3)",
    "x:matmul(ty.ones(3))",
    "nn.Linear(3, 1)(x)",
    "ty.cat({ x, x:cpu() })",
    "F.cross_entropy(x, labels(1, 2):cpu())",
  }) do
    it("are refused, naming both: " .. source, function()
      expect.error(attempt(source, device), "train.lua:2: ", "on cpu", "on " .. device, ":to(device)")
    end)
  end

  it("go together if one is a single number on the CPU", function()
    assert.same({ 3, 3 }, (ty.ones({ 2 }, { device = device }) + ty.tensor(2)):totable())
  end)
end)

describe("without a GPU", function()
  it("asking for one is an error at the caller's line, and the CPU still works", function()
    local output = shell.run("CUDA_VISIBLE_DEVICES=-1 luajit -e " .. shell.quote([[
      local ty = require("tycho")
      print(pcall(function() ty.ones(2):to("cuda") end))
      print(ty.best_device(), #ty.devices(), ty.ones(2):sum():item())]]))
    assert.matches("^false\t%(command line%):2: to: [^\n]*\ncpu\t1\t2\n$", output)
  end)
end)
