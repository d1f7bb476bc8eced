local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ffi = require("ffi")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

local nn = ty.nn

local function parts(z)
  return { z.re, z.im }
end

describe("complex numbers in Lua", function()
  it("have arithmetic", function()
    assert.same({ -5, 10 }, parts((1 + 2i) * (3 + 4i)))
    assert.same({ 1, 2 }, parts((-5 + 10i) / (3 + 4i)))
    assert.same({ -1, 2 }, parts(-(1 - 2i)))
    expect.close({ -3, 4 }, parts((1 + 2i) ^ 2), 1e-14)
    expect.close({ math.exp(-math.pi / 2), 0 }, parts(1i ^ 1i), 1e-14)
    assert.is_true(1i * 1i == -1 and 2i == 2i and 2i ~= 2 and 2i ~= nil)
    expect.error(function()
      return 1i + {}
    end, "complex number")
  end)

  it("go into tensors and come back", function()
    local z = ty.tensor({ { 1, 2i }, { 0.5 - 3i, 4 } })
    assert.equal("complex64", z.dtype)
    assert.same({ 0.5, -3 }, parts(z[2][1]:item()))
    assert.same({ 0, 2 }, parts(z:totable()[1][2]))
    assert.same({ 0.1, 0.2 }, parts(ty.full({}, 0.1 + 0.2i, { dtype = "complex128" }):item()))
    assert.equal("{1.0000+0.0000i, 0.5000-3.0000i} (complex64[2])", tostring(z:select(2, 1)))
    assert.truthy(tostring(ty.full({ 2000 }, 1i)):find("0+1i, ...", 1, true))
    assert.equal("{} (complex64[0])", tostring(ty.empty({ 0 }, { dtype = "complex64" })))
  end)
end)

devices.each("complex tensors", function(device)
  local function tensor(values, dtype)
    return ty.tensor(values, { dtype = dtype, device = device })
  end

  it("promote as in PyTorch", function()
    local z = tensor({ 1i })
    for wanted, results in pairs({
      complex64 = { z * tensor(2, "float64"), 1i * tensor({ 1 }, "int64"), z + tensor({ 1 }, "bfloat16"), 2 ^ z },
      complex128 = { z * tensor({ 2 }, "float64"), tensor({ 1 }, "float64") * 1i, ty.cat({ z, z:cdouble() }) },
      float32 = { z:abs(), z:angle(), z:norm(), z.imag },
    }) do
      for _, y in ipairs(results) do
        assert.equal(wanted, y.dtype)
      end
    end
  end)

  it("never lose an imaginary part silently", function()
    local z, x = tensor({ 1 + 1i, 2 }), tensor({ 1, 2 })
    for _, call in ipairs({
      { z.float, z },
      { z.to, z, "int64" },
      { z.type_as, z, x },
      { x.copy_, x, z },
      { x.add_, x, z },
      { x.mul_, x, 1i },
      { x.fill_, x, 1i },
      { x.masked_fill_, x, x:gt(0), 1i },
      { x.index_add, x, 1, tensor({ 1, 2 }, "int64"), z },
      { x.scatter, x, 1, tensor({ 1, 2 }, "int64"), z },
      { x.pad, x, { 1, 1 }, "constant", 1i },
      { x.matmul, x, z },
      { z.sum, z, { dtype = "float32" } },
      { z.cumsum, z, 1, { dtype = "float32" } },
      { z.prod, z, { dtype = "float32" } },
      { ty.tensor, { 1i }, { dtype = "float64" } },
      { ty.full, { 1 }, 1i, { dtype = "float32" } },
      { ty.linspace, 0, 1i, 3, { dtype = "float32" } },
      { z.lt, z, 1 },
      { z.max, z },
      { z.sort, z },
      { z.relu, z },
      { getmetatable(x).__newindex, x, 1, 1i },
      { getmetatable(x).__newindex, x, x:gt(0), 1i },
    }) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, "complex")
    end
    expect.close({ 1, 2 }, x)
  end)

  it("are written through their parts, and gradients follow", function()
    local x = tensor({ 1, 2 }):requires_grad_()
    local z = tensor({ 1 + 1i, 3 - 1i })
    z.imag = x * 2
    z.real[2] = x[1]
    z:view_as_real():select(2, 1):mul_(3)
    expect.close(tensor({ 3 + 2i, 3 + 4i }), z)
    z:abs():square():sum():backward()
    expect.close({ 8 * 1 + 18 * 1, 8 * 2 }, x.grad)
  end)

  it("have the gradient of the real parts plus i times that of the imaginary ones", function()
    local z = tensor({ 1 + 2i }):requires_grad_()
    local y = (z * z).real -- re^2 - im^2
    y:sum():backward()
    expect.close(tensor({ 2 - 4i }), z.grad)
    expect.error(function()
      (z * z):sum():backward()
    end, "complex")
  end)

  it("draw with a variance of 1, shared by the parts", function()
    ty.manual_seed(1)
    local z = ty.randn({ 4000 }, { dtype = "complex64", device = device })
    expect.close({ 0.5, 0.5, 0 }, { z.real:var():item(), z.imag:var():item(), (z.real * z.imag):mean():item() }, 0.04)
  end)

  it("are arguments, constants and results of a compiled function", function()
    local offset = 1i
    local step = ty.compile(function(z, factor)
      return z:mul_(factor):conj() + offset
    end)
    for i = 1, 4 do
      local z, factor = tensor({ { 0, i, 2i } }):narrow(2, 2, 2), i % 2 + 1i
      offset = i > 2 and 3i or offset
      local wanted = z * factor
      expect.close(wanted:conj() + offset, step(z, factor))
      expect.close(wanted, z)
    end
  end)

  it("train as parameters, eagerly and compiled", function()
    for _, wrap in ipairs({ ty.compile, assert }) do
      local model, target = nn.Linear(2, 1):to(device, "complex64"), tensor({ { 1 - 2i, 0.5i } })
      local x, optimizer = tensor({ { 1, 1i }, { 2i, 1 }, { 1, 0 } }), ty.optim.Adam(model:parameters(), 0.1)
      model:requires_grad_()
      local step = wrap(function()
        optimizer:zero_grad()
        local miss = ty.autocast("bfloat16", model, x) - x:matmul(target.T)
        miss:abs():square():sum():backward()
        nn.utils.clip_grad_norm_(model:parameters(), 10)
        optimizer:step()
      end)
      for _ = 1, 200 do
        step()
      end
      expect.close(target, model.weight, 1e-2)
      assert.equal("complex128", model:double().weight.dtype)
    end
  end)

  torch.it("agree with PyTorch on both sides of the branch cuts, and far out", function()
    local values, steps = {}, { -1e20, -3, -1, -0.5, -1e-20, -1 / math.huge, 0, 1e-20, 0.5, 1, 3, 1e20 }
    for _, re in ipairs(steps) do
      for _, im in ipairs(steps) do
        values[#values + 1] = ffi.new("complex", re, im)
      end
    end
    for name in ("abs angle sgn sqrt rsqrt reciprocal log log1p asin acos atan asinh acosh atanh tanh"):gmatch("%S+") do
      local z = ty.tensor(values)
      local wanted = torch.eval("getattr(torch, name)(z.cdouble())", { z = z, name = name })
      local finite, got = wanted:isfinite(), ty[name](z:to(device)):cpu()
      assert(finite:equal(got:isfinite()), name .. " is finite elsewhere")
      local errors = (got - wanted):abs():div(wanted:abs() + 1e-30):masked_fill(finite:logical_not(), 0)
      local worst, at = errors:max(1)
      assert(worst:item() < 2e-5, ("%s of %s is %s"):format(name, values[at:item()], got[at:item()]:item()))
    end
  end)
end)

