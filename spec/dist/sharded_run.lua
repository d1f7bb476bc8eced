-- A small run of sharded training that goes on from its folder's last checkpoint. Its numbers depend on no seed, and not
-- on the number of ranks.
local ty = require("tycho")

local dist, nn = ty.dist, ty.nn

local function waves(...)
  local x = ty.empty(...)
  return ty.arange(0, x:numel()):float():sin():reshape(x.shape)
end

local Net = nn.Module:extend("Net")

-- A weight without dimensions, one that lies in memory by columns, a tied one, a quantised one, and a buffer.
function Net:init()
  self.gain, self.mixer = ty.parameter(ty.tensor(0.5)), ty.parameter(waves(5, 2):t())
  self.first, self.last, self.fixed = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(32, 5, false)
  self.last.weight, self.offset = self.first.weight, ty.buffer(ty.ones(5))
  for _, p in ipairs({ self.first.weight, self.first.bias, self.last.bias, self.fixed.weight }) do
    p.data = waves(p.shape) / 4
  end
  ty.quantize(self.fixed, "q8_0")
end

function Net:forward(x)
  return nn.functional.linear(self.last(self.first(self.fixed(x)):tanh()) + self.offset, self.mixer)
    * self.gain
end

return function(folder, device)
  local model = dist.ShardedDataParallel(Net():to(device))
  local optimizer = ty.optim.AdamW(model:parameters(), { lr = 0.05 })
  local run = { model = model, optimizer = optimizer, progress = { step = 0 } }
  run.checkpoints = ty.Checkpoints(folder, { model = model, optimizer = optimizer }, { keep = 1 })

  function run.restore(which)
    run.progress = run.checkpoints:restore(which) or run.progress
    return run
  end

  function run.train_to(last)
    for step = run.progress.step + 1, last do
      local x = (waves(6, 32) * step):cos():chunk(dist.size())[dist.rank() + 1]:to(device)
      optimizer:zero_grad()
      model(x):square():mean():backward()
      optimizer:step()
      run.progress.step = step
    end
    return run
  end

  function run.save()
    return run.checkpoints:save(run.progress)
  end

  return run
end
