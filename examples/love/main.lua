-- An agent learns to balance a pole, by REINFORCE. It practises on a thread, while the game shows its latest policy.
--
--   tool/run --with love examples/love              the arrow keys nudge the pole
--   tool/run --with love examples/love --headless   no window; it ends once the game's pole has stood for 10 seconds
local cartpole = require("cartpole")
local ty = require("tycho")

local nn, Categorical = ty.nn, ty.distributions.Categorical

local WORLDS, EPISODE_STEPS, DISCOUNT, ROUNDS, GOAL_STEPS = 32, 300, 0.99, 150, 500

ty.manual_seed(1)
local policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))

-- ---- On the thread ----

local learner = policy:clone() -- tensors are shared, so the game must not read those that are being trained
local opt = ty.optim.Adam(learner:parameters(), { lr = 0.02 })

---Plays an episode in each world. Gives the states, the actions and the rewards, [steps, worlds].
local function play()
  local state, alive, states, actions, rewards = cartpole.start(WORLDS), ty.ones(WORLDS), {}, {}, {}
  repeat
    local step = #states + 1
    states[step], actions[step] = state, Categorical({ logits = learner(state) }):sample()
    local next_state, is_up = cartpole.step(state, actions[step])
    alive = alive * is_up
    rewards[step], state = alive, next_state * alive:unsqueeze(2)
  until step == EPISODE_STEPS or alive:sum():item() == 0
  return ty.stack(states), ty.stack(actions), ty.stack(rewards)
end

---Makes the actions likelier after which a world did better than the others.
---@return table weights
---@return number steps How long the pole stood, on average.
local function practise()
  local states, actions, rewards = ty.no_grad(play)
  local discounts = (DISCOUNT ^ ty.range(1, #rewards)):unsqueeze(2)
  local returns = (rewards * discounts):flip(1):cumsum(1):flip(1) / discounts
  local advantages = (
    returns - returns:sum(2, { keepdim = true }) / rewards:sum(2, { keepdim = true }):clamp(1)
  ) * rewards
  opt:zero_grad();
  (-Categorical({ logits = learner(states) }):log_prob(actions) * advantages):mean():backward()
  opt:step()
  return learner:clone():state_dict(), rewards:sum():item() / WORLDS
end

-- ---- In the game ----

local worker = ty.Worker(practise)
local task, round, average = worker:submit(), 0, 0
local state, steps, lag = cartpole.start(1), 0, 0

local function take_lesson()
  if task and task:done() then
    local weights
    weights, average = task:wait()
    policy:load_state_dict(weights)
    round = round + 1
    task = round < ROUNDS and average < EPISODE_STEPS and worker:submit() or nil
  end
end

local function advance()
  local next_state, is_up = cartpole.step(state, ty.no_grad(policy, state):argmax(2))
  state, steps = is_up:item() and next_state or cartpole.start(1), is_up:item() and steps + 1 or 0
end

local function status()
  return ("round %d: %.0f steps in practice, %d in the game"):format(round, average, steps)
end

function love.update(seconds)
  take_lesson()
  lag = math.min(lag + seconds, 0.1)
  for _ = 1, love.window and lag / cartpole.STEP_SECONDS or 5 do
    advance()
  end
  lag = lag % cartpole.STEP_SECONDS
  if not love.window and (steps >= GOAL_STEPS or round == ROUNDS) then
    print(status())
    love.event.quit(steps >= GOAL_STEPS and 0 or 1)
  end
end

function love.keypressed(key)
  state[1][4]:add_(({ left = -0.5, right = 0.5 })[key] or 0)
end

function love.draw()
  local graphics, position, _, angle = love.graphics, unpack(state[1]:totable())
  local width, ground = graphics.getWidth(), 0.8 * graphics.getHeight()
  local scale = width / (2 * cartpole.TRACK)
  local x = width / 2 + scale * position
  graphics.print(status(), 10, 10)
  graphics.setLineWidth(6)
  graphics.rectangle("fill", x - 30, ground, 60, 24)
  graphics.line(x, ground, x + scale * math.sin(angle), ground - scale * math.cos(angle))
end
