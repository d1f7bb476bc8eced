local T = require("spec.support.sample")

return {
  arange = { { 0, 5 }, { 7, -3, -3 }, { 0, 1, 0.25 }, { 2, 2 }, { 1, 9, 2, dtype = "float16" } },
  range = {
    { 1, 5, torch = "torch.arange(1, 6)" },
    { 9, 1, -4, torch = "torch.tensor([9, 5, 1])" },
    { 0, 0.3, 0.1, torch = "torch.tensor([0, 0.1, 0.2, 0.3])" },
    { 1, 0, torch = "torch.arange(0)" },
  },
  linspace = {
    { -1, 2, 7 },
    { 3, 9, 1 },
    { 0, 1, 0 },
    { 0, 10, 5, dtype = "int64" },
    { T(), T(), 4, grad = false },
  },
  logspace = { { -1, 2, 4 }, { 0, 3, 4, 2 }, { 0, T(), 3, grad = false } },
  eye = { { 3 }, { 2, 4 }, { 3, 1, dtype = "bool" }, { 0 } },
}
