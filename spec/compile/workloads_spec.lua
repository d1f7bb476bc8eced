-- Each of the benchmark's models, at a small size, takes the same 20 steps compiled as eagerly.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local workloads = require("bench.workloads")

local sizes = {
  mlp = { batch_scale = 1 / 4, width_scale = 1 / 4 },
  convnet = { batch_scale = 1 / 16, width_scale = 1 / 4 },
  lstm = { batch_scale = 1 / 32, width_scale = 1 / 16 },
  minigpt = { batch_scale = 1 / 6, width_scale = 1 / 2 },
  gpt2 = { batch_scale = 1 / 8, width_scale = 1 / 6 },
  decode = { width_scale = 1 / 12 },
  llama = { batch_scale = 1 / 4, width_scale = 1 / 4 },
  lora = { batch_scale = 1 / 4, width_scale = 1 / 8 },
  moe = { batch_scale = 1 / 4, width_scale = 1 / 4 },
  bert = { batch_scale = 1 / 8, width_scale = 1 / 6 },
  vit = { batch_scale = 1 / 32, width_scale = 1 / 3 },
  convnext = { batch_scale = 1 / 32, width_scale = 1 / 6 },
  unet = { batch_scale = 1 / 16, width_scale = 1 / 4 },
  mixer = { batch_scale = 1 / 8, width_scale = 1 },
  swin = { batch_scale = 1 / 32, width_scale = 1 / 3 },
  whisper = { batch_scale = 1 / 16, width_scale = 1 / 4 },
  recommender = { batch_scale = 1 / 16, width_scale = 1 / 100 },
}
-- Fusion changes the order of sums. In bfloat16 that moves roundings, and training carries them on.
local in_float32 = { mlp = true, convnet = true, lstm = true, decode = true }

devices.each("compiled workloads", function(device)
  local function losses(name, compile)
    ty.manual_seed(1)
    local step, x, y = workloads.make(name, setmetatable({ device = device }, { __index = sizes[name] }))
    local list = {}
    step = compile and ty.compile(step) or step
    for i = 1, 20 do
      list[i] = step(x, y):sum():item()
    end
    return list, step
  end

  for _, name in ipairs(workloads.names) do
    if sizes[name] and not (device == "cpu" and workloads.gpu_only[name]) then
      it("agree with eager " .. name, function()
        local compiled, step = losses(name, true)
        expect.close(losses(name, false), compiled, device ~= "cpu" and not in_float32[name] and 2e-2 or 1e-4)
        assert.equal(1, step:recording_count())
      end)
    end
  end
end)

-- Training ResNet-50 is chaotic: in float64, two eager runs whose inputs differ in the last bit are 10% apart
-- after nine steps. So here each step starts from the same weights.
devices.gpu("compiled ResNet-50", function(device)
  local function new_run(dtype, compile)
    ty.manual_seed(1)
    local model = ty.models.resnet.new(50, { num_classes = 10 }):to(device, dtype)
    local opt = ty.optim.SGD(model:parameters(), { lr = 1e-3, momentum = 0.9, weight_decay = 1e-4 })
    local function step(x, y)
      opt:zero_grad()
      local loss = ty.nn.functional.cross_entropy(model(x), y)
      loss:backward()
      opt:step()
      return loss
    end
    return model, compile and ty.compile(step) or step
  end

  local function new_batch(count, size, dtype)
    local images = ty.randn({ count, 3, size, size }, { device = device, dtype = dtype })
    return images, ty.randint(1, 10, { count }, { device = device })
  end

  it("has the eager loss and new weights at each of 20 steps in float64", function()
    local reference, eager = new_run("float64", false)
    local model, compiled = new_run("float64", true)
    local x, y = new_batch(8, 64, "float64")
    for i = 1, 20 do
      model:load_state_dict(reference:state_dict())
      expect.close(eager(x, y), compiled(x, y), 1e-9, "step " .. i)
      local state = model:state_dict()
      for name, wanted in pairs(reference:state_dict()) do
        assert.is_true(ty.allclose(state[name], wanted, 1e-9, 1e-9), ("%s after step %d"):format(name, i))
      end
    end
  end)

  -- As initialised, the network magnifies bfloat16's rounding until a gradient, eager or compiled, is 130% from
  -- float32's. Small gains at the ends of its branches tame it.
  it("has gradients in bfloat16 that are as near float32's as the eager ones", function()
    local runs = {}
    for i, is_compiled in ipairs({ false, false, true }) do
      local model, step = new_run("float32", is_compiled)
      for name, weight in model:named_parameters() do
        weight.data:mul_(name:find("bn3.weight") and 0.05 or 1)
      end
      runs[i] = { model = model, step = step }
    end
    local precise, eager, compiled = unpack(runs)
    local function error_of(run)
      local apart, size, wanted = 0, 0, precise.model:parameters()
      for i, weight in ipairs(run.model:parameters()) do
        apart, size =
          apart + (weight.grad - wanted[i].grad):square():sum(), size + wanted[i].grad:square():sum()
      end
      return (apart / size):sqrt():item()
    end
    local x, y = new_batch(16, 224, "float32")
    for i = 1, 5 do
      eager.model:load_state_dict(precise.model:state_dict())
      compiled.model:load_state_dict(precise.model:state_dict())
      precise.step(x, y)
      expect.close(
        ty.autocast("bfloat16", eager.step, x, y),
        ty.autocast("bfloat16", compiled.step, x, y),
        2e-2,
        "step " .. i
      )
      local allowed, found = error_of(eager), error_of(compiled)
      assert.is_true(
        allowed < 0.5 and found < 1.15 * allowed,
        ("step %d: %g, and eager %g"):format(i, found, allowed)
      )
    end
  end)
end)
