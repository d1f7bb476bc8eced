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

  it("has the eager loss and gradients at each of 20 steps in bfloat16", function()
    local reference, eager = new_run("float32", false)
    local model, compiled = new_run("float32", true)
    local x, y = new_batch(16, 224, "float32")
    for i = 1, 20 do
      model:load_state_dict(reference:state_dict())
      expect.close(
        ty.autocast("bfloat16", eager, x, y),
        ty.autocast("bfloat16", compiled, x, y),
        2e-2,
        "step " .. i
      )
      local wanted = ty.nn.utils.clip_grad_norm_(reference:parameters(), math.huge)
      expect.close(wanted, ty.nn.utils.clip_grad_norm_(model:parameters(), math.huge), 2e-2, "step " .. i)
    end
  end)
end)
