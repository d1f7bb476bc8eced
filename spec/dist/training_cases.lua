-- Each rank trains a wrapped model on its share of the batches, and an unwrapped one on the whole of them.
local assert = require("luassert")
local expect = require("spec.support.expect")
local ranks = require("spec.dist.ranks")
local ty = require("tycho")

local dist, nn, F, share = ty.dist, ty.nn, ty.nn.functional, ranks.share
local cases, case, eager_and_compiled = ranks.cases()

local Net = nn.Module:extend("Net")

function Net:init()
  self.body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 8), nn.LayerNorm(8))
  self.rare, self.never, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 5)
end

function Net:forward(x, takes_rare)
  x = self.body(x)
  return self.head(takes_rare and self.rare(x) or x)
end

local function twins(device, options)
  ty.manual_seed(0)
  local alone = Net():to(device)
  ty.manual_seed(dist.rank())
  local together = dist.DataParallel(Net():to(device), options)
  ty.manual_seed(7)
  return alone, together
end

local function batch(device)
  return ty.randn(12, 2, 4, 4):to(device), ty.randint(1, 5, { 12 }):to(device)
end

local function optimizer_of(model)
  return ty.optim.SGD(model:parameters(), { lr = 0.1, momentum = 0.9, weight_decay = 0.1 })
end

local function step_of(model, optimizer)
  return function(x, y, takes_rare)
    optimizer:zero_grad()
    F.cross_entropy(model(x, takes_rare), y):backward()
    optimizer:step()
  end
end

local function expect_alike(alone, together, tolerance)
  local state = together:state_dict()
  for name, wanted in pairs(alone:state_dict()) do
    expect.close(wanted, state[name], tolerance, name)
  end
  for _, x in ipairs(together:parameters()) do
    assert.is_true(x:equal(dist.broadcast(x:detach():clone())))
  end
end

for _, variant in ipairs({
  { "in one bucket", {}, 1e-5 },
  { "in many buckets", { bucket_cap_mb = 0.0002 }, 1e-5 },
  { "exchanging bfloat16", { exchange_dtype = "bfloat16", bucket_cap_mb = 0.0002 }, 1e-2 },
  { "exchanging float16", { exchange_dtype = "float16" }, 2e-3 },
}) do
  eager_and_compiled("ranks end with the weights of one process, " .. variant[1], function(device, compile)
    local alone, together = twins(device, variant[2])
    local whole, part =
      step_of(alone, optimizer_of(alone)), compile(step_of(together, optimizer_of(together)))
    for _ = 1, 4 do
      local x, y = batch(device)
      whole(x, y, true)
      part(share(x), share(y), true)
    end
    expect_alike(alone, together, variant[3])
    assert.is_true(type(part) == "function" or part:recording_count() == 1)
    assert.is_nil(together.module.never.weight.grad)
  end)
end

eager_and_compiled("a parameter that only one rank uses is trained on all", function(device, compile)
  local alone, together = twins(device, { bucket_cap_mb = 0 })
  local optimizer, part = optimizer_of(alone), compile(step_of(together, optimizer_of(together)))
  for turn = 1, 4 do
    local x, y = batch(device)
    optimizer:zero_grad()
    for rank = 0, dist.size() - 1 do
      local loss = F.cross_entropy(alone(share(x, rank), rank == turn % dist.size()), share(y, rank))
        / dist.size()
      loss:backward()
    end
    optimizer:step()
    part(share(x), share(y), dist.rank() == turn % dist.size())
  end
  expect_alike(alone, together)
end)

eager_and_compiled("no_sync accumulates without an exchange", function(device, compile)
  local alone, together = twins(device)
  local learn = compile(function(x, y)
    F.cross_entropy(together(x), y):backward()
  end)
  for turn = 1, 4 do
    local x, y = batch(device)
    F.cross_entropy(alone(x), y):backward()
    if turn % 2 == 1 then
      together:no_sync(learn, share(x), share(y))
      local all = dist.all_gather(together.module.head.bias.grad:unsqueeze(1))
      assert.equal(dist.size() == 1, all[1]:equal(all[-1]))
    else
      learn(share(x), share(y))
      expect.close(alone.head.weight.grad, together.module.head.weight.grad)
    end
  end
end)