describe("complex tensors in files", function()
  local function value()
    local z = ty.tensor({ { 0.1 + 2i, -3i } }, { dtype = "complex128" })
    return { narrow = z:cfloat(), wide = z.T, single = z[1][1], number = 0.1 - 1i }
  end

  local function expect_value(got)
    for name, wanted in pairs(value()) do
      assert.is_true(wanted == 0.1 - 1i and got[name] == wanted or wanted:equal(got[name]), name)
      assert.is_true(name == "number" or wanted.dtype == got[name].dtype, name)
    end
  end

  local path
  before_each(function()
    path = os.tmpname()
  end)
  after_each(function()
    for _, ending in ipairs({ "", ".npy", ".npz" }) do
      os.remove(path .. ending)
    end
  end)

  it("come back from ty.save, which marks the version", function()
    ty.save(path, value())
    expect_value(ty.load(path))
    expect_value(ty.load(path, { mmap = true }))
    assert.truthy(shell.read(path):find('"tycho.version":"4"', 1, true))
    expect_value(ty.load("spec/files/saved/complex-4.safetensors"))
    local deep = ty.full({ 1, 1, 1, 1, 1, 1, 1, 2 }, 1i, { dtype = "complex128" })
    ty.save(path, { deep = deep })
    assert.is_true(deep:equal(ty.load(path, { device = ty.best_device() }).deep:cpu()))
  end)

  it("are refused by a real layer and by ONNX, with nothing written", function()
    local layer = nn.Linear(1, 1)
    local weight = layer.weight:clone()
    expect.error(function()
      layer:load_state_dict({ weight = weight + 1, bias = ty.tensor({ 1i }) })
    end, "nothing was loaded", "complex64")
    assert.is_true(weight:equal(layer.weight))
    expect.error(function()
      ty.onnx.export(function(x)
        return (x * 1i):exp():abs()
      end, { weight }, path)
    end, "mul on complex numbers")
  end)

  it("are shared through DLPack and FFI arrays", function()
    local z = value().wide
    assert.is_true(z:equal(ty.from_dlpack(ty.to_dlpack(z))))
    expect.close(ty.tensor({ 1, 2i }), ty.from_blob(ffi.new("complex float[2]", 1, 2i), { 2 }))
    assert.same({ 0, -3 }, parts(ty.from_blob(z:data_ptr(), { 2 })[2]:item()))
  end)

  torch.it("go to and from NumPy, safetensors and PyTorch", function()
    local z, names = value(), { path = path }
    ty.save(path .. ".npy", z.wide)
    ty.save(path, { narrow = z.narrow })
    local wide, narrow = torch.eval(
      [[
      import numpy, safetensors.torch
      torch.from_numpy(numpy.load(path + ".npy")), safetensors.torch.load_file(path)["narrow"] ]],
      names
    )
    assert.is_true(z.wide:equal(wide) and z.narrow:equal(narrow))
    torch.eval(
      [[
      import numpy
      z = torch.tensor([0.1 + 2j, -3j], dtype=torch.complex128)[None]
      numpy.savez(path + ".npz", narrow=z.numpy().astype(">c8"), wide=z.numpy().T)
      lazy = lambda: z.conj().resolve_conj().conj()
      torch.save(dict(narrow=z.cfloat(), wide=lazy().T, single=z[0, 0], number=0.1 - 1j, imag=lazy().imag), path)]],
      names
    )
    local arrays = ty.load(path .. ".npz")
    assert.is_true(z.wide:equal(arrays.wide) and z.narrow:equal(arrays.narrow))
    expect_value(ty.load(path))
    expect.close({ { 2, -3 } }, ty.load(path).imag)
  end)
end)
