-- Each rank trains a sharded model on its share of the batches, and an ordinary one on the whole of them.
local assert = require("luassert")
local expect = require("spec.support.expect")
local ranks = require("spec.dist.ranks")
local shards = require("tycho.support.shards")
local small_llama = require("spec.models.small_llama")
local ty = require("tycho")

local dist, nn, F, share = ty.dist, ty.nn, ty.nn.functional, ranks.share
local cases, case, eager_and_compiled = ranks.cases()

local APART = { bucket_cap_mb = 0 } -- a block for each layer

-- No size divides by 2 or 3, some weights have fewer rows than there are ranks, and two are read outside their layers.
local Net = nn.Module:extend("Net")

function Net:init()
  self.temperature, self.offset = ty.parameter(ty.tensor(0.7)), ty.parameter(ty.randn(1, 7))
  self.words = nn.Embedding(11, 7)
  self.eye = nn.Sequential(nn.Conv2d(2, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(20, 7))
  self.layers = {}
  for i = 1, 3 do
    self.layers[i] = nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 13), nn.GELU(), nn.Linear(13, 7))
  end
  self.layers[2]:requires_grad_(false)
  self.rare, self.never = nn.Linear(7, 7), nn.Linear(7, 1)
end

function Net:forward(pixels, ids, takes_rare)
  local x = self.eye(pixels) + self.words(ids) + self.offset
  for _, layer in ipairs(self.layers) do
    x = x + (self.recomputes and ty.utils.checkpoint(layer, x) or layer(x))
  end
  return F.linear(takes_rare and self.rare(x) or x, self.words.weight) * self.temperature
end

local function twins(device, options, dtype)
  ty.manual_seed(0)
  local alone = Net():to(device, dtype)
  ty.manual_seed(dist.rank())
  local together = dist.ShardedDataParallel(Net():to(device, dtype), options)
  ty.manual_seed(7)
  return alone, together
end

local function batch(device)
  local ids = ty.randint(1, 11, { 2, 12 }):to(device)
  return ty.randn(12, 2, 4, 4):to(device), ids[1], ids[2]
end

local function shares(x, ids, y, rank)
  return share(x, rank), share(ids, rank), share(y, rank)
end

local function optimizer_of(model)
  return ty.optim.SGD(model:parameters(), { lr = 0.1, momentum = 0.9, weight_decay = 0.1 })
end

local function step_of(model, optimizer, autocast)
  return function(x, ids, y, takes_rare)
    optimizer:zero_grad()
    F.cross_entropy(ty.autocast(autocast, model, x, ids, takes_rare):float(), y):backward()
    local norm = nn.utils.clip_grad_norm_(model:parameters(), 0.5)
    optimizer:step()
    return norm
  end
end

local function expect_alike(alone, together, tolerance)
  local state, count = together:state_dict(), 0
  for name, wanted in pairs(alone:state_dict()) do
    expect.close(wanted:float(), state[name]:float(), tolerance, name)
    state[name], count = nil, count + 1
  end
  assert.is_true(count > 0 and next(state) == nil)
end

local function train_both(whole, part, device, tolerance)
  for _ = 1, 3 do
    local x, ids, y = batch(device)
    expect.close(whole(x, ids, y), part(shares(x, ids, y)), tolerance)
  end
  assert.is_true(type(part) == "function" or part:recording_count() == 1)
end

for _, variant in ipairs({
  { "in one block", {}, 1e-5 },
  { "in many blocks", APART, 1e-5 },
  { "recomputing activations", APART, 1e-5, recomputes = true },
  { "under autocast", APART, 2e-2, autocast = "bfloat16", recomputes = true },
  { "exchanging float16", { exchange_dtype = "float16", bucket_cap_mb = 0.001 }, 2e-3 },
}) do
  eager_and_compiled("ranks end with the weights of one process, " .. variant[1], function(device, compile)
    local alone, together = twins(device, variant[2])
    together.module.recomputes = variant.recomputes
    local whole = step_of(alone, optimizer_of(alone), variant.autocast)
    train_both(
      whole,
      compile(step_of(together, optimizer_of(together), variant.autocast)),
      device,
      variant[3]
    )
    expect_alike(alone, together, variant[3])
    assert.is_nil(together.module.never:parameters()[1].grad)
  end)
