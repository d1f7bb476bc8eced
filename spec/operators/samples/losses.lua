local T = require("spec.support.sample")

local function probabilities(...)
  return T.within(0.05, 0.95, ...)
end

local function pair(options)
  options[1], options[2] = T(3, 4), T.within(-2, 2.5, 3, 4)
  return options
end

local signs = T.constant(T.of({ 1, -1, -1, 1, -1, 1 }))

return {
  mse_loss = { pair({}), pair({ reduction = "sum" }), pair({ reduction = "none" }), { T(), T.positive() } },
  l1_loss = { pair({}), pair({ reduction = "sum" }), pair({ reduction = "none" }) },
  smooth_l1_loss = { pair({}), pair({ beta = 2, reduction = "none" }), pair({ beta = 0 }) },
  huber_loss = { pair({}), pair({ delta = 2, reduction = "sum" }) },
  binary_cross_entropy = {
    { probabilities(3, 4), probabilities(3, 4) },
    { probabilities(3, 4), probabilities(3, 4), T.constant(T.positive(4)), reduction = "none" },
    { T.of({ 0, 1, 0, 1 }), T.constant(T.of({ 0, 1, 1, 0 })), reduction = "sum", gradcheck = false },
  },
  binary_cross_entropy_with_logits = {
    { T(3, 4), probabilities(3, 4) },
    { T(3, 4), probabilities(3, 4), T.constant(T.positive(3, 1)), pos_weight = T.constant(T.positive(4)) },
    { T.of({ -200, 0, 200, 200 }), T.of({ 0.5, 1, 1, 0 }), reduction = "none" },
  },
  kl_div = {
    { T(3, 4), probabilities(3, 4), reduction = "batchmean" },
    pair({ log_target = true, reduction = "sum" }),
    { T(3), T.constant(T.of({ 0, 0.5, 0.5 })), reduction = "none" },
  },
  soft_margin_loss = { { T(3, 4), T.constant(T(3, 4)) }, { T(6), signs, reduction = "none" } },
  multilabel_soft_margin_loss = {
    { T(3, 4), probabilities(3, 4) },
    { T(3, 4), probabilities(3, 4), T.constant(T.positive(4)), reduction = "none" },
    { T(3, 4), probabilities(3, 4), reduction = "sum" },
  },
  hinge_embedding_loss = { { T(6), signs }, { T(6), signs, 2, reduction = "none" } },
  margin_ranking_loss = { { T(6), T(6), signs }, { T(6), T(6), T(6), 0.5, reduction = "none" } },
  poisson_nll_loss = {
    pair({}),
    { T.positive(3, 4), T.within(0.1, 5, 3, 4), false, true, eps = 0.1, reduction = "none" },
    { T(3), T.constant(T.of({ 0, 1, 4 })), full = true, reduction = "sum" },
  },
  gaussian_nll_loss = {
    { T(3, 4), T(3, 4), T.positive(3, 4) },
    { T(3, 4), T(3, 4), T.positive(3), true, reduction = "none" },
    { T(3, 4), T(3, 4), T.positive(3, 1), eps = 2.5, reduction = "sum", gradcheck = false },
    { T(3), T(3), 0.5 },
  },
}
