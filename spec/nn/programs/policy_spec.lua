local ty = require("tycho")
local nn, Categorical = ty.nn, ty.distributions.Categorical

-- The reward is the chosen one of three normal numbers: 0 on average by chance, and 0.85 at best.
require("spec.support.program")("a policy trained by clipped policy gradients", 40, -0.7, function(device)
  local agent = nn.ModuleDict({
    policy = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 3)),
    value = nn.Linear(3, 1),
  }):to(device)
  local opt = ty.optim.Adam(agent:parameters(), { lr = 0.03 })
  return function()
    local states = ty.randn({ 128, 3 }, { device = device })
    local old = Categorical({ logits = ty.no_grad(agent.policy, states) })
    local actions = old:sample()
    local rewards = states:gather(2, actions:unsqueeze(2)):squeeze(2)
    for _ = 1, 2 do
      local policy, values = Categorical({ logits = agent.policy(states) }), agent.value(states):squeeze(-1)
      local advantages = rewards - values:detach()
      advantages = (advantages - advantages:mean()) / (advantages:std() + 1e-8)
      local ratios = (policy:log_prob(actions) - old:log_prob(actions)):exp()
      local gain = ty.min(ratios * advantages, ratios:clamp(0.8, 1.2) * advantages) + 0.01 * policy:entropy()
      local loss = nn.functional.smooth_l1_loss(values, rewards) - gain:mean()
      opt:zero_grad()
      loss:backward()
      opt:step()
    end
    return -rewards:mean()
  end
end)