end

case("the parts add up to the model, and keep its number of dimensions", function(device)
  local alone, together = twins(device)
  local parts = together:parameters()
  for i, whole in ipairs(alone:parameters()) do
    assert.equal(whole:numel(), dist.all_reduce(parts[i]:numel()))
    assert.equal(math.max(whole:dim(), 1), parts[i]:dim())
    assert.equal(whole.requires_grad, parts[i].requires_grad)
    assert.is_true(whole:equal(shards.gather(parts[i], parts[i])))
    assert.is_true(parts[i]:equal(shards.own_rows(parts[i], whole:detach())))
  end
  expect.error(function()
    shards.require_whole("optim.Mine", parts[1])
  end, "optim.Mine needs whole parameters")
end)

eager_and_compiled("gradients accumulate, with or without no_sync", function(device, compile)
  local alone, together = twins(device, APART)
  local learn = compile(function(x, ids, y)
    F.cross_entropy(together(x, ids), y):backward()
  end)
  for turn = 1, 4 do
    local x, ids, y = batch(device)
    F.cross_entropy(alone(x, ids), y):backward()
    if turn % 2 == 1 then
      together:no_sync(learn, shares(x, ids, y))
    else
      learn(shares(x, ids, y))
    end
  end
  for _, p in ipairs({ 2, 1, math.huge }) do
    expect.close(
      nn.utils.clip_grad_norm_(alone:parameters(), 3, p),
      nn.utils.clip_grad_norm_(together:parameters(), 3, p)
    )
  end
  optimizer_of(alone):step()
  optimizer_of(together):step()
  expect_alike(alone, together)
end)

for _, options in ipairs({ {}, APART }) do
  local title = "a layer that only one rank runs is trained on all, "
    .. (next(options) and "as a block" or "in a block")
  eager_and_compiled(title, function(device, compile)
    local alone, together = twins(device, options)
    local optimizer, part = optimizer_of(alone), compile(step_of(together, optimizer_of(together)))
    for turn = 1, 4 do
      local x, ids, y = batch(device)
      optimizer:zero_grad()
      for rank = 0, dist.size() - 1 do
        local own_x, own_ids, own_y = shares(x, ids, y, rank)
        local loss = F.cross_entropy(alone(own_x, own_ids, rank == turn % dist.size()), own_y) / dist.size()
        loss:backward()
      end
      nn.utils.clip_grad_norm_(alone:parameters(), 0.5)
      optimizer:step()
      x, ids, y = shares(x, ids, y)
      part(x, ids, y, dist.rank() == turn % dist.size())
    end
    expect_alike(alone, together)
  end)
end

eager_and_compiled("all ranks skip a step that overflows in one rank's part", function(device, compile)
  local layer = nn.Linear(1, 3, false):to(device)
  local model, scaler = dist.ShardedDataParallel(layer), ty.amp.GradScaler({ init_scale = 8 })
  local optimizer, before = ty.optim.SGD(model:parameters(), { lr = 1 }), model:state_dict().weight
  local step = compile(function(factors)
    optimizer:zero_grad()
    local y = ty.autocast("float16", model, ty.ones({ 1, 1 }, { device = device }))
    scaler:scale((y * factors):sum()):backward()
    scaler:step(optimizer)
    scaler:update()
  end)
  step(ty.tensor({ 1, 1, dist.rank() == 0 and 1e5 or 1 }, { device = device }))
  assert.equal(4, scaler:get_scale())
  step(ty.tensor({ 1, 2, 3 }, { device = device }))
  expect.close(before:flatten() - ty.tensor({ 1, 2, 3 }, { device = device }), layer.weight:flatten())
end)

