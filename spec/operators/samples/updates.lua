local operators = require("tycho.native").operators
local T = require("spec.support.sample")
local ty = require("tycho")

-- Parameters whose gradients are copies of the given tensors.
local function holding(...)
  local parameters = {}
  for i, grad in ipairs({ ... }) do
    parameters[i] = ty.parameter(ty.zeros(grad.shape, { dtype = grad.dtype, device = grad.device }))
    parameters[i].grad = grad:detach():clone()
  end
  return parameters
end

local function rewriting(name, torch)
  return {
    { T(3, 4), 0.5 },
    call = function(grad, number)
      local parameters = holding(grad)
      operators[name](parameters, number)
      return parameters[1].grad
    end,
    torch = torch,
    grad = false,
  }
end

return {
  update_each = {
    { T(3, 4), T(3, 4) },
    call = function(x, y)
      local result = x:detach():clone()
      operators.update_each("axpy|x y a|x|x = x + a * y", { result, y:detach() }, 1, nil, { 2 })
      return result
    end,
    torch = "a + 2 * b",
    grad = false,
  },
  parameter_census = {
    { T(3, 4) },
    call = function(grad)
      local parameters = holding(grad)
      local before = operators.parameter_census(parameters)
      parameters[1].grad = nil
      return ty.tensor({ before ~= operators.parameter_census(parameters) }, { device = grad.device })
    end,
    torch = "torch.tensor([True])",
  },
  gradient_norm = {
    { T(3, 4), T(5), 2 },
    { T(3, 4), T(5), 3 },
    call = function(x, y, p)
      return operators.gradient_norm(holding(x, y), p):to(x:abs().dtype)
    end,
    torch = "torch.cat([a.flatten(), b]).norm(c)",
    grad = false,
  },
  scale_gradients = rewriting("scale_gradients", "a * b"),
  clamp_gradients = rewriting("clamp_gradients", "a.clamp(-b, b)"),
}
