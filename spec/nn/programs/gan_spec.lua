local ty = require("tycho")
local nn, optim = ty.nn, ty.optim

-- The loss is how far the made pixels are from the real ones' 0.6.
require("spec.support.program")("a GAN with a gradient penalty", 150, 0.3, function(device)
  local on = { device = device }
  local maker = nn.Sequential(
    nn.Linear(4, 16),
    nn.BatchNorm1d(16),
    nn.ReLU(),
    nn.Unflatten(2, { 4, 2, 2 }),
    nn.ConvTranspose2d(4, 1, 4, 2, 1),
    nn.Tanh()
  ):to(device)
  local critic = nn.Sequential(
    nn.utils.spectral_norm(nn.Conv2d(1, 4, 3, 1, 1)),
    nn.LeakyReLU(0.2),
    nn.AvgPool2d(2),
    nn.Flatten(),
    nn.LayerNorm(16),
    nn.Linear(16, 1)
  ):to(device)
  local maker_opt = optim.RMSprop(maker:parameters(), { lr = 0.003 })
  local critic_opt = optim.Adam(critic:parameters(), { lr = 0.01, betas = { 0.5, 0.9 } })
  return function()
    local real, made = ty.rand({ 16, 1, 4, 4 }, on) * 0.2 + 0.5, maker(ty.randn({ 16, 4 }, on))
    local between = real:lerp(made:detach(), ty.rand({ 16, 1, 1, 1 }, on)):requires_grad_()
    local gradients = ty.grad(critic(between):sum(), { between }, { create_graph = true })[1]
    local penalty = (gradients:flatten(2):norm(2, 2) - 1):square():mean()
    local critic_loss = critic(made:detach()):mean() - critic(real):mean() + penalty
    critic_opt:zero_grad()
    critic_loss:backward()
    critic_opt:step()

    critic:requires_grad_(false)
    maker_opt:zero_grad()
    critic(made):mean():neg():backward()
    maker_opt:step()
    critic:requires_grad_(true)
    return (made - 0.6):abs():mean()
  end
end)
