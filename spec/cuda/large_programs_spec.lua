-- Seeded random models on tensors large enough for every pass of ty.compile, against their eager gradients.
local devices = require("spec.support.devices")
local ty = require("tycho")

local F = ty.nn.functional

if os.getenv("TYCHO_EMULATED") then
  return pending("large programs: the emulated GPU is too slow")
end

local widths, positions, seeds = { 768, 1000, 264, 4096, 1026 }, 2 ^ 22, 24

-- Each keeps the shape. `earlier` is a former result, and `new` makes a parameter.
-- stylua: ignore
local layers = {
  function(x, _, new, n) return F.layer_norm(x, { n }, new(n), new(n)) end,
  function(x, _, new, n) return F.rms_norm(x, { n }, new(n)) end,
  function(x, _, new, n) return F.batch_norm(x, nil, nil, new(n), new(n), true) end,
  function(x, _, new, n) return (x + new(n)):softmax(2) * 8 end,
  function(x, _, new, n) return x * new(n) + new(n) end,
  function(x, _, new, n) return x:matmul(new(n, n)) / math.sqrt(n) + new(n) end,
  function(x, earlier, new, n) return (x + earlier + new(n)):relu():matmul(new(n, n)) / math.sqrt(n) end,
  function(x, earlier) return (x + earlier):relu() end,
  function(x, earlier) return F.leaky_relu(x - earlier:sin()) end,
  function(x, earlier) return x + earlier end,
  function(x) return F.dropout(x, 0.25) end,
  function(x, _, _, n) return ty.cat({ x:narrow(2, 9, n - 8):relu(), x:narrow(2, 1, 8) }, 2) end,
}

local function gradients_for(seed, width, dtype, device)
  local parameters = {}
  return function(x, upstream)
    local state, used, results = seed * 7919, 0, { x:detach():requires_grad_() }
    local function pick(list)
      state = state * 16807 % 2147483647
      return list[state % #list + 1]
    end
    local function new(...)
      used = used + 1
      parameters[used] = parameters[used] or ty.randn({ ... }):to(device):to(dtype):requires_grad_()
      return parameters[used]
    end
    for i = 1, 6 do
      results[i + 1] = pick(layers)(results[i], pick(results), new, width)
    end
    return unpack(ty.grad((results[7]:sin() * upstream):sum(), { results[1], unpack(parameters) }))
  end
end

devices.gpu("large compiled programs", function(device)
  for seed = 1, seeds do
    it("have their eager gradients, with seed " .. seed, function()
      ty.manual_seed(seed)
      local width, dtype = widths[seed % #widths + 1], seed % 3 == 0 and "float32" or "float64"
      local shape, options =
        { math.ceil(positions / width) + seed, width }, { device = device, dtype = dtype }
      local x, upstream = ty.randn(shape, options), ty.randn(shape, options)
      local gradients = gradients_for(seed, width, dtype, device)
      gradients(x, upstream) -- makes the parameters
      local function results_of(fn)
        ty.manual_seed(seed)
        return { fn(x, upstream) }
      end
      local step = ty.compile(gradients)
      local got = results_of(step)
      for i, wanted in ipairs(results_of(gradients)) do
        -- A gradient may be 0 but for rounding, and in float32 a few ReLUs may fall on the other side.
        local off = (got[i] - wanted):norm():item() / math.max(wanted:norm():item(), math.sqrt(positions))
        assert.is_true(
          off < (dtype == "float32" and 3e-3 or 1e-10),
          ("gradient %d is off by %g in\n%s"):format(i, off, step:explain())
        )
      end
    end)
  end
end)
