---Optimisers, learning-rate schedules and averages of weights.
local algorithms = require("tycho.optim.algorithms")

---@class tycho.optim
---@field lr_scheduler tycho.optim.lr_scheduler
---@field swa_utils tycho.optim.swa_utils
local optim = {
  SGD = algorithms.SGD,
  Adagrad = algorithms.Adagrad,
  RMSprop = algorithms.RMSprop,
  Adam = algorithms.Adam,
  AdamW = algorithms.AdamW,
  RAdam = algorithms.RAdam,
  NAdam = algorithms.NAdam,
  Adadelta = algorithms.Adadelta,
  Adafactor = require("tycho.optim.adafactor"),
  Muon = require("tycho.optim.muon"),
  LBFGS = require("tycho.optim.lbfgs"),
}

return setmetatable(optim, {
  lazy = { { lr_scheduler = true, swa_utils = true } },
  __index = function(_, name)
    if name == "lr_scheduler" or name == "swa_utils" then
      optim[name] = require("tycho.optim." .. name)
      return optim[name]
    end
  end,
})
