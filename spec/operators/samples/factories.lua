local T = require("spec.support.sample")
local ty = require("tycho")

-- Unset elements have no value to compare.
local function cleared(name)
  return function(...)
    return ty[name](...):zero_()
  end
end

local function like(...)
  return { { T(3, 4), ... }, dtypes = "all", grad = false }
end

local samples = {
  empty = {
    { { 2, 3 } },
    { 4, dtype = "int8" },
    torch = "torch.zeros(*args, **options)",
    call = cleared("empty"),
  },
  zeros = { { 2, 3 }, { {}, dtype = "bool" }, { { 0, 2 } } },
  ones = { { 2, 3 }, { { 4 }, dtype = "bfloat16" } },
  full = { { { 2, 3 }, 1.5 }, { { 2 }, true }, { { 2 }, -7, dtype = "int16" } },
  empty_like = like(),
  zeros_like = like(),
  ones_like = like(),
  full_like = like(1),
  new_empty = like({ 2, 5 }),
  new_zeros = like({ 2, 5 }),
  new_ones = like({ 2, 5 }),
  new_full = like({ 2, 5 }, 1),
}
samples.empty_like.call, samples.empty_like.torch = cleared("empty_like"), "torch.zeros_like(a)"
samples.new_empty.call, samples.new_empty.torch = cleared("new_empty"), "a.new_zeros(b)"

return samples
