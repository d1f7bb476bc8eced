-- A compiled step keeps its weights' half-precision copies, and writes its gradients only if they are read. Whatever
-- happens between two calls, it must give what its eager twin does.
local devices = require("spec.support.devices")
local ty = require("tycho")

local nn = ty.nn

devices.gpu("between the calls of a compiled step", function(device)
  local function trainer(prepare)
    ty.manual_seed(1)
    local model = nn.Sequential(nn.Linear(1024, 512), nn.Tanh(), nn.Linear(512, 16)):to(device)
    local weights = model:parameters()
    local optimizer = ty.optim.SGD(weights, { lr = 1, momentum = 0.5 })
    local self = { weights = weights, weight = weights[1], optimizer = optimizer, prepare = prepare }
    self.x = ty.randn({ 12, 1024 }, { device = device })
    function self.loss(x)
      return ty.autocast("bfloat16", model, x):float():sub(1):pow(2):mean()
    end
    function self.update(x)
      local loss = self.loss(x)
      loss:backward()
      nn.utils.clip_grad_norm_(weights, 0.05)
      optimizer:step()
      return loss:detach()
    end
    self.step = prepare(function(x)
      optimizer:zero_grad()
      return self.update(x)
    end)
    return self
  end

  -- The story gives `note` tensors that must agree. Returns the compiled trainer.
  local function compare(story)
    local seen, compiled = { {}, {} }, trainer(ty.compile)
    for i, self in ipairs({ compiled, trainer(function(fn)
      return fn
    end) }) do
      story(self, function(x)
        table.insert(seen[i], x:detach():to("cpu"))
      end)
    end
    assert.is_true(#seen[1] > 0)
    for i, wanted in ipairs(seen[2]) do
      local off = (seen[1][i] - wanted):norm():item() / wanted:norm():item()
      assert.is_true(off < 0.02, ("value %d is off by %g"):format(i, off))
    end
    return compiled
  end

  local function negate(x)
    x:detach():mul_(-2)
  end

  it("skips the casts and the gradients, until a weight changes or a gradient is read", function()
    local self = compare(function(self, note)
      for call = 1, 6 do
        note(self.step(self.x))
        if call == 2 then
          negate(self.weight)
        elseif call == 4 then
          note(self.weight.grad)
          note(self.weight.grad)
        end
      end
      note(self.weight)
    end)
    assert.matches("if stale +copy", self.step:explain())
    assert.matches("if read ", self.step:explain())
    assert.equal(1, self.step:recording_count())
  end)

  it("sees writes through an address that was given out", function()
    compare(function(self, note)
      self.step(self.x)
      local alias = ty.from_dlpack(ty.to_dlpack(self.weight:detach()))
      self.step(self.x)
      negate(alias)
      note(self.step(self.x))
    end)
  end)

  it("keeps its results when another recording uses its memory", function()
    compare(function(self, note)
      local either = self.prepare(function(x, trains)
        if trains then
          self.optimizer:zero_grad()
          return self.update(x)
        end
        return ty.no_grad(function()
          return x:t():matmul(x):sin():matmul(x:t()):abs():sum()
        end)
      end)
      for _, trains in ipairs({ true, false, true, false }) do
        note(either(self.x, trains))
      end
      note(self.weight.grad)
    end)
  end)

  it("has the gradients for all who come to them", function()
    compare(function(self, note)
      local kept
      local keeping = self.prepare(function(x)
        self.optimizer:zero_grad()
        self.update(x)
        kept = self.weight.grad
      end)
      keeping(self.x)
      note(kept)
      local doubled = self.prepare(function()
        return self.weight.grad * 2
      end)
      for _ = 1, 2 do
        self.step(self.x)
        note(doubled())
      end
      self.step(self.x)
      self.loss(self.x):mul(0.01):backward()
      note(self.weight.grad)
    end)
  end)

  it("has the gradients after the function is gone", function()
    compare(function(self, note)
      local update = self.prepare(self.update)
      for _ = 1, 2 do
        self.optimizer:zero_grad()
        update(self.x)
      end
      update = nil -- luacheck: no unused
      collectgarbage()
      collectgarbage()
      note(self.weight.grad)
    end)
  end)

  it("casts weights that it only reads when they have changed", function()
    local forward
    compare(function(self, note)
      local loss = self.prepare(function(x)
        return ty.no_grad(self.loss, x)
      end)
      forward = forward or loss
      for call = 1, 3 do
        note(loss(self.x))
        if call == 2 then
          negate(self.weight)
        end
      end
    end)
    assert.matches("if stale +copy", forward:explain())
  end)
end)
