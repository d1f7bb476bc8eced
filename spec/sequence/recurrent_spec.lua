local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local support = require("spec.sequence.support")
local torch = require("spec.support.torch")
local ty = require("tycho")

local nn = ty.nn
local tolerances = { float64 = 1e-11, float32 = 2e-5, tf32 = 5e-3, bfloat16 = 4e-2 }

local reference = [[
state = None if h is False else h if c is False else (h, c)
if lengths:
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False)
    y, last = module(packed, state)
    y = nn.utils.rnn.pad_packed_sequence(y, module.batch_first, total_length=steps)[0]
else:
    y, last = module(x, state)
outputs = [y, *last] if isinstance(last, tuple) else [y, last]
]]

local function flat(output, state)
  return { output, unpack(ty.is_tensor(state) and { state } or state) }
end

local cases = {
  { "one layer", steps = 5, batch = 3, hidden = 8 },
  { "ragged sizes", steps = 4, batch = 19, hidden = 67, state = true, options = { bias = false } },
  { "one step", steps = 1, batch = 1, hidden = 16, state = true },
  { "no batch", steps = 3, hidden = 5, state = true, options = { num_layers = 2 } },
  {
    "lengths in both directions",
    steps = 6,
    batch = 4,
    hidden = 20,
    state = true,
    lengths = { 2, 5, 1, 5 },
    options = { num_layers = 2, bidirectional = true, batch_first = true },
  },
  { "both directions", steps = 5, batch = 2, hidden = 6, options = { num_layers = 2, bidirectional = true } },
}

