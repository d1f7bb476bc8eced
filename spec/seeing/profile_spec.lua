local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local json = require("cjson")
local shell = require("spec.support.shell")
local ty = require("tycho")

local function next_line()
  return "profile_spec.lua:" .. debug.getinfo(2, "l").currentline + 1
end

local function by_name(rows)
  local named = {}
  for _, row in ipairs(rows) do
    named[row.name:match("[^/]*$")] = row
  end
  return named
end

devices.each("ty.profile", function(device)
  local folder = shell.folder()
  local x = ty.ones({ 64, 64 }, { device = device, requires_grad = true })
  local line

  local function work(count)
    local y = x
    for _ = 1, count do
      line = next_line()
      y = y:tanh()
    end
    y:sum():backward()
    return "result"
  end

  it("counts kernels and bytes by operator and line, gradients with their forward line", function()
    local profile, result = ty.profile(work, 3)
    local operators = by_name(profile:rows("operator"))
    assert.equal("result", result)
    assert.same(
      { 3, 3 * 64 * 64 * 4, device },
      { operators.tanh.calls, operators.tanh.allocated, operators.tanh.device }
    )
    assert.equal(3, operators["tanh backward"].calls)
    assert.equal(6, by_name(profile:rows("line"))[line].calls)
    assert.matches("\ntanh +" .. device .. " +3 .* 48.0 KiB", tostring(profile))
    assert.matches("^kernel.* more rows$", profile:table({ by = "kernel", limit = 1 }))
  end)

  it("writes a trace whose slices are in order and do not overlap", function()
    local profile = ty.profile(ty.nvtx_range, "work", work, 2)
    profile:save_trace(folder .. "/trace.json")
    local slices, clock = 0, 0
    for _, event in ipairs(json.decode(shell.read(folder .. "/trace.json")).traceEvents) do
      if event.ph == "X" then
        assert.is_true(event.ts >= clock and event.dur >= 0)
        slices, clock = slices + 1, event.ts + event.dur
      end
    end
    assert.equal(#profile.events, slices)
  end)

  it("passes errors on, refuses to nest, and works afterwards", function()
    expect.error(function()
      ty.profile(ty.profile, work, 1)
    end, "already")
    assert.equal(1, #ty.profile(ty.exp, x).events)
  end)
end)

devices.each("the anomaly mode", function(device)
  local function tensor(values)
    return ty.tensor(values, { device = device, requires_grad = true })
  end

  it("names the operator and line that make a NaN, and then ends", function()
    local x, line = tensor({ 1, -1 }), nil
    local function forward()
      line = next_line()
      local y = x:exp():mul(x):log()
      return y:sum()
    end
    local message = expect.error(function()
      ty.detect_anomaly(forward)
    end, "log", "made a NaN")
    assert.matches(line, message, 1, true)
    expect.close(0 / 0, forward())
  end)

  it("names the forward line of a gradient that makes a NaN", function()
    local line
    local message = expect.error(function()
      ty.detect_anomaly(function()
        line = next_line()
        local root = tensor({ 0, 4 }):sqrt()
        root:mul(0):sum():backward()
      end)
    end, "gradient of sqrt", "made a NaN")
    assert.matches(line, message, 1, true)
  end)

  it("tells a NaN that came with the data from one made in place", function()
    local spoiled, clean = tensor({ 0 / 0 }):detach(), tensor({ -1 }):detach()
    expect.error(function()
      ty.detect_anomaly(ty.exp, spoiled)
    end, "exp", "was handed a NaN")
    expect.error(function()
      ty.detect_anomaly(clean.sqrt_, clean)
    end, "sqrt_", "made a NaN")
  end)

  it("catches an optimiser that turns an infinite gradient into a NaN", function()
    local weight = tensor({ 1, 2 })
    weight.grad = tensor({ 1, math.huge }):detach()
    local optimizer = ty.optim.Adam({ weight })
    local message = expect.error(function()
      ty.detect_anomaly(optimizer.step, optimizer)
    end, "update", "made a NaN")
    assert.matches("profile_spec.lua:", message, 1, true)
  end)

  it("leaves sound programs alone, uninitialised memory and infinities included", function()
    ty.full({ 64 }, 0 / 0, { device = device }):free()
    local x = tensor({ 0, 2 })
    ty.detect_anomaly(function()
      ty.empty({ 64 }, { device = device }):view(8, 8):zero_()
      x:detach():log()
      x:mul(x):sum():backward()
    end)
    expect.close({ 0, 4 }, x.grad)
  end)
end)