case("a compiled model trains from an eager loop, and evaluates", function(device)
  local alone, together = twins(device, APART)
  local forward, optimizer = ty.compile(together), optimizer_of(together)
  train_both(step_of(alone, optimizer_of(alone)), function(x, ids, y)
    optimizer:zero_grad()
    F.cross_entropy(forward(x, ids), y):backward()
    local norm = nn.utils.clip_grad_norm_(together:parameters(), 0.5)
    optimizer:step()
    return norm
  end, device)
  expect_alike(alone, together)
  local x, ids = batch(device)
  for _, model in ipairs({ together, forward, forward }) do
    expect.close(alone(x, ids), ty.no_grad(model, x, ids))
    alone.temperature:detach():mul_(2)
    together:load_state_dict(alone:state_dict())
  end
end)

case("one rank may use the model while the others wait, but not while they are a step ahead", function(device)
  local alone, together = twins(device, APART)
  local x, ids, y = batch(device)
  if dist.rank() == 0 then
    expect.close(alone(x, ids), together(x, ids))
    expect_alike(alone, together)
  end
  dist.barrier()
  local optimizer = optimizer_of(together)
  F.cross_entropy(together(x, ids), y):backward()
  if dist.size() > 1 then
    expect.error(function()
      if dist.rank() > 0 then
        optimizer:step()
      end
      together(x, ids)
    end, "one has changed its part of a weight and the other has not")
  end
end)

case("an earlier optimiser, freezing, moving and writing all reach the parts", function(device)
  ty.manual_seed(0)
  local alone = Net():to(device)
  local net = alone:clone()
  local optimizers, list =
    { ty.optim.Adagrad(alone:parameters()), ty.optim.Adagrad(net:parameters()) }, net:parameters()
  local x, ids, y = batch(device)
  step_of(alone, optimizers[1])(x, ids, y)
  step_of(net, optimizers[2])(x, ids, y)
  local together = dist.ShardedDataParallel(net, APART)
  for _, model in ipairs({ alone, net }) do
    model.words.weight.requires_grad = false
    model.layers[2]:requires_grad_(true)
    model.eye[1].bias:detach():fill_(0.5)
    model:double()
  end
  x = x:double()
  for _ = 1, 2 do
    expect.close(
      step_of(alone, optimizers[1])(x, ids, y),
      step_of(together, optimizers[2])(shares(x, ids, y))
    )
  end
  expect.close(nn.utils.clip_grad_norm_(alone:parameters(), 1), nn.utils.clip_grad_norm_(list, 1))
  expect_alike(alone, together, 1e-4)
end)

case("an average of the weights is sharded too", function(device)
  local alone, together = twins(device, {}, "bfloat16")
  local averages = {}
  for i, model in ipairs({ alone, together.module }) do
    averages[i] = ty.optim.swa_utils.AveragedModel(model, { decay = 0.9 })
    for _ = 1, 2 do
      averages[i]:update_parameters(model)
      for _, p in ipairs(model:parameters()) do
        p.data = p.data * 1.5
      end
    end
  end
  expect_alike(averages[1], averages[2], 0)
end)

case("a write to the parts between two calls reaches ranks whose own part is empty", function(device)
  local alone, together = twins(device)
  local x, ids = batch(device)
  for _ = 1, 2 do
    expect.close(alone(x, ids), together(x, ids))
    for _, model in ipairs({ alone, together }) do
      for _, p in ipairs(model:parameters()) do
        p:detach():mul_(0.5)
      end
    end
  end
end)

eager_and_compiled("complex weights train", function(device, compile)
  local function trained(wrap, input, compiler)
    ty.manual_seed(0)
    local net = nn.Module:extend("Filter")()
    net.weight = ty.parameter(ty.complex(ty.randn(5), ty.randn(5)):to(device))
    local model = wrap(net, { exchange_dtype = "float16" })
    compiler(function(x)
      (net.weight * x - 1):abs():square():mean():backward()
    end)(input)
    local p = model:parameters()[1]
    return ty.view_as_real(shards.gather(p, p.grad))
  end
  ty.manual_seed(1)
  local x = ty.randn(6, 5):to(device)
  local function same(value)
    return value
  end
  local wanted = trained(same, x, same)
  expect.close(wanted, trained(dist.ShardedDataParallel, share(x), compile))
  expect.close(wanted, trained(dist.DataParallel, share(x), compile))
end)