local function compare(device, class, case, precision)
  ty.manual_seed(2)
  ty.set_tf32(precision == "tf32")
  local dtype, options = precision == "tf32" and "float32" or precision, case.options or { bias = true }
  local module = nn[class](7, case.hidden, options):to(device, dtype)
  local shape, state_shape =
    { case.steps, 7 }, { module.num_layers * (module.bidirectional and 2 or 1), case.hidden }
  if case.batch then
    table.insert(shape, module.batch_first and 1 or 2, case.batch)
    table.insert(state_shape, 2, case.batch)
  end
  local x = support.leaf(shape, device, dtype)
  local c = case.state and class == "LSTM" and support.leaf(state_shape, device, dtype)
  state_shape[#state_shape] = options.proj_size or case.hidden
  local h = case.state and support.leaf(state_shape, device, dtype)
  local function run()
    return flat(module(x, c and { h, c } or h, { lengths = case.lengths }))
  end
  local outputs = run()
  support.near(outputs[1], ty.no_grad(run)[1], tolerances[precision], "the output without gradients")
  support.agrees({
    module = module,
    build = ("nn.%s(7, %d, **options)"):format(class, case.hidden),
    variables = {
      x = x,
      h = h or false,
      c = c or false,
      lengths = case.lengths or false,
      steps = case.steps,
      options = options,
    },
    code = reference,
    outputs = outputs,
    tolerance = tolerances[precision],
  })
end

local function check_cases(device, list, precisions)
  after_each(function()
    ty.set_tf32(false)
  end)
  for _, class in ipairs({ "RNN", "LSTM", "GRU" }) do
    for _, case in ipairs(list) do
      for _, precision in ipairs(precisions) do
        torch.it(("%s agrees with PyTorch on %s in %s"):format(class, case[1], precision), function()
          compare(device, class, case, precision)
        end)
      end
    end
  end
end

devices.gpu("a large recurrent layer", function(device)
  if os.getenv("TYCHO_EMULATED") then
    return pending("too slow on an emulated GPU")
  end
  check_cases(device, {
    { "several passes over the batch", steps = 9, batch = 150, hidden = 512, state = true },
    {
      "weights that outgrow the chip",
      steps = 3,
      batch = 5,
      hidden = 1100,
      options = { bidirectional = true },
    },
  }, { "float32", "tf32" })

  for class, precision in pairs({ LSTM = "float32", GRU = "tf32" }) do
    torch.it(class .. " agrees with PyTorch on weights in shared memory", function()
      compare(device, class, { steps = 3, batch = 40, hidden = 1000 }, precision)
    end)
  end
end)

devices.each("a recurrent layer", function(device)
  check_cases(device, cases, { "float32", "float64" })
  check_cases(device, { cases[2] }, { "bfloat16" })

  torch.it("with ReLU agrees with PyTorch", function()
    compare(
      device,
      "RNN",
      { steps = 5, batch = 3, hidden = 8, options = { nonlinearity = "relu" } },
      "float32"
    )
  end)

  for _, class in ipairs({ "RNN", "LSTM", "GRU" }) do
    it(class .. " agrees with finite differences", function()
      local module = nn[class](2, 3, { bidirectional = true }):to(device, "float64")
      expect.gradients(function(x)
        return (module(x, { lengths = { 3, 2 } }))
      end, { support.leaf({ 3, 2, 2 }, device, "float64") })
    end)

    torch.it(class .. "Cell agrees with PyTorch", function()
      local module, x = nn[class .. "Cell"](4, 6):to(device), support.leaf({ 2, 3, 4 }, device)
      local state, alone = module(x[2], module(x[1])), module(x[{ 1, 1 }])
      support.agrees({
        module = module,
        build = ("nn.%sCell(4, 6)"):format(class),
        variables = { x = x },
        code = "state, alone = module(x[1], module(x[0])), module(x[0, 0])\n"
          .. "outputs = [alone[1], *state] if isinstance(state, tuple) else [alone, state]",
        outputs = flat(class == "LSTM" and alone[2] or alone, state),
        tolerance = tolerances.float32,
      })
    end)
  end

  for _, dtype in ipairs({ "float32", "float64" }) do
    it("goes back twice from the last cell state alone in " .. dtype, function()
      local module, x = nn.LSTM(2, 3):to(device, dtype), support.leaf({ 3, 2, 2 }, device, dtype)
      local loss = select(2, module(x))[2]:sum()
      local first = ty.grad(loss, { x }, { retain_graph = true })[1]
      assert.is_true(first:equal(ty.grad(loss, { x })[1]))
      local wanted = ty.grad(select(2, module(x, { lengths = { 3, 3 } }))[2]:sum(), { x })[1]
      support.near(wanted, first, tolerances[dtype])
    end)
  end

  it("ignores NaN in the padding", function()
    local module, x = nn.GRU(2, 3):to(device), ty.ones({ 3, 2, 2 }, { device = device })
    x[{ 3, 1 }] = 0 / 0
    local output = module(x, { lengths = { 2, 3 } })
    output:sum():backward()
    assert.same({ 0, 0, 0 }, output[{ 3, 1 }]:totable())
    assert.is_false(module.weight_ih_l0.grad:isnan():any():item())
  end)

  it("drops out between layers, afresh, and only in training", function()
    local module, x =
      nn.LSTM(4, 16, 2, { dropout = 0.5 }):to(device), ty.ones({ 3, 2, 4 }, { device = device })
    assert.is_false(module(x):equal((module(x))))
    assert.is_true(module(x):ne(0):all():item())
    module:eval()
    assert.is_true(module(x):equal((module(x))))
  end)

  it("takes an empty batch", function()
    local output, h = nn.GRU(2, 3):to(device)(ty.zeros({ 4, 0, 2 }, { device = device }))
    assert.same({ { 4, 0, 3 }, { 1, 0, 3 } }, { output.shape, h.shape })
  end)

  it("names a length that is out of range", function()
    expect.error(function()
      nn.RNN(2, 3):to(device)(ty.zeros({ 4, 2, 2 }, { device = device }), { lengths = { 2, 9 } }):totable()
    end, "length", "9")
  end)
end)

describe("an LSTM refuses", function()
  local x, h = ty.zeros(5, 2, 3), ty.zeros(1, 2, 4)
  for title, case in pairs({
    ["the wrong number of features"] = { { ty.zeros(5, 2, 7) }, "LSTM 3 -> 4", "[steps, batch, 3]" },
    ["a lone state"] = { { x, h }, "{ h, c }" },
    ["a state of the wrong shape"] = { { x, { h, ty.zeros(1, 5, 4) } }, "cell state", "[1, 2, 4]" },
    ["no steps"] = { { ty.zeros(0, 2, 3) }, "steps, got 0" },
    ["too few lengths"] = { { x, { lengths = { 1 } } }, "each of 2 sequences" },
    ["another dtype"] = { { x:to("float64") }, "float64" },
  }) do
    it(title, function()
      expect.error(function()
        nn.LSTM(3, 4)(unpack(case[1]))
      end, unpack(case, 2))
    end)
  end
end)

devices.each("an LSTM with a projection", function(device)
  for _, case in ipairs({
    { "from zeros", steps = 4, hidden = 6, options = { proj_size = 2 } },
    {
      "with a state and lengths in both directions",
      steps = 5,
      batch = 3,
      hidden = 7,
      state = true,
      lengths = { 2, 5, 1 },
      options = { proj_size = 3, num_layers = 2, bidirectional = true },
    },
  }) do
    torch.it("agrees with PyTorch " .. case[1], function()
      compare(device, "LSTM", case, "float32")
    end)
  end
end)