eager_and_compiled("no_sync belongs to its coroutine", function(device, compile)
  local model = dist.DataParallel(nn.Linear(1, 1):to(device))
  coroutine.wrap(model.no_sync)(model, coroutine.yield)
  compile(function(x)
    model(x):sum():backward()
  end)(ty.full({ 1 }, dist.rank(), { dtype = "float32", device = device }))
  expect.close({ { (dist.size() - 1) / 2 } }, model.module.weight.grad)
end)

eager_and_compiled("no_sync works inside a step", function(device, compile)
  local alone, together = twins(device)
  local whole, optimizer = step_of(alone, optimizer_of(alone)), optimizer_of(together)
  local part = compile(function(x, y)
    local function learn(half)
      local loss = F.cross_entropy(together(x:chunk(2)[half]), y:chunk(2)[half]) / 2
      loss:backward()
    end
    optimizer:zero_grad()
    together:no_sync(learn, 1)
    learn(2)
    optimizer:step()
  end)
  for _ = 1, 3 do
    local x, y = batch(device)
    whole(x, y)
    part(share(x), share(y))
  end
  expect_alike(alone, together)
end)

eager_and_compiled("all ranks keep the buffers of rank 0", function(device, compile)
  local norm = nn.BatchNorm1d(3):to(device)
  norm.running_mean:fill_(dist.rank() + 1)
  local model = dist.DataParallel(norm)
  expect.close({ 1, 1, 1 }, norm.running_mean)
  local learn = compile(function(x)
    model:zero_grad()
    model(x):sum():backward()
  end)
  for _ = 1, 2 do
    learn(ty.full({ 4, 3 }, 11 + dist.rank(), { device = device }))
  end
  expect.close({ 2.9, 2.9, 2.9 }, norm.running_mean)
end)

eager_and_compiled(
  "SyncBatchNorm gives the results of the joined batch, however it is shared out",
  function(device, compile)
    ty.manual_seed(0)
    local alone = nn.Sequential(
      nn.Conv2d(2, 3, 1),
      nn.BatchNorm2d(3),
      nn.Tanh(),
      nn.Flatten(),
      nn.Linear(48, 4),
      nn.BatchNorm1d(4, { momentum = false })
    )
      :double()
      :to(device)
    local together =
      dist.DataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(alone:clone()), { bucket_cap_mb = 0 })
    local function learner(model, weight)
      local optimizer = optimizer_of(model)
      return function(x)
        optimizer:zero_grad();
        (model(x):sin():sum() * weight):backward()
        optimizer:step()
      end
    end
    local whole, part = learner(alone, 1), compile(learner(together, dist.size()))
    for _, first_share in ipairs({ 1, 0, 1 }) do
      local x = batch(device):double() + 1e4
      local sizes = dist.size() == 1 and { 12 }
        or { first_share, 12 - first_share - 4 * (dist.size() - 2), 4 }
      whole(x)
      part(x:split({ unpack(sizes, 1, dist.size()) })[dist.rank() + 1]:clone())
    end
    expect_alike(alone, together, 1e-6)
    local x = batch(device):double()
    expect.close(alone:eval()(x), together:eval()(x), 1e-6)
  end
)

case("SyncBatchNorm has second derivatives, and takes half precision", function(device)
  ty.manual_seed(0)
  local x = ty.randn({ 12, 3 }):double():to(device)
  local function curvature(layer, input)
    input = input:clone():requires_grad_()
    local grad = ty.grad(layer:double():to(device)(input):sin():sum(), input, { create_graph = true })[1]
    return ty.grad(grad:square():sum(), input)[1]
  end
  expect.close(share(curvature(nn.BatchNorm1d(3), x)), curvature(nn.SyncBatchNorm(3), share(x)), 1e-9)
  local y = nn.SyncBatchNorm(3):to(device)(share(x:bfloat16()))
  assert.equal("bfloat16", y.dtype)
  expect.close(share(nn.BatchNorm1d(3):to(device)(x:bfloat16():float())), y, 1e-2)
end)

