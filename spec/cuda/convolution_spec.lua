local against_cpu = require("spec.support.against_cpu")
local devices = require("spec.support.devices")
local gpu_process = require("spec.support.gpu_process")
local shell = require("spec.support.shell")
local ty = require("tycho")

local F = ty.nn.functional

local every_precision = { "float32", "tf32", "bfloat16", "float16", "float64" }
local tensor_cores = { "bfloat16", "tf32" }

devices.gpu("convolution", function(device)
  local function agrees(title, precisions, operator, shapes, options)
    it(title, function()
      for _, precision in ipairs(precisions) do
        against_cpu(device, precision, shapes, function(x, weight, bias)
          return operator(x, weight, bias, options)
        end)
      end
    end)
  end

  agrees(
    "of aligned channels",
    every_precision,
    F.conv2d,
    { { 4, 16, 9, 8 }, { 32, 16, 3, 3 }, { 32 } },
    { padding = 1 }
  )
  agrees(
    "of odd channels, strided",
    { "float32", "bfloat16" },
    F.conv2d,
    { { 3, 5, 10, 9 }, { 7, 5, 3, 2 } },
    { stride = { 2, 3 }, padding = { 1, 0 } }
  )
  agrees(
    "with a 1x1 kernel that skips pixels",
    tensor_cores,
    F.conv2d,
    { { 2, 32, 8, 8 }, { 16, 32, 1, 1 } },
    { stride = 2 }
  )
  agrees(
    "in groups, dilated",
    { "float32", "float16" },
    F.conv2d,
    { { 2, 16, 9, 9 }, { 24, 4, 3, 3 } },
    { groups = 4, dilation = 2 }
  )
  for title, case in pairs({
    ["3 x 3"] = { "bfloat16", { 2, 16, 9, 10 }, { 3, 3 }, { padding = 1 } },
    ["strided"] = { "float32", { 2, 140, 9, 12 }, { 3, 5 }, { padding = { 1, 3 }, stride = { 2, 3 } } },
    ["that skips pixels"] = { "float32", { 1, 6, 10, 7 }, { 1, 2 }, { stride = { 2, 4 } } },
    ["7 x 7"] = { "float16", { 3, 6, 7, 7 }, { 7, 7 }, { padding = 3 } },
    ["dilated"] = { "float32", { 2, 5, 13, 17 }, { 3, 2 }, { padding = "same", dilation = { 2, 3 } } },
    ["of sequences"] = { "bfloat16", { 2, 264, 37 }, { 4 }, { padding = 3 } },
    ["strided and dilated"] = { "float32", { 2, 8, 20 }, { 3 }, { stride = 2, dilation = 2 } },
  }) do
    local precision, shape, window, options = unpack(case)
    options.groups = shape[2]
    local shapes = { shape, { shape[2], 1, unpack(window) }, { shape[2] } }
    agrees("depthwise, " .. title, { precision }, #window == 1 and F.conv1d or F.conv2d, shapes, options)
  end
  agrees(
    "padded unevenly",
    { "float32", "bfloat16", "float64" },
    F.conv2d,
    { { 2, 8, 6, 7 }, { 8, 8, 4, 2 } },
    { padding = "same" }
  )
  agrees(
    "padded beyond the kernel",
    { "float32" },
    F.conv2d,
    { { 2, 8, 4, 4 }, { 8, 8, 2, 2 } },
    { padding = 3 }
  )
  agrees("of sequences", tensor_cores, F.conv1d, { { 3, 8, 30 }, { 16, 8, 5 } }, { padding = 2 })
  agrees(
    "of volumes",
    { "float32", "bfloat16" },
    F.conv3d,
    { { 2, 8, 4, 5, 6 }, { 8, 8, 3, 3, 2 } },
    { padding = 1 }
  )
  agrees(
    "transposed",
    { "float32", "bfloat16" },
    F.conv_transpose2d,
    { { 2, 16, 5, 4 }, { 16, 8, 3, 3 }, { 8 } },
    { stride = 2, padding = 1, output_padding = 1 }
  )

  agrees(
    "of one channel",
    { "float32", "bfloat16" },
    F.conv2d,
    { { 20, 1, 28, 28 }, { 32, 1, 3, 3 }, { 32 } },
    { padding = 1 }
  )
  agrees(
    "of one channel into six",
    { "float32" },
    F.conv2d,
    { { 3, 1, 12, 11 }, { 6, 1, 5, 5 }, { 6 } },
    { padding = { 2, 0 } }
  )
  agrees(
    "of three channels, strided",
    { "float16" },
    F.conv2d,
    { { 3, 3, 13, 10 }, { 24, 3, 3, 3 } },
    { padding = 1, stride = 2 }
  )

  agrees(
    "as a stem",
    tensor_cores,
    F.conv2d,
    { { 2, 3, 32, 32 }, { 16, 3, 7, 7 }, { 16 } },
    { padding = 3, stride = 2 }
  )
  agrees(
    "as a stem of several tiles and slices",
    { "bfloat16" },
    F.conv2d,
    { { 2, 4, 19, 18 }, { 72, 4, 3, 3 }, { 72 } },
    { padding = 1 }
  )
  agrees(
    "as a head",
    { "bfloat16" },
    F.conv2d,
    { { 2, 24, 9, 18 }, { 3, 24, 3, 2 }, { 3 } },
    { padding = { 1, 0 } }
  )
  agrees(
    "as a strided head",
    { "float16" },
    F.conv2d,
    { { 2, 16, 9, 10 }, { 1, 16, 4, 4 } },
    { padding = 1, stride = 2 }
  )
  agrees(
    "as a transposed head",
    { "bfloat16" },
    F.conv_transpose2d,
    { { 2, 16, 5, 4 }, { 16, 3, 4, 3 } },
    { padding = 1, stride = 2 }
  )
  agrees(
    "as a stem of many outputs",
    { "bfloat16" },
    F.conv2d,
    { { 1, 3, 36, 20 }, { 64, 3, 7, 7 } },
    { padding = 3, stride = 2 }
  )
  agrees("as a stem of sequences", { "float16" }, F.conv1d, { { 2, 2, 1400 }, { 40, 2, 10 } }, { stride = 5 })
  agrees(
    "as a stem with an odd result",
    { "bfloat16" },
    F.conv2d,
    { { 2, 3, 19, 21 }, { 8, 3, 5, 7 } },
    { padding = { 1, 3 }, stride = 2 }
  )
  agrees("into patches", { "bfloat16" }, F.conv2d, { { 2, 3, 17, 16 }, { 16, 3, 8, 8 } }, { stride = 8 })

  it("takes operands that are not aligned", function()
    against_cpu(device, "bfloat16", { { 1 + 2 * 36 * 8 }, { 8, 8, 3, 3 } }, function(flat, weight)
      return F.conv2d(flat:narrow(1, 2, 2 * 36 * 8):reshape(2, 6, 6, 8):permute(1, 4, 2, 3), weight)
    end)
  end)

  local folder = shell.folder()

  it("runs from its definition where cuDNN has no plan", function()
    local build = "cc -shared -fPIC -Icore spec/support/emulator/libcudnn.so.9.c -o %s/libcudnn.so.9"
    assert.same({ "", 0 }, { shell.run(build:format(folder)) })
    local program = gpu_process.lua([[
      local against_cpu = require("spec.support.against_cpu")
      local options = { groups = 2, padding = 1, stride = { 1, 2, 1 }, dilation = { 1, 1, 2 } }
      for _, precision in ipairs({ "float64", "bfloat16" }) do
        against_cpu("cuda", precision, { { 2, 6, 4, 7, 8 }, { 4, 3, 2, 3, 2 } }, function(x, weight)
          return ty.nn.functional.conv3d(x, weight, options)
        end)
      end]])
    local output, status =
      shell.run(("TYCHO_LOG=info TYCHO_CUDA_PATH=%s:$TYCHO_CUDA_PATH%s"):format(folder, program))
    assert.equal(0, status, output)
    assert.matches("cuDNN has no plan", output)
  end)

  it("repeats its bits in deterministic mode", function()
    local x = ty.randn({ 8, 16, 12, 12 }, { device = device, requires_grad = true })
    local weight = ty.randn({ 16, 16, 3, 3 }, { device = device, requires_grad = true })
    local function gradients()
      local y = F.conv2d(x, weight)
      return ty.grad((y * y):sum(), { x, weight })
    end
    ty.set_deterministic(true)
    finally(function()
      ty.set_deterministic(false)
    end)
    local first, second = gradients(), gradients()
    for i = 1, 2 do
      assert.equal(0, (first[i] - second[i]):abs():amax():item())
    end
  end)

  it("is right with the plan that timing chose #slow", function()
    against_cpu(device, "tf32", { { 16, 64, 14, 14 }, { 64, 64, 3, 3 } }, function(x, weight)
      return F.conv2d(x, weight, { padding = 1 })
    end)
  end)
end)

devices.gpu("pooling", function(device)
  it("moves whole vectors of channels", function()
    for _, precision in ipairs({ "float32", "bfloat16" }) do
      against_cpu(device, precision, { { 3, 16, 11, 12 } }, function(x)
        return F.max_pool2d(x, 3, 2, 1)
      end)
      against_cpu(device, precision, { { 3, 24, 11, 12 } }, function(x)
        return F.avg_pool2d(x, 3, 2, 1, true, false)
      end)
    end
  end)

  it("numbers more than 256 choices", function()
    against_cpu(device, "float32", { { 2, 4, 40, 37 } }, function(x)
      return F.adaptive_max_pool2d(x, 2) + F.max_pool2d(x, 18)
    end)
  end)
end)