case("nn.init draws a whole weight when it is given a part", function(device)
  local alone, together = twins(device)
  for _, model in ipairs({ alone, together.module }) do
    ty.manual_seed(2)
    nn.init.xavier_uniform_(model.rare:parameters()[1])
  end
  expect_alike(alone, together, 0)
end)

case("an optimiser is right on parts, or refuses them", function(device)
  ty.manual_seed(0)
  local alone = Net():to(device)
  local net, x, ids, y = alone:clone(), batch(device)
  local optimizers = { ty.optim.NAdam(alone:parameters()), ty.optim.NAdam(net:parameters()) }
  local earlier = ty.optim.Adafactor(net:parameters(), { lr = 0 })
  step_of(alone, optimizers[1])(x, ids, y)
  step_of(net, optimizers[2])(x, ids, y)
  earlier:step()
  local together = dist.ShardedDataParallel(net, APART)
  step_of(alone, optimizers[1])(x, ids, y)
  step_of(together, optimizers[2])(shares(x, ids, y))
  expect_alike(alone, together, 1e-4)
  expect.error(function()
    earlier:step()
  end, "Adafactor needs whole parameters")
  for _, name in ipairs({ "Muon", "Adafactor", "LBFGS" }) do
    expect.error(function()
      ty.optim[name]({ net.words.weight })
    end, name .. " needs whole parameters")
  end
end)

case("misuse is an error", function(device)
  local _, together = twins(device)
  local x, ids, y = batch(device)
  local loss = F.cross_entropy(together(x, ids), y)
  expect.error(function()
    dist.DataParallel(together.module)
  end, "is sharded")
  expect.error(function()
    dist.ShardedDataParallel(dist.DataParallel(nn.Linear(1, 1):to(device)).module)
  end, "wrapped in DataParallel already")
  expect.error(function()
    together:parameters()[3].data = ty.ones(99)
  end, "part must be of its shape")
  together.module.layers[3][4].weight:detach():zero_()
  together.module.words.weight:detach():zero_()
  expect.error(function()
    ty.grad(loss, together.module.offset)
  end, "changed in place")

  nn.lora.add(together.module, { target_modules = { "rare" } })
  expect.error(function()
    together(x, ids, true):sum():backward()
  end, "lora_A.weight was added after the model was wrapped")
  dist.ShardedDataParallel(together.module)(x, ids, true):sum():backward()
end)

local function live_on(device)
  for _ = 1, 5 do -- a compiled step, its model and their weights go one after another
    collectgarbage()
  end
  return ty.memory_stats(device).live
end

case("a dropped model is freed", function(device)
  local function train()
    local model = dist.ShardedDataParallel(nn.Linear(256, 256):to(device))
    model(ty.ones({ 256 }, { device = device })):sum():backward()
  end
  local before = live_on(device)
  train()
  assert.is_true(live_on(device) - before < 256 * 256)
end)

-- ---- Memory ----

local function peak_of(device, fn)
  local before = live_on(device)
  ty.reset_peak_memory_stats(device)
  fn()
  return ty.memory_stats(device).peak - before
end

for _, autocast in ipairs({ false, "bfloat16" }) do
  eager_and_compiled(
    "a rank holds little more than its share" .. (autocast and ", under autocast" or ""),
    function(device, compile)
      local LAYERS, WIDTH = 32, 192
      local bytes = 4 * LAYERS * WIDTH ^ 2
      local peak = peak_of(device, function()
        local model = dist.ShardedDataParallel(function()
          local layers = nn.Sequential()
          for _ = 1, LAYERS do
            layers:append(ty.scope(nn.Linear, WIDTH, WIDTH, false, { device = device }))
          end
          return layers
        end, APART)
        local optimizer = ty.optim.AdamW(model:parameters())
        local step = compile(function(x)
          optimizer:zero_grad()
          ty.autocast(autocast, model, x):float():sum():backward()
          optimizer:step()
        end)
        for _ = 1, 2 do
          step(ty.ones({ 1, WIDTH }, { device = device }))
        end
      end)
      -- AdamW's run is four times the weights. A GPU's libraries have workspaces far larger than this model.
      local ratio = peak / (4 * bytes / dist.size())
      assert.is_true(device ~= "cpu" or ratio > 1 and ratio < 1.15, ratio)
    end
  )