-- The layer leaves a job of one rank, which is all that one GPU allows, to the ordinary kernel.
eager_and_compiled(
  "SyncBatchNorm's own steps give batch norm's results, on any number of ranks",
  function(device, compile)
    ty.manual_seed(0)
    local x, layer = batch(device), nn.BatchNorm2d(2):to(device)
    local mean, var = layer.running_mean:clone(), layer.running_var:clone()
    local function gradient(normalize, input)
      input = input:detach():requires_grad_()
      return ty.grad(normalize(input):sin():sum(), input)[1]
    end
    local got = compile(function(input)
      return gradient(function(y)
        return require("tycho.nn.sync_batch_norm")(y, mean, var, nil, nil, 0.1, 1e-5)
      end, input)
    end)(share(x))
    expect.close(share(gradient(layer, x)), got, 1e-4)
    expect.close(layer.running_mean, mean)
    expect.close(layer.running_var, var)
  end
)

case("LoRA takes a wrapper for its model, and refuses to train adapters that came after it", function(device)
  local function net()
    return nn.Sequential(nn.Linear(4, 3)):to(device)
  end
  for _, wrap in ipairs({ dist.DataParallel, dist.ShardedDataParallel }) do
    local x, model = ty.ones({ 4 }, { device = device }), wrap(net())
    nn.lora.add(model, { r = 2, target_modules = "all-linear", init_lora_weights = false })
    expect.error(function()
      model(x):sum():backward()
    end, "was added after the model was wrapped")
    model = wrap(model.module)
    model(x):sum():backward()
    local folder = os.tmpname()
    os.remove(folder)
    nn.lora.save(model, folder)
    local name = "0.lora_B.weight"
    expect.close(model:state_dict()[name], nn.lora.load(net(), folder):state_dict()[name], 0)
    os.execute("rm -r " .. folder)
  end
end)

case("two models in one pass, a thawed layer, and a dropped wrapper", function(device)
  local first, second = nn.Linear(2, 2):to(device), nn.Linear(2, 1):to(device)
  dist.DataParallel(first:requires_grad_(false))
  dist.DataParallel(second, { zero_unused = true })
  collectgarbage()
  first:requires_grad_(true)
  second(first(ty.full({ 1, 2 }, dist.rank(), { device = device }))):sum():backward()
  local mean = ty.full({ 1, 2 }, (dist.size() - 1) / 2, { device = device })
  expect.close(second.weight:t() * mean, first.weight.grad)
  expect.close(first(mean), second.weight.grad)
end)

case("an exchange leaves no garbage that holds gradients", function(device)
  for _, options in ipairs({ {}, { exchange_dtype = "bfloat16" } }) do
    local model, x =
      dist.DataParallel(nn.Linear(256, 256):to(device), options), ty.ones({ 256 }, { device = device })
    collectgarbage()
    local before = ty.memory_stats(device).live
    model(x):sum():backward()
    model:zero_grad()
    assert.is_true(ty.memory_stats(device).live - before < 256 * 256)
  end
end)

case("a dropped model is freed", function(device)
  local seen = setmetatable({}, { __mode = "v" })
  local function train()
    local model = dist.DataParallel(nn.Linear(2, 2):to(device))
    model(ty.ones({ 2 }, { device = device })):sum():backward()
    seen[1] = model.module.weight
  end
  train()
  for _ = 1, 3 do
    collectgarbage()
  end
  assert.is_nil(seen[1])
end)

case("models that differ, or change, give an error", function(device)
  local is_last = dist.rank() == dist.size() - 1
  if dist.size() > 1 then
    expect.error(function()
      dist.DataParallel(nn.Linear(2, is_last and 4 or 3):to(device))
    end, "rank 0 has weight, a parameter float32[3, 2]", "float32[4, 2]")
    expect.error(function()
      dist.DataParallel(nn.Linear(2, 3, is_last):to(device))
    end, "rank 0 has nothing more", "has bias")
  end
  local model = dist.DataParallel(Net():to(device))
  model.module.head = nn.Linear(8, 2):to(device)
  expect.error(function()
    model((batch(device))):sum():backward()
  end, "head.weight was added after the model was wrapped")
  dist.DataParallel(model.module)((batch(device))):sum():backward()
end)

return cases
