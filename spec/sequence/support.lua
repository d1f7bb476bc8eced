-- What the specs of attention and recurrent layers share.
local assert = require("luassert")
local torch = require("spec.support.torch")
local ty = require("tycho")

local support = {}

-- The largest difference is within `tolerance` of the largest wanted magnitude. NaN fails.
function support.near(wanted, got, tolerance, what)
  assert.same(wanted.shape, got.shape, what)
  wanted, got = wanted:detach():to("cpu"):to("float64"), got:detach():to("cpu"):to("float64")
  local error, size = (wanted - got):abs():amax():item(), wanted:abs():amax():item()
  local message = ("%s differs by %g at size %g"):format(what or "the result", error, size)
  assert.is_true(error <= tolerance * math.max(size, 0.1), message)
end

-- A loss that gives every element of the outputs a different gradient, and the same in Python.
function support.loss(outputs)
  local loss = 0
  for _, y in ipairs(outputs) do
    local weights = ty.arange(0, y:numel(), { dtype = "float64" }):sin():reshape(y.shape)
    loss = loss + (y:to("float64") * weights:to(y.device)):sum()
  end
  return loss
end

local python = [[
module = %s
module.double().load_state_dict(state or {})
assert [name for name, _ in module.named_parameters()] == names
%s
sum((y * torch.arange(y.numel()).double().sin().reshape(y.shape)).sum() for y in outputs).backward()
list(outputs), dict(%s), [p.grad for p in module.parameters()]
]]

local function in_pytorch(case, names)
  local variables, grads = { state = case.module and case.module:state_dict() or false, names = names }, {}
  for name, x in pairs(case.variables) do
    local is_float = ty.is_tensor(x) and x.dtype:find("float")
    variables[name] = is_float and x:detach():to("float64"):requires_grad_(x.requires_grad) or x
    grads[#grads + 1] = is_float and ("%s=%s.grad"):format(name, name) or nil
  end
  return torch.eval(
    python:format(case.build or "nn.Identity()", case.code, table.concat(grads, ", ")),
    variables
  )
end

-- `outputs`, and the gradients of `variables` and of `module`, are those of PyTorch in float64. `build` is
-- Python for the twin module, if there is a module, and `code` sets `outputs` from it and the variables.
function support.agrees(case)
  local names = {}
  for name in (case.module or ty.nn.Module()):named_parameters() do
    names[#names + 1] = name
  end
  local outputs, grads, parameter_grads = in_pytorch(case, names)
  assert.equal(#outputs, #case.outputs)
  for i, y in ipairs(case.outputs) do
    support.near(outputs[i], y, case.tolerance, "output " .. i)
  end
  support.loss(case.outputs):backward()
  for name, x in pairs(case.variables) do
    if ty.is_tensor(x) and x.requires_grad then
      support.near(grads[name], x.grad, case.tolerance, "the gradient of " .. name)
    end
  end
  for i, parameter in ipairs(case.module and case.module:parameters() or {}) do
    support.near(parameter_grads[i], parameter.grad, case.tolerance, "the gradient of " .. names[i])
  end
end

-- Normal numbers that take a gradient.
function support.leaf(shape, device, dtype)
  return ty.randn(shape):to(dtype or "float32"):to(device):requires_grad_()
end

return support
