local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local public_data = require("spec.support.public_data")
local shell = require("spec.support.shell")
local ty = require("tycho")
local writer = require("spec.files.t7_writer")

local object = writer.object

local function sines(...)
  local x = ty.empty(...)
  return ty.arange(1, x:numel() + 1):double():sin():float():reshape(x.shape)
end

local function sequential(...)
  return object("nn.Sequential", { modules = { ... } })
end

local function times(constant)
  return object("nn.MulConstant", { constant_scalar = constant })
end

local function longs(...)
  return writer.storage(ty.tensor({ ... }, { dtype = "int64" }))
end

devices.each("ty.t7.load_model", function(device)
  local path = shell.folder() .. "/model.t7"
  local function convert(old, layers)
    return ty.t7.load_model(shell.write(path, writer.encode(old)), { device = device, layers = layers })
  end
  local function run(old, x)
    return convert(old)((type(x) == "table" and ty.tensor(x) or x):to(device))
  end
  local function public(name)
    return ty.t7.load_model(public_data.path("t7/" .. name), { device = device })
  end

  public_data.it("gives the outputs that Torch7 gave", function()
    for _, name in ipairs(public_data.list("t7/ascii", "^(.*)_net%.txt$")) do
      local stem = public_data.path("t7/ascii/" .. name)
      local got = public("ascii/" .. name .. "_net.txt")(ty.load(stem .. "_input.txt"):to(device))
      expect.close(ty.load(stem .. "_output.txt"), got, 1e-12, name)
    end
  end)

  public_data.it("runs the models of 2013, alone and in a batch", function()
    local face, image = public("models/face.net"), sines(1, 32, 32):to(device)
    expect.close({ -3.324158, -0.036667 }, face(image), 1e-4)
    expect.close({ -3.324158, -0.036667 }, face(ty.stack({ image * 2, image }))[2], 1e-4)
    local planes = public("models/u1net.net")(sines(3, 12, 12):to(device))
    expect.close({ { 0.133345, -0.013470 }, { 0.293933, -0.113618 } }, planes[1], 1e-4)
    expect.close(11.462131, planes:sum(), 1e-4)
  end)

  public_data.it("runs a graph", function()
    local graph = public("objects/gmodule_with_linear_identity.t7")
    local weight, bias = unpack(graph:parameters())
    local a, b = ty.tensor({ 3 }):double():to(device), ty.tensor({ 10, 20 }):double():to(device)
    expect.close(weight:reshape(2) * 3 + bias + b, graph({ a, b }))
  end)

  it("reads kernels, strides and padding as height and width, and groups from cudnn", function()
    local weight = writer.tensor(ty.tensor({ 1, 10, 2, 20 }):reshape(2, 1, 1, 2), "Cuda")
    local conv = { nInputPlane = 2, nOutputPlane = 2, kW = 2, kH = 1, dW = 2, dH = 1, padW = 1, padH = 0 }
    conv.weight, conv.groups = weight, 2
    local got = run(object("cudnn.SpatialConvolution", conv), { { { 1, 2, 3 } }, { { 4, 5, 6 } } })
    expect.close({ { { 10, 32 } }, { { 80, 130 } } }, got)
  end)

  it("runs transposed and temporal convolutions", function()
    local full = { nInputPlane = 1, nOutputPlane = 1, kW = 2, kH = 1, dW = 2, dH = 1, adjW = 1 }
    full.weight, full.bias = ty.tensor({ 1, 10 }):reshape(1, 1, 1, 2), ty.ones(1)
    expect.close(
      { { { 2, 11, 3, 21, 1 } } },
      run(object("nn.SpatialFullConvolution", full), { { { 1, 2 } } })
    )
    local temporal = { inputFrameSize = 2, outputFrameSize = 1, kW = 2, dW = 1, bias = ty.zeros(1) }
    temporal.weight = ty.tensor({ { 1, 10, 100, 1000 } })
    local got = run(object("nn.TemporalConvolution", temporal), { { 1, 2 }, { 3, 4 }, { 5, 6 } })
    expect.close({ { 4321 }, { 6543 } }, got)
    temporal.kH, temporal.dH = 2, 2 -- cudnn's kW is the size of a frame
    got = run(object("cudnn.TemporalConvolution", temporal), { { 1, 2 }, { 3, 4 }, { 5, 6 }, { 7, 8 } })
    expect.close({ { 4321 }, { 8765 } }, got)
  end)

  it("takes the variance from the inverse deviation of the first batch norm", function()
    local norm = { running_mean = ty.tensor({ 1, 2 }), running_std = ty.tensor({ 0.5, 4 }), eps = 1e-5 }
    expect.close({ { 1, 12 } }, run(object("nn.BatchNormalization", norm), { { 3, 5 } }))
  end)

  it("pools as each version did", function()
    local image = { { { 1, 2, 3 } } }
    local function pool(class, fields)
      fields.kW, fields.kH, fields.dW, fields.dH = 2, 1, 2, 1
      return run(object(class, fields), image):reshape(-1)
    end
    expect.close({ 2, 3 }, pool("nn.SpatialMaxPooling", { ceil_mode = true }))
    expect.close({ 3 }, pool("nn.SpatialAveragePooling", {}))
    expect.close({ 1.5 }, pool("cudnn.SpatialAveragePooling", {}))
    expect.close({ 0.5, 2.5 }, pool("nn.SpatialAveragePooling", { divide = true, padW = 1 }))
    expect.close(
      { 1, 2.5 },
      pool("nn.SpatialAveragePooling", { divide = true, padW = 1, count_include_pad = false })
    )
  end)

  it("scales in evaluation where Torch7's dropout did", function()
    expect.close({ 4 }, run(object("nn.Dropout", { p = 0.25, v2 = true }), { 4 }))
    expect.close({ 3 }, run(object("nn.Dropout", { p = 0.25 }), { 4 }))
    expect.close({ { { 3 } } }, run(object("nn.SpatialDropout", { p = 0.25 }), { { { 4 } } }))
  end)

  it("tells a batch from a sample as View and Reshape did", function()
    local function shape(class, fields, ...)
      return run(object(class, fields), ty.zeros(...)).shape
    end
    assert.same({ 6 }, shape("nn.View", { size = longs(6) }, 1, 2, 3))
    assert.same({ 4, 6 }, shape("nn.View", { size = longs(6) }, 4, 2, 3))
    assert.same({ 1, 6 }, shape("nn.View", { size = longs(6), numInputDims = 2 }, 1, 2, 3))
    assert.same({ 4, 6 }, shape("nn.View", { size = longs(-1), numInputDims = 2 }, 4, 2, 3))
    assert.same({ 12, 2 }, shape("nn.View", { size = longs(-1, 2) }, 4, 2, 3))
    assert.same({ 6 }, shape("nn.Reshape", { size = longs(6) }, 2, 3))
    assert.same({ 1, 6 }, shape("nn.Reshape", { size = longs(6) }, 1, 2, 3))
    assert.same({ 6 }, shape("nn.Reshape", { size = longs(6), batchMode = false }, 1, 2, 3))
  end)

  it("runs the containers", function()
    local function container(class, fields, ...)
      fields.modules = { ... }
      return object(class, fields)
    end
    local both, x = container("nn.ConcatTable", {}, object("nn.Identity"), times(10)), { { 1, 2 } }
    expect.close({ { 11, 22 } }, run(sequential(both, object("nn.CAddTable")), x))
    expect.close({ { 10, 20 } }, run(sequential(both, object("nn.SelectTable", { index = -1 })), x))
    local join = object("nn.JoinTable", { dimension = 1, nInputDims = 1 })
    local each = container("nn.ParallelTable", {}, times(2), times(3))
    expect.close({ { 2, 4, 30, 60 } }, run(sequential(both, each, object("nn.FlattenTable"), join), x))
    expect.close({ { 2, 4, 3, 6 } }, run(container("nn.Concat", { dimension = 2 }, times(2), times(3)), x))
    local slices = container("nn.Parallel", { inputDimension = 2, outputDimension = 1 }, times(2), times(3))
    expect.close({ 2, 6 }, run(slices, x))
    local middle = object("nn.Narrow", { dimension = 2, index = 2, length = 1 })
    local deep = container("nn.DepthConcat", { dimension = 1 }, times(1), middle)
    expect.close({ { 1, 2, 3, 4 }, { 0, 2, 0, 0 } }, run(deep, { { 1, 2, 3, 4 } }))
    expect.close({ 6 }, run(object("nn.DataParallelTable", { modules = { times(2) } }, 3, { 1, 2 }), { 3 }))
  end)

  it("runs the layers without weights", function()
    for _, case in ipairs({
      { "nn.Threshold", { threshold = 1, val = 7 }, { 1, 2 }, { 7, 2 } },
      { "cudnn.ReLU", {}, { -1, 2 }, { 0, 2 } },
      { "nn.LeakyReLU", { negval = 0.2 }, { -1, 2 }, { -0.2, 2 } },
      { "nn.HardTanh", {}, { -3, 0.5 }, { -1, 0.5 } },
      { "nn.Square", {}, { -3 }, { 9 } },
      { "nn.PReLU", { weight = ty.tensor({ 0.5, 2 }) }, { -1, -1 }, { -0.5, -2 } },
      {
        "nn.PReLU",
        { weight = ty.tensor({ 0.5, 2 }) },
        { { { -1 } }, { { -1 } } },
        { { { -0.5 } }, { { -2 } } },
      },
      { "nn.PReLU", { weight = ty.tensor({ 0.5, 2 }) }, { { { -1 }, { -1 } } }, { { { -0.5 }, { -2 } } } },
      { "nn.Normalize", { p = 2 }, { { 3, -4 } }, { { 0.6, -0.8 } } },
      { "nn.SoftMax", {}, { { { 0, 5 } }, { { 0, 5 } } }, { { { 0.5, 0.5 } }, { { 0.5, 0.5 } } } },
      { "cudnn.SoftMax", { mode = "CUDNN_SOFTMAX_MODE_INSTANCE" }, { { { 0, 0 } } }, { { { 0.5, 0.5 } } } },
      { "nn.Mean", { dimension = 1, nInputDims = 1 }, { { 1, 3 } }, { 2 } },
      { "nn.Sum", { dimension = 1 }, { 1, 3 }, { 4 } },
      { "nn.Select", { dimension = 2, index = -1 }, { { 1, 3 } }, { 3 } },
      { "nn.Transpose", { permutations = { { 1, 2 } } }, { { 1, 3 } }, { { 1 }, { 3 } } },
      {
        "nn.SpatialZeroPadding",
        { pad_l = 1, pad_r = 0, pad_t = 0, pad_b = 1 },
        { { { 5 } } },
        { { { 0, 5 }, { 0, 0 } } },
      },
      { "nn.SpatialUpSamplingNearest", { scale_factor = 2 }, { { { 5 } } }, { { { 5, 5 }, { 5, 5 } } } },
      { "nn.SpatialAdaptiveMaxPooling", { W = 2, H = 1 }, { { { 1, 2 }, { 4, 0 } } }, { { { 4, 2 } } } },
      { "nn.SpatialCrossMapLRN", { size = 3, alpha = 3, beta = 1, k = 1 }, { { { 2 } } }, { { { 0.4 } } } },
    }) do
      expect.close(case[4], run(object(case[1], case[2]), case[3]), 1e-5, case[1])
    end
    local lookup = object("nn.LookupTable", { weight = ty.tensor({ { 1, 2 }, { 3, 4 } }) })
    expect.close({ { 3, 4 } }, run(lookup, ty.tensor({ 2 }):long()))
  end)

  it("keeps shared weights shared, can be trained, and leaves the generator alone", function()
    local storage, state = writer.storage(ty.tensor({ 3 })), ty.get_rng_state()
    local function linear()
      return object("nn.Linear", { weight = writer.view(storage, 1, { 1, 1 }, { 1, 1 }) })
    end
    local model = convert(sequential(linear(), linear()))
    model(ty.ones(1):to(device)):sum():backward()
    assert.equal(1, #model:parameters())
    assert.same({ { 6 } }, model:parameters()[1].grad:totable())
    assert.equal(state, ty.get_rng_state())
  end)

  it("lists every class that it lacks, and takes the user's own", function()
    local old = sequential(object("nn.Shave", { size = 3 }), times(2), object("my.Layer"))
    expect.error(function()
      convert(old)
    end, path, "my.Layer, nn.Shave")
    local function own(fields)
      return ty.nn.Slice(1, fields.size or 1)
    end
    local model = convert(old, { ["nn.Shave"] = own, ["my.Layer"] = own })
    expect.close({ 6 }, model(ty.tensor({ 1, 2, 3 }):to(device)))
  end)

  it("takes a model out of a loaded table", function()
    shell.write(path, writer.encode({ model = times(2), epoch = 3 }))
    expect.error(function()
      ty.t7.load_model(path)
    end, path, "not a Torch7 model")
    expect.close({ 2 }, ty.t7.load_model(ty.load(path).model)(ty.ones(1)))
  end)

  it("names the layer that is malformed", function()
    local conv = { nInputPlane = 1e6, nOutputPlane = 1e6, kW = 3, kH = 3, weight = ty.ones(9) }
    expect.error(function()
      convert(sequential(object("nn.SpatialConvolution", conv)))
    end, path, "nn.SpatialConvolution", "its weight")
    local loop = sequential()
    loop.modules[1] = loop
    expect.error(function()
      convert(loop)
    end, path, "contains itself")
    local doubled = times(1)
    for _ = 1, 50 do
      doubled = sequential(doubled, doubled)
    end
    expect.error(function()
      convert(doubled)
    end, path, "more than 100000 layers")
  end)
end)
