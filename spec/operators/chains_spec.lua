-- Seeded random chains of views, operators and writes, against a reference in plain Lua.
-- There a tensor is a shape and a list of cells; views share cells, and a cell carries its derivative along
-- one direction of the input, so that gradients are checked without a tape.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local random = math.random

local function count_of(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

local function with(list, dim, value)
  local result = { unpack(list) }
  if value then
    result[dim] = value
  else
    table.remove(result, dim)
  end
  return result
end

local function inserted(list, dim, value)
  local result = { unpack(list) }
  table.insert(result, dim, value)
  return result
end

-- A reference tensor whose cell at each position is `cell_at(position)`.
local function build(shape, cell_at)
  local r = { shape = shape }
  for i = 1, count_of(shape) do
    local position, rest = {}, i - 1
    for d = #shape, 1, -1 do
      position[d], rest = rest % shape[d] + 1, math.floor(rest / shape[d])
    end
    r[i] = cell_at(position)
  end
  return r
end

local function at(r, position)
  local i = 0
  for d, size in ipairs(r.shape) do
    i = i * size + position[d] - 1
  end
  return r[i + 1]
end

local function cell(value, derivative)
  return { value = value, derivative = derivative }
end

local function mapped(r, fn)
  return build(r.shape, function(p)
    return cell(fn(at(r, p), p))
  end)
end

local function copy_of(c)
  return c.value, c.derivative
end

local function picked(r, dim, size, source)
  return build(with(r.shape, dim, size), function(p)
    return at(r, with(p, dim, source(p[dim])))
  end)
end

local function summed(r, p, dim, last)
  local total = cell(0, 0)
  for i = 1, last do
    local c = at(r, with(p, dim, i))
    total = cell(total.value + c.value, total.derivative + c.derivative)
  end
  return total
end

local function overwrite(r, new)
  for i, c in ipairs(r) do
    c.value, c.derivative = copy_of(new[i])
  end
end

-- Each step takes a tensor, its reference and a dimension, and returns a new pair.
local steps = {}

function steps.transpose(x, r, dim)
  local other = random(#r.shape)
  local function swapped(list)
    return with(with(list, dim, list[other]), other, list[dim])
  end
  return x:transpose(dim, other), build(swapped(r.shape), function(p)
    return at(r, swapped(p))
  end)
end

function steps.narrow(x, r, dim)
  local first = random(math.ceil(r.shape[dim] / 2))
  local length = math.max(r.shape[dim] - first + 1 - random(0, 1), 1)
  return x:narrow(dim, first, length), picked(r, dim, length, function(i)
    return first + i - 1
  end)
end

function steps.select(x, r, dim)
  local position = random(r.shape[dim])
  return x:select(dim, position):unsqueeze(1),
    build(inserted(with(r.shape, dim), 1, 1), function(p)
      return at(r, inserted(with(p, 1), dim, position))
    end)
end

function steps.unfold(x, r, dim)
  local size = math.min(r.shape[dim], 2)
  local windows = math.floor(r.shape[dim] / size)
  return x:unfold(dim, size, size),
    build(inserted(with(r.shape, dim, windows), #r.shape + 1, size), function(p)
      return at(r, with(with(p, #p), dim, (p[dim] - 1) * size + p[#p]))
    end)
end

-- Whether reshape copies depends on strides, which the reference lacks: so its result is always copied.
function steps.reshape(x, r, dim)
  local result = mapped(r, copy_of)
  result.shape = { #r / r.shape[dim], r.shape[dim] }
  return x:reshape(result.shape):clone(), result
end

function steps.broadcast(x, r, dim)
  local first = picked(r, dim, r.shape[dim], function()
    return 1
  end)
  return x:clone() * x:narrow(dim, 1, 1):clone():expand(r.shape):cos(),
    mapped(r, function(a, p)
      local b = at(first, p)
      return a.value * math.cos(b.value),
        a.derivative * math.cos(b.value) - a.value * math.sin(b.value) * b.derivative
    end)
end

function steps.flip(x, r, dim)
  return x:flip(dim),
    mapped(r, function(_, p)
      return copy_of(at(r, with(p, dim, r.shape[dim] + 1 - p[dim])))
    end)
end

function steps.index_select(x, r, dim)
  local index = { random(r.shape[dim]), random(r.shape[dim]), random(r.shape[dim]) }
  local chosen = picked(r, dim, 3, function(i)
    return index[i]
  end)
  return x:index_select(dim, ty.tensor(index, { dtype = "int64", device = x.device })),
    mapped(chosen, copy_of)
end

function steps.cat(x, r, dim)
  local twice = picked(r, dim, 2 * r.shape[dim], function(i)
    return (i - 1) % r.shape[dim] + 1
  end)
  return ty.cat({ x, x }, dim), mapped(twice, copy_of)
end

function steps.sum(x, r, dim)
  return x:sum(dim, true),
    build(with(r.shape, dim, 1), function(p)
      return summed(r, p, dim, r.shape[dim])
    end)
end

function steps.cumsum(x, r, dim)
  return x:cumsum(dim), build(r.shape, function(p)
    return summed(r, p, dim, p[dim])
  end)
end

function steps.write_sine(x, r)
  overwrite(
    r,
    mapped(r, function(c)
      return math.sin(c.value), math.cos(c.value) * c.derivative
    end)
  )
  return x:copy_(x:clone():sin()), r
end

function steps.write_scaled(x, r)
  overwrite(
    r,
    mapped(r, function(c)
      return c.value * -0.75 + 1, c.derivative * -0.75
    end)
  )
  return x:mul_(-0.75):add_(1), r
end

function steps.write_overlapping(x, r, dim)
  overwrite(
    r,
    mapped(r, function(c, p)
      local before = p[dim] > 1 and at(r, with(p, dim, p[dim] - 1)) or cell(0, 0)
      return c.value - before.value, c.derivative - before.derivative
    end)
  )
  if r.shape[dim] > 1 then
    x:narrow(dim, 2, r.shape[dim] - 1):sub_(x:narrow(dim, 1, r.shape[dim] - 1))
  end
  return x, r
end

function steps.write_indexed(x, r, dim)
  local position, key = random(r.shape[dim]), {}
  for d = 1, dim do
    key[d] = d < dim and {} or ty.tensor({ position }, { dtype = "int64" })
  end
  overwrite(
    r,
    mapped(r, function(c, p)
      return copy_of(p[dim] == position and at(r, with(p, dim, 1)) or c)
    end)
  )
  x[key] = x:narrow(dim, 1, 1)
  return x, r
end

local step_names = {}
for name in pairs(steps) do
  step_names[#step_names + 1] = name
end
table.sort(step_names)

local function field(r, name, device)
  local values = {}
  for i, c in ipairs(r) do
    values[i] = c[name]
  end
  return ty.tensor(values, { dtype = "float64", device = device }):reshape(r.shape)
end

local function run_chain(seed, device)
  math.randomseed(seed)
  local start = build({ random(2, 4), random(1, 4), random(2, 5) }, function()
    return cell(random() * 2 - 1, random() * 2 - 1)
  end)
  local input, direction = field(start, "value", device):requires_grad_(), field(start, "derivative", "cpu")
  local made, story = { { input:clone(), start } }, "seed " .. seed
  for _ = 1, 10 do
    local name, from = step_names[random(#step_names)], made[math.max(#made - random(0, 2), 1)]
    if #from[2] <= 200 and #from[2].shape <= 5 then
      story = story .. " " .. name
      made[#made + 1] = { steps[name](from[1], from[2], random(#from[2].shape)) }
    end
  end

  -- Every tensor made on the way must show the writes that came after it.
  local loss, derivative = 0, 0
  for _, pair in ipairs(made) do
    expect.close(field(pair[2], "value", "cpu"), pair[1], 1e-12, story)
    local weights = mapped(pair[2], function(c)
      local weight = random()
      derivative = derivative + weight * c.derivative
      return weight
    end)
    loss = loss + (pair[1] * field(weights, "value", device)):sum()
  end
  loss:backward()
  expect.close(derivative, (input.grad:to("cpu") * direction):sum(), 1e-10, story .. " gradient")
end

devices.each("random chains of views, operators and writes", function(device)
  it("agree with plain Lua in values and gradients", function()
    for seed = 1, device == "cpu" and 400 or 12 do
      run_chain(seed, device)
    end
  end)
end)
