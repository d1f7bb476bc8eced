-- resumable_run.lua FOLDER DEVICE WORKERS [KILL_AT]: twenty steps that use every kind of state, from the folder's
-- last checkpoint if it has one. It saves after step 10, and at the end saves the weights.
local ty = require("tycho")

local nn = ty.nn
local folder, device, workers, kill_at = arg[1], arg[2], tonumber(arg[3]), tonumber(arg[4])

ty.set_deterministic(true)
ty.manual_seed(1)
math.randomseed(1)
local set = ty.data.TensorDataset(ty.randn(28, 4), ty.randint(1, 3, { 28 })):map(function(x, y)
  return x + ty.randn(4) * math.random(), y
end)
local convolution =
  nn.Sequential(nn.Unflatten(2, { 1, 2, 2 }), nn.Conv2d(1, 8, 3, { padding = 1 }), nn.BatchNorm2d(8))
local model = nn.Sequential(convolution, nn.Dropout(0.3), nn.Flatten(), nn.Linear(32, 3)):to(device)
local optimizer = ty.optim.AdamW(model:parameters(), { lr = 0.05 })
local schedule = ty.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
local scaler, noise = ty.amp.GradScaler({ init_scale = 4, growth_interval = 3 }), ty.Generator(5)
local loader = ty.data.Loader(set, { batch_size = 4, shuffle = true, workers = workers, device = device })

local objects = {
  model = model,
  optimizer = optimizer,
  schedule = schedule,
  scaler = scaler,
  noise = noise,
  loader = loader,
}
local checkpoints = ty.Checkpoints(folder, objects)
local progress = checkpoints:restore() or { step = 0 }
print("from step " .. progress.step)

while progress.step < 20 do
  for x, y in loader:iter() do
    optimizer:zero_grad()
    x = x * math.random() + ty.randn({ 4 }, { generator = noise, device = device })
    scaler:scale(nn.functional.cross_entropy(model(x), y)):backward()
    scaler:step(optimizer)
    scaler:update()
    schedule:step()
    progress.step = progress.step + 1
    if progress.step == 10 then
      checkpoints:save(progress)
    elseif progress.step == kill_at then
      os.execute("kill -KILL $PPID")
    elseif progress.step == 20 then
      break
    end
  end
end
ty.save(folder .. "/final.safetensors", { model:state_dict(), optimizer:state_dict(), scaler:state_dict() })
