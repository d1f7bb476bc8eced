---Trains a Llama with ShardedDataParallel and then in one process, and compares their memory and their weights:
---`mpirun -n 3 tool/run bench/sharding.lua [--compile]`
local argparse = require("argparse")
local ty = require("tycho")

local parser = argparse("bench/sharding.lua")
parser:flag("--compile")
local args = parser:parse()

local dist, MiB, STEPS = ty.dist, 2 ^ 20, 3
dist.init()
local device = ty.best_device()

local function new_model()
  ty.manual_seed(1)
  local config = { model_type = "llama", vocab_size = 2048, hidden_size = 384, intermediate_size = 1024 }
  config.num_hidden_layers, config.num_attention_heads = 24, 6
  return ty.models.from_config(config, { device = device })
end

---@param model any
---@param share fun(ids: tycho.Tensor): tycho.Tensor This process's rows of a batch.
---@return number peak In MiB.
local function train(model, share)
  local optimizer, llama =
    ty.optim.AdamW(model:parameters(), { lr = 1e-4, eps = 1e-6 }), model.module or model
  local function step(ids)
    optimizer:zero_grad()
    llama:loss(ids):backward()
    ty.nn.utils.clip_grad_norm_(model:parameters(), 1)
    optimizer:step()
  end
  local run = args.compile and ty.compile(step) or step
  for i = 1, STEPS do
    ty.manual_seed(i)
    run(share(ty.randint(1, 2048, { 6, 8 }, { device = device })))
  end
  return ty.memory_stats(device).peak / MiB
end

local sharded = dist.ShardedDataParallel(new_model)
local peak = dist.all_reduce(
  train(sharded, function(ids)
    return ids:chunk(dist.size())[dist.rank() + 1]
  end),
  "max"
)
local weights = sharded:state_dict()

if dist.rank() == 0 then
  ty.empty_cache(device)
  ty.reset_peak_memory_stats(device)
  local before = ty.memory_stats(device).live / MiB
  local model, apart, moved = new_model(), 0, 0
  local alone = train(model, ty.clone) - before
  local start = new_model():state_dict()
  for name, x in pairs(model:state_dict()) do
    apart = math.max(apart, (x - weights[name]):abs():max():item())
    moved = math.max(moved, (x - start[name]):abs():max():item())
  end
  print(("%d ranks peak at %.0f MiB each, and one process at %.0f"):format(dist.size(), peak, alone))
  print(("their weights are at most %.1e apart, having moved by up to %.1e"):format(apart, moved))
end
dist.barrier()
