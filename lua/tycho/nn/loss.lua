---The losses of `nn.functional` as modules, called with an input and a target.
local check = require("tycho.check")
local F = require("tycho.nn.functional")
local layer = require("tycho.nn.stateless").layer

local function loss(name, operator, signature, defaults)
  defaults.reduction = "mean"
  local keys = {}
  for key in signature:gmatch("[%w_]+") do
    keys[#keys + 1] = key
  end
  return layer(name, signature, defaults, function(self, input, target)
    local options = {}
    for _, key in ipairs(keys) do
      options[key] = self[key]
    end
    return operator(input, target, options)
  end, function(args, owner)
    local reductions = { "mean", "sum", "none", operator == F.kl_div and "batchmean" or nil }
    check.one_of(owner .. ": reduction", args.reduction, reductions)
    for _, key in ipairs({ "weight", "pos_weight" }) do
      check.that(args[key] == nil or check.is_tensor(args[key]), owner .. ": " .. key, "a tensor", args[key])
    end
  end)
end

local layers = {}

---Logits against labels or probabilities.
---
---    nn.CrossEntropyLoss({ label_smoothing = 0.1 })(ty.randn(2, 4), ty.tensor({ 1, 4 }):long())
layers.CrossEntropyLoss = loss(
  "CrossEntropyLoss",
  F.cross_entropy,
  "weight? * ignore_index? reduction? label_smoothing?",
  { ignore_index = -100, label_smoothing = 0 }
)

---Log-probabilities against labels.
---
---    nn.NLLLoss()(ty.randn(2, 4):log_softmax(2), ty.tensor({ 1, 4 }):long())
layers.NLLLoss = loss("NLLLoss", F.nll_loss, "weight? * ignore_index? reduction?", { ignore_index = -100 })

---The squared difference.
---
---    nn.MSELoss()(ty.randn(4), ty.ones(4))
layers.MSELoss = loss("MSELoss", F.mse_loss, "* reduction?", {})

---The absolute difference.
---
---    nn.L1Loss()(ty.randn(4), ty.ones(4))
layers.L1Loss = loss("L1Loss", F.l1_loss, "* reduction?", {})

---The absolute difference, rounded near zero.
---
---    nn.SmoothL1Loss()(ty.randn(4), ty.ones(4))
layers.SmoothL1Loss = loss("SmoothL1Loss", F.smooth_l1_loss, "* reduction? beta?", { beta = 1 })

---Squared near zero and straight beyond.
---
---    nn.HuberLoss()(ty.randn(4), ty.ones(4))
layers.HuberLoss = loss("HuberLoss", F.huber_loss, "reduction? delta?", { delta = 1 })

---Probabilities of yes against targets from 0 to 1.
---
---    nn.BCELoss()(ty.rand(4), ty.ones(4))
layers.BCELoss = loss("BCELoss", F.binary_cross_entropy, "weight? * reduction?", {})

---Logits of yes against targets from 0 to 1.
---
---    nn.BCEWithLogitsLoss()(ty.randn(4), ty.ones(4))
layers.BCEWithLogitsLoss =
  loss("BCEWithLogitsLoss", F.binary_cross_entropy_with_logits, "weight? * reduction? pos_weight?", {})

---Log-probabilities against probabilities.
---
---    nn.KLDivLoss({ reduction = "batchmean" })(ty.randn(2, 4):log_softmax(2), ty.full({ 2, 4 }, 0.25))
layers.KLDivLoss = loss("KLDivLoss", F.kl_div, "* reduction? log_target?", { log_target = false })

return layers
