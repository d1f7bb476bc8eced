local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local init = ty.nn.init

devices.each("nn.init", function(device)
  local function weight(...)
    ty.manual_seed(1)
    return ty.parameter(ty.empty({ ... }, { device = device }))
  end

  -- 12,000 draws estimate a standard deviation to 0.7%.
  local function has_spread(std, x)
    assert.near(1, (x * x):mean():sqrt():item() / std, 0.03)
  end

  it("scales draws by the fans of a convolution's weight", function()
    local fan_in, fan_out = 20 * 6, 100 * 6
    has_spread(2 * math.sqrt(2 / (fan_in + fan_out)), init.xavier_normal_(weight(100, 20, 2, 3), 2))
    has_spread(math.sqrt(2 / (fan_in + fan_out)), init.xavier_uniform_(weight(100, 20, 2, 3)))
    has_spread(math.sqrt(2 / fan_out), init.kaiming_normal_(weight(100, 20, 2, 3), { mode = "fan_out" }))
    local uniform = init.kaiming_uniform_(weight(100, 20, 2, 3), { a = math.sqrt(5) })
    assert.near(1, uniform:abs():amax():item() * math.sqrt(fan_in), 0.002)
  end)

  it("truncates a normal distribution without piling draws on the ends", function()
    local x = init.trunc_normal_(weight(12000), { mean = 1, std = 2, a = 1, b = 5 })
    assert.is_true(x:amin():item() >= 1 and x:amax():item() < 5)
    local mean_of_0_to_2 = (1 - math.exp(-2)) / math.sqrt(2 * math.pi) / 0.47724987
    assert.near(1 + 2 * mean_of_0_to_2, x:mean():item(), 0.04)
  end)

  it("makes the shorter side orthonormal", function()
    local wide, tall = init.orthogonal_(weight(3, 2, 4), 2):flatten(2), init.orthogonal_(weight(7, 3))
    expect.close(ty.eye(3) * 4, wide:matmul(wide:t()))
    expect.close(ty.eye(3), tall:t():matmul(tall))
  end)

  it("refuses a weight without fans", function()
    expect.error(function()
      init.xavier_uniform_(weight(3))
    end, "2 or more dimensions", "float32[3]")
  end)
end)
