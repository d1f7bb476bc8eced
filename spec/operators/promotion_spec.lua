local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

local dtypes =
  { "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64" }

torch.it("ty.finfo gives PyTorch's limits", function()
  for _, dtype in ipairs({ unpack(dtypes, 7) }) do
    local code =
      "{k: getattr(torch.finfo(getattr(torch, dtype)), k) for k in 'bits eps min max tiny'.split()}"
    assert.same(torch.eval(code, { dtype = dtype }), ty.finfo(dtype))
  end
end)

describe("promotion", function()
  local operands = { true, 2, 2.5 }
  for _, dtype in ipairs(dtypes) do
    operands[#operands + 1] = ty.ones({ 2 }, { dtype = dtype })
    operands[#operands + 1] = ty.ones({}, { dtype = dtype })
  end

  for _, name in ipairs({ "add", "mul", "div", "pow", "remainder", "floor_divide", "lt" }) do
    torch.it("gives PyTorch's dtype for " .. name .. " of any two tensors or numbers", function()
      local wanted = torch.eval(
        [[
        def dtype(a, b):
            try:
                return str(getattr(torch, name)(a, b).dtype).removeprefix("torch.")
            except (RuntimeError, TypeError):
                return None
        [[dtype(a, b) for b in operands] for a in operands] ]],
        { name = name, operands = operands }
      )
      local faults = {}
      for i, a in ipairs(operands) do
        for k, b in ipairs(operands) do
          if wanted[i][k] and (ty.is_tensor(a) or ty.is_tensor(b)) then
            local ok, y = pcall(ty[name], a, b)
            local fault = ("%s with %s: %s, not %s"):format(a, b, y, wanted[i][k])
            faults[#faults + 1] = not (ok and y.dtype == wanted[i][k]) and fault or nil
          end
        end
      end
      assert.same({}, faults)
    end)
  end
end)

devices.each("conversion", function(device)
  -- Halfway cases of both half precisions, their largest and smallest numbers, and what lies just beyond.
  local reals =
    { 0, 1e-45, 2 ^ -25, 3 * 2 ^ -25, 6e-8, 6.1e-5, 2049, 2051, 257, 259, 65504, 65519, 65520, 3.4e38 }
  local wholes = { 0, 0.4, 0.5, 0.9, 1, 1.5, 2.5, 100.7, 127 }

  local function agree(x, dtype)
    local wanted = torch.eval("x.to(getattr(torch, dtype))", { x = x, dtype = dtype })
    expect.close(wanted, x:to(device):to(dtype), 0, x.dtype .. " to " .. dtype)
  end

  it("of lists by new_tensor is to the tensor's dtype and device", function()
    local x = ty.ones({ 1 }, { dtype = "int16", device = device }):new_tensor({ 3, 4 })
    assert.same({ "int16", device, { 3, 4 } }, { x.dtype, x.device, x:totable() })
  end)

  it("takes a dtype spelt as a field of ty, as PyTorch's users do, for that dtype", function()
    local x = ty.ones({ 1 }, { dtype = ty.int64, device = device })
    assert.same({ "int64", "float16" }, { x.dtype, x:to(ty.float16).dtype })
    assert.equal("float16", ty.autocast(ty.float16, ty.autocast_dtype))
  end)

  torch.it("rounds floats to even, and keeps infinities and NaN", function()
    local x = ty.tensor({ math.huge, 0 / 0, unpack(reals) })
    for _, dtype in ipairs({ "float16", "bfloat16", "float64", "bool" }) do
      agree(ty.cat({ x, -x }), dtype)
      agree(ty.cat({ x, -x }):to(dtype), "float32")
    end
  end)

  torch.it("truncates toward zero, and wraps integers around", function()
    local x, large =
      ty.tensor(wholes), ty.tensor({ 255, 256, -129, 2 ^ 15, 2 ^ 31 + 1, -2 ^ 53 + 1 }, { dtype = "int64" })
    for _, dtype in ipairs(dtypes) do
      agree(dtype == "uint8" and x or ty.cat({ x, -x }), dtype)
      agree(large, dtype)
    end
  end)
end)
