local operators = require("tycho.native").operators
local T = require("spec.support.sample")

local function weights()
  return T.constant(T.positive(5))
end

-- Given labels reach PyTorch unchanged.
local function ignoring(name, options)
  options[1], options[2] = T(4, 5), T.of({ 2, -100, 5, 1 }, "int64")
  options.torch = ("F.%s(a, torch.where(b < 0, b, b - 1), **options)"):format(name)
  return options
end

return {
  cross_entropy = {
    { T(4, 5), T.positions(5, 4) },
    { T(4, 5), T.positions(5, 4), weights(), reduction = "sum" },
    { T(2, 5, 3), T.positions(5, 2, 3), weights(), reduction = "none", label_smoothing = 0.2 },
    { T(5), T.positions(5) },
    ignoring("cross_entropy", {}),
    ignoring("cross_entropy", { weight = weights(), label_smoothing = 0.1 }),
    { T(4, 5), T.within(0, 1, 4, 5) },
    { T(2, 5, 3), T.within(0, 1, 2, 5, 3), weights(), label_smoothing = 0.3 },
  },
  cross_entropy_with_labels = {
    { T(4, 5), T.positions(5, 4) },
    call = function(...)
      return (operators.cross_entropy_with_labels(...))
    end,
    torch = "F.cross_entropy(a, b)",
  },
  nll_loss = {
    { T(4, 5), T.positions(5, 4) },
    { T(2, 5, 3), T.positions(5, 2, 3), weights(), reduction = "none" },
    ignoring("nll_loss", { weight = weights() }),
  },
  accuracy = {
    { T(9, 5), T.positions(5, 9), 2 },
    grad = false,
    torch = "(a.topk(c).indices == b[:, None]).any(1).to(torch.promote_types(a.dtype, torch.float32)).mean()",
  },
  confusion_matrix = {
    { T(9, 4), T.positions(4, 9), torch = "torch.bincount(b * 4 + a.argmax(1), minlength=16).view(4, 4)" },
    { T.positions(3, 9), T.positions(4, 9), 4, torch = "torch.bincount(b * 4 + a, minlength=16).view(4, 4)" },
  },
}
