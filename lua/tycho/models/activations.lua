---Activation functions, by their names in `config.json`.
local F = require("tycho.nn.functional")

---@param x tycho.Tensor
---@return tycho.Tensor
local function tanh_gelu(x)
  return F.gelu(x, { approximate = "tanh" })
end

---@type table<string, fun(x: tycho.Tensor): tycho.Tensor>
return {
  gelu = F.gelu,
  gelu_python = F.gelu,
  gelu_accurate = tanh_gelu,
  gelu_fast = tanh_gelu,
  gelu_new = tanh_gelu,
  gelu_python_tanh = tanh_gelu,
  gelu_pytorch_tanh = tanh_gelu,
  hardswish = F.hardswish,
  leaky_relu = F.leaky_relu,
  mish = F.mish,
  relu = F.relu,
  relu6 = F.relu6,
  sigmoid = F.sigmoid,
  silu = F.silu,
  swish = F.silu,
  tanh = F.tanh,
  linear = function(x)
    return x
  end,
  quick_gelu = function(x)
    return x * (1.702 * x):sigmoid()
  end,
  relu2 = function(x)
    return x:relu():square()
  end,
}
