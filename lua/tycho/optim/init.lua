---Optimisers, learning-rate schedules and averages of weights.
local algorithms = require("tycho.optim.algorithms")

---@class tycho.optim
---@field lr_scheduler tycho.optim.lr_scheduler
---@field swa_utils tycho.optim.swa_utils
---@field Adafactor any
---@field Muon any
---@field LBFGS any
local optim = {
  SGD = algorithms.SGD,
  Adagrad = algorithms.Adagrad,
  RMSprop = algorithms.RMSprop,
  Adam = algorithms.Adam,
  AdamW = algorithms.AdamW,
  RAdam = algorithms.RAdam,
  NAdam = algorithms.NAdam,
  Adadelta = algorithms.Adadelta,
}

local lazy = { lr_scheduler = true, swa_utils = true, Adafactor = true, Muon = true, LBFGS = true }

return setmetatable(optim, {
  lazy = { lazy },
  __index = function(_, name)
    if lazy[name] then
      optim[name] = require("tycho.optim." .. name:lower())
      return optim[name]
    end
  end,
})
