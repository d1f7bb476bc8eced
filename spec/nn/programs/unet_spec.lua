local ty = require("tycho")
local nn, optim, F = ty.nn, ty.optim, ty.nn.functional

local function block(from, to)
  return nn.Sequential(
    nn.Conv2d(from, to, 3, { padding = 1, bias = false }),
    nn.GroupNorm(4, to),
    nn.SiLU(),
    nn.Conv2d(to, to, 3, { padding = "same", padding_mode = "reflect" }),
    nn.BatchNorm2d(to),
    nn.ReLU(),
    nn.Dropout2d(0.05)
  )
end

local UNet = nn.Module:extend("UNet")

function UNet:init()
  self.down, self.middle = { block(1, 8), block(8, 16) }, block(16, 32)
  self.up = {
    nn.ConvTranspose2d(32, 16, 2, 2),
    nn.Sequential(nn.Upsample({ scale_factor = 2, mode = "bilinear" }), nn.Conv2d(16, 8, 1)),
  }
  self.merge, self.head = { block(32, 16), block(16, 8) }, nn.Conv2d(8, 2, 1)
end

function UNet:forward(x)
  local skips = {}
  for i, down in ipairs(self.down) do
    skips[i] = down(x)
    x = F.max_pool2d(skips[i], 2)
  end
  x = ty.utils.checkpoint(self.middle, x)
  for i, up in ipairs(self.up) do
    x = self.merge[i](ty.cat({ up(x), table.remove(skips) }, 2))
  end
  return self.head(x)
end

require("spec.support.program")("a U-Net that finds a disc in noise", 40, 0.5, function(device)
  local model, on = UNet():to(device), { device = device }
  local opt = optim.Adam(model:parameters())
  local schedule = optim.lr_scheduler.OneCycleLR(opt, { max_lr = 0.04, total_steps = 40 })
  local rows, columns = ty.meshgrid({ ty.linspace(-1, 1, 16, on), ty.linspace(-1, 1, 16, on) })
  return function()
    local centres = ty.rand({ 2, 4, 1, 1 }, on) - 0.5
    local disc = ((rows - centres[1]) ^ 2 + (columns - centres[2]) ^ 2):lt(0.2)
    local scores = model((disc + 0.5 * ty.randn(disc.shape, on)):unsqueeze(2))
    local found = scores:softmax(2)[{ {}, 2 }]
    local dice = 2 * (found * disc):sum() / (found:sum() + disc:sum())
    local loss = F.cross_entropy(scores, disc:long() + 1) + 1 - dice
    opt:zero_grad()
    loss:backward()
    nn.utils.clip_grad_norm_(model:parameters(), 1)
    opt:step()
    schedule:step()
    return loss
  end
end)
