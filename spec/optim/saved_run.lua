-- What saved/optimizers-2.safetensors holds: for each of these optimisers, the weights and the states of the optimiser
-- and a schedule after three steps, and the weights after three more.
local ty = require("tycho")

local S = ty.optim.lr_scheduler

local run = {}

run.schedules = {
  RAdam = function(opt)
    return S.PolynomialLR(opt, 10)
  end,
  NAdam = function(opt)
    return S.CyclicLR(opt, 0.01, 0.1, 4)
  end,
  Adadelta = function(opt)
    return S.ChainedScheduler({ S.ConstantLR(opt), S.ExponentialLR(opt, 0.9) })
  end,
  Adafactor = function(opt)
    return S.MultiplicativeLR(opt, math.sqrt)
  end,
  Muon = function(opt)
    return S.PolynomialLR(opt, 10)
  end,
  LBFGS = function(opt)
    return S.PolynomialLR(opt, 10)
  end,
}

-- Returns the optimiser, the schedule, and a function that takes three steps.
function run.start(name, p)
  local opt = ty.optim[name](
    { p },
    name == "LBFGS" and { lr = 0.5, max_iter = 1 } or { lr = name == "Adadelta" and 30 or 0.1 }
  )
  local schedule = run.schedules[name](opt)
  return opt,
    schedule,
    function()
      for _ = 1, 3 do
        opt:step(function()
          opt:zero_grad()
          local loss = (p * ty.range(1, 6):view(2, 3):to(p.device) / 3):cosh():sum()
          loss:backward()
          return loss
        end)
        schedule:step()
      end
    end
end

return run
