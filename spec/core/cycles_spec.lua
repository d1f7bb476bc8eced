-- Lua functions on the tape that lead back to it.
local devices = require("spec.support.devices")
local ty = require("tycho")
local nn = ty.nn

local function collect()
  jit.flush() -- a trace holds the closures that it was specialised on
  for _ = 1, 3 do
    collectgarbage()
  end
end

devices.each("a function on the tape", function(device)
  local function live()
    collect()
    return ty.memory_stats(device).live
  end

  local function forward(layer)
    return layer(ty.ones({ 64 }, { device = device }))
  end

  -- Each ties a layer to a function that leads to it, and counts that function's calls. The layer's `loss` uses it.
  local knots = {}

  knots["a hook on a parameter"] = function(layer)
    layer.weight:register_hook(function(grad)
      layer.calls = layer.calls + 1
      return grad + 0 * layer.weight:detach()
    end)
    layer.loss = forward(layer):sum()
  end

  knots["a hook on a parameter of a layer that keeps its compiled step"] = function(layer)
    layer.step = ty.compile(function()
      forward(layer):sum():backward()
    end)
    layer.step()
    knots["a hook on a parameter"](layer)
  end

  knots["a hook after accumulation"] = function(layer)
    layer.weight:register_post_accumulate_grad_hook(function(weight)
      layer.calls = layer.calls + (rawequal(weight, layer.weight) and 1 or 0)
    end)
    layer.loss = forward(layer):sum()
  end

  knots["a hook on an intermediate tensor"] = function(layer)
    local y = forward(layer):tanh()
    layer.loss = y[{ { 1, 8 } }]:sum()
    y:register_hook(function()
      layer.calls = layer.calls + y:dim()
    end)
  end

  knots["a custom operator"] = function(layer)
    local counted = ty.custom_op({
      forward = function(ctx, x)
        ctx.layer = layer
        return x + 1
      end,
      backward = function(ctx, grad)
        ctx.layer.calls = layer.calls + 1
        return grad
      end,
    })
    layer.loss = ty.zeros({}, { device = device }):add_(counted(forward(layer)):exp():sum())
  end

  knots["a module's backward hook"] = function(layer)
    layer:register_full_backward_hook(function()
      layer.calls = layer.calls + 1
    end)
    layer.loss = forward(layer):sum()
  end

  local function knotted(tie)
    local layer = nn.Linear(64, 64):to(device)
    layer.calls = 0
    tie(layer)
    return layer
  end

  for name, tie in pairs(knots) do
    it("lets a dropped layer go: " .. name, function()
      local before = live()
      for i = 1, 6 do
        local layer = knotted(tie)
        if i % 2 == 0 then
          layer.loss:backward({ create_graph = true })
        end
      end
      assert.equal(before, live())
    end)

    it("lasts while anything leads to it: " .. name, function()
      local weak = setmetatable({}, { __mode = "v" })
      local function loss_alone()
        weak.layer = knotted(tie)
        local loss = weak.layer.loss
        collect()
        return loss * 2
      end
      local loss = loss_alone()
      collect()
      local holder = ty.zeros({}, { device = device })
      holder.grad = loss
      loss:free()
      collect()
      holder.grad:backward({ retain_graph = true })
      assert.equal(1, weak.layer.calls)
    end)

    it("makes room when memory is short: " .. name, function()
      ty.set_memory_limit(device, live() + 2 ^ 22)
      finally(function()
        ty.set_memory_limit(device, nil)
        collectgarbage("restart")
      end)
      for _ = 1, 12 do
        collectgarbage("stop")
        knotted(tie).ballast = ty.empty({ 2 ^ 18 }, { device = device })
      end
      assert.is_true(ty.memory_stats(device).live < 2 ^ 23)
    end)
  end

  it("lets a layer go that keeps its compiled forward pass, and a result of it", function()
    local function run()
      local layer = knotted(knots["a hook on a parameter"])
      layer.compiled = ty.compile(function()
        return forward(layer):sum()
      end)
      layer.compiled()
      layer.loss = layer.compiled()
      collect()
      layer.loss:backward()
      assert.equal(1, layer.calls)
    end
    local before = live()
    run()
    assert.equal(before, live())
  end)

  it("leaves nothing behind once it is removed, by itself too", function()
    local x, calls = ty.ones({}, { device = device, requires_grad = true }), 0
    local function churn()
      for _ = 1, 2000 do
        x:register_hook(error):remove()
        local handle
        handle = x:register_hook(function()
          calls = calls + 1
          handle:remove()
        end)
        x:backward()
      end
      collect()
      return collectgarbage("count")
    end
    local before = churn()
    assert.is_true(churn() - before < 200)
    assert.equal(4000, calls)
  end)

  it("is called under a collector that never rests", function()
    local pause = collectgarbage("setpause", 0)
    finally(function()
      collectgarbage("setpause", pause)
    end)
    local x = ty.ones({}, { device = device, requires_grad = true })
    local y, calls = x + 0, 0
    for _ = 1, 300 do
      y:register_hook(function()
        calls = calls + 1
      end)
      y = y * 1
      collectgarbage("step", 200)
    end
    y:backward()
    assert.same({ 300, 1 }, { calls, x.grad:item() })
  end)
end)

describe("the owner of foreign memory", function()
  it("lives as long as a view, and no longer, although it holds the tensor", function()
    local weak = setmetatable({}, { __mode = "v" })
    local function view_of_new()
      local image = { pixels = require("ffi").new("float[4]", { 1, 2, 3, 4 }) }
      image.tensor, weak.image = ty.from_blob(image.pixels, { 2, 2 }, { owner = image }), image
      collect()
      return image.tensor[2]
    end
    local row = view_of_new()
    collect()
    assert.same({ { 3, 4 }, "table" }, { row:totable(), type(weak.image) })
    row:free()
    collect()
    assert.is_nil(weak.image)
  end)
end)
