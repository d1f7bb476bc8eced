-- What the files in saved/ hold. They were written by the first release of each format, and must open for ever:
-- a new version of a format adds a file, and never changes one.
local ty = require("tycho")

local saved = {}

function saved.value()
  return {
    weights = { ty.tensor({ { 1.5, -2 } }), ty.tensor({ true, false }), ty.tensor(3):to("bfloat16") },
    numbers = { 0.1, -math.huge, [0] = 9007199254740993LL, [1.5] = 2 ^ 53 },
    ["odd \"%key\"\0"] = "any\0bytes\255",
    [true] = false,
    empty = {},
  }
end

-- A run small enough to keep, and a function that takes a step of it and returns the batch.
function saved.run()
  ty.manual_seed(1)
  local model = ty.nn.Linear(1, 1)
  local optimizer = ty.optim.AdamW(model:parameters(), { lr = 0.1 })
  local objects = {
    model = model,
    optimizer = optimizer,
    schedule = ty.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    scaler = ty.amp.GradScaler({ init_scale = 8 }),
    loader = ty.data.Loader(ty.data.TensorDataset(ty.arange(1, 9):float():reshape(8, 1)), { shuffle = true }),
  }
  local next_batch
  return objects,
    function()
      next_batch = next_batch or objects.loader:iter()
      local x = next_batch()
      optimizer:zero_grad()
      objects.scaler:scale((model(x) - ty.rand(1)):square():sum()):backward()
      objects.scaler:step(optimizer)
      objects.scaler:update()
      objects.schedule:step()
      return x:item()
    end
end

return saved