end

-- ---- Models from files ----

local function shared_folder()
  local folder = dist.broadcast(dist.rank() == 0 and os.tmpname() or nil)
  if dist.rank() == 0 then
    os.remove(folder)
  end
  return folder,
    function()
      dist.barrier()
      return dist.rank() == 0 and os.execute("rm -r " .. folder)
    end
end

local function expect_small_share(peak, model)
  local bytes = 0
  for _, x in ipairs(model:parameters()) do
    bytes = bytes + 4 * x:numel()
  end
  assert.is_true(peak < bytes * (1 / dist.size() + 0.15), peak / bytes)
end

local function train_decoders(alone, together, compile, device)
  local function learner(model, decoder)
    local optimizer = ty.optim.SGD(model:parameters(), { lr = 0.1 })
    return function(ids)
      optimizer:zero_grad()
      decoder:loss(ids):backward()
      optimizer:step()
    end
  end
  local whole, part = learner(alone, alone), compile(learner(together, together.module))
  ty.manual_seed(5)
  for _ = 1, 2 do
    local ids = ty.randint(1, 262, { 6, 5 }):to(device)
    whole(ids)
    part(share(ids))
  end
  expect_alike(alone, together, 1e-4)
end

case("a pretrained model loads in parts, trains, generates and is saved", function(device)
  local folder, remove = shared_folder()
  local alone = small_llama(
    { tie_word_embeddings = true, num_hidden_layers = 6, intermediate_size = 256 },
    { device = device }
  )
  if dist.rank() == 0 then
    alone:save_pretrained(folder)
  end
  dist.barrier()
  local together
  local peak = peak_of(device, function()
    together = dist.ShardedDataParallel(function()
      return ty.models.from_pretrained(folder, { device = device })
    end, APART)
  end)
  expect_small_share(peak, alone)
  train_decoders(alone, together, ty.compile, device)
  local options = { max_new_tokens = 2 + dist.rank(), do_sample = false }
  assert.same(alone:generate({ 1, 2, 3 }, options), together.module:generate({ 1, 2, 3 }, options))
  together.module:save_pretrained(folder .. "/by all")
  expect_alike(ty.models.from_pretrained(folder .. "/by all"), together, 0)
  if dist.rank() == 0 then
    together.module:save_pretrained(folder .. "/by one")
  end
  dist.barrier()
  expect_alike(ty.models.from_pretrained(folder .. "/by one"), together, 0)
  expect.error(function()
    together.module:save_pretrained(folder .. "/config.json/in a file")
  end, "config.json")
  remove()
end)

case("a new model is drawn in parts, with the weights that one process draws", function(device)
  local config = { num_hidden_layers = 6, intermediate_size = 256 }
  local alone, together = small_llama(config, { device = device }), nil
  local peak = peak_of(device, function()
    together = dist.ShardedDataParallel(function()
      return small_llama(config, { device = device })
    end)
  end)
  expect_small_share(peak, alone)
  expect_alike(alone, together, 0)
end)

eager_and_compiled("LoRA trains on a frozen, quantised base", function(device, compile)
  local function adapted()
    local model = small_llama({ intermediate_size = 64 }, { device = device })
    return nn.lora.add(ty.quantize(model, "q8_0"), { r = 2, target_modules = "all-linear" })
  end
  train_decoders(adapted(), dist.ShardedDataParallel(adapted, APART), compile, device)
end)

return cases
