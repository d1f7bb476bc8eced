---The losses of `nn.functional` as modules, called with an input and a target, and its distances.
local check = require("tycho.check")
local F = require("tycho.nn.functional")
local layer = require("tycho.nn.stateless").layer

local function loss(name, operator, signature, defaults)
  defaults.reduction = "mean"
  local keys = {}
  for key in signature:gmatch("[%w_]+") do
    keys[#keys + 1] = key
  end
  return layer(name, signature, defaults, function(self, ...)
    local options = {}
    for _, key in ipairs(keys) do
      options[key] = self[key]
    end
    local count, arguments = select("#", ...) + 1, { ... }
    arguments[count] = options
    return operator(unpack(arguments, 1, count))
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

---Log-probabilities by frame against unaligned labels, with the lengths of both, as for `F.ctc_loss`.
---
---    nn.CTCLoss()(ty.randn(9, 2, 5):log_softmax(3), ty.randint(2, 5, { 2, 3 }), { 9, 7 }, { 3, 2 })
layers.CTCLoss =
  loss("CTCLoss", F.ctc_loss, "blank? reduction? zero_infinity?", { blank = 1, zero_infinity = false })

---Rates, or their logarithms, against counts.
---
---    nn.PoissonNLLLoss()(ty.randn(3), ty.tensor({ 0, 2, 5 }))
layers.PoissonNLLLoss = loss(
  "PoissonNLLLoss",
  F.poisson_nll_loss,
  "log_input? full? * eps? reduction?",
  { log_input = true, full = false, eps = 1e-8 }
)

---Means against targets, with variances as a third argument.
---
---    nn.GaussianNLLLoss()(ty.randn(4), ty.randn(4), ty.ones(4))
layers.GaussianNLLLoss =
  loss("GaussianNLLLoss", F.gaussian_nll_loss, "* full? eps? reduction?", { full = false, eps = 1e-6 })

---Logits against targets of 1 and -1.
---
---    nn.SoftMarginLoss()(ty.randn(2), ty.tensor({ 1, -1 }))
layers.SoftMarginLoss = loss("SoftMarginLoss", F.soft_margin_loss, "* reduction?", {})

---Logits of each class against targets from 0 to 1.
---
---    nn.MultiLabelSoftMarginLoss()(ty.randn(1, 3), ty.tensor({ { 1, 0, 1 } }))
layers.MultiLabelSoftMarginLoss =
  loss("MultiLabelSoftMarginLoss", F.multilabel_soft_margin_loss, "weight? * reduction?", {})

---Distances against targets of 1, for near, and -1, for at least `margin` apart.
---
---    nn.HingeEmbeddingLoss()(ty.rand(2), ty.tensor({ 1, -1 }))
layers.HingeEmbeddingLoss =
  loss("HingeEmbeddingLoss", F.hinge_embedding_loss, "margin? * reduction?", { margin = 1 })

---Two scores against targets of 1 and -1, which say whether the first should lead.
---
---    nn.MarginRankingLoss()(ty.randn(2), ty.randn(2), ty.tensor({ 1, -1 }))
layers.MarginRankingLoss =
  loss("MarginRankingLoss", F.margin_ranking_loss, "margin? * reduction?", { margin = 0 })

---Pairs of vectors against targets of 1, for alike, and -1.
---
---    nn.CosineEmbeddingLoss()(ty.randn(2, 8), ty.randn(2, 8), ty.tensor({ 1, -1 }))
layers.CosineEmbeddingLoss =
  loss("CosineEmbeddingLoss", F.cosine_embedding_loss, "margin? * reduction?", { margin = 0 })

---Asks that anchors lie nearer to their positives than to their negatives.
---
---    nn.TripletMarginLoss()(ty.randn(4, 8), ty.randn(4, 8), ty.randn(4, 8))
layers.TripletMarginLoss = loss(
  "TripletMarginLoss",
  F.triplet_margin_loss,
  "margin? p? eps? swap? * reduction?",
  { margin = 1, p = 2, eps = 1e-6, swap = false }
)

---The same, for any function of two tensors as the distance.
---
---    nn.TripletMarginWithDistanceLoss()(ty.randn(4, 8), ty.randn(4, 8), ty.randn(4, 8))
layers.TripletMarginWithDistanceLoss = loss(
  "TripletMarginWithDistanceLoss",
  F.triplet_margin_with_distance_loss,
  "* distance_function? margin? swap? reduction?",
  { margin = 1, swap = false }
)

---Scores against labels, whose score should lead the others by `margin`.
---
---    nn.MultiMarginLoss()(ty.randn(2, 5), ty.tensor({ 1, 5 }):long())
layers.MultiMarginLoss =
  loss("MultiMarginLoss", F.multi_margin_loss, "p? margin? weight? * reduction?", { p = 1, margin = 1 })

---Scores against lists of labels that end at a negative number.
---
---    nn.MultiLabelMarginLoss()(ty.randn(4), ty.tensor({ 1, 3, -1, -1 }):long())
layers.MultiLabelMarginLoss = loss("MultiLabelMarginLoss", F.multilabel_margin_loss, "* reduction?", {})

---The cosine of the angle between vectors along `dim`.
---
---    nn.CosineSimilarity()(ty.randn(2, 8), ty.randn(2, 8))
layers.CosineSimilarity = layer(
  "CosineSimilarity",
  "dim? eps?",
  { dim = 2, eps = 1e-8 },
  function(self, x1, x2)
    return F.cosine_similarity(x1, x2, self.dim, self.eps)
  end
)

---The p-norm distance between vectors along the last dimension.
---
---    nn.PairwiseDistance()(ty.randn(2, 8), ty.randn(2, 8))
layers.PairwiseDistance = layer(
  "PairwiseDistance",
  "p? eps? keepdim?",
  { p = 2, eps = 1e-6, keepdim = false },
  function(self, x1, x2)
    return F.pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)
  end
)

return layers
