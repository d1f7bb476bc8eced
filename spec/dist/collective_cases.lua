local assert = require("luassert")
local expect = require("spec.support.expect")
local ty = require("tycho")

local dist, cases = ty.dist, {}

local function case(title, body)
  cases[#cases + 1] = { title, body }
end

local DTYPES =
  { "float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool" }

-- Small whole numbers, which every dtype holds exactly. Any rank can make any other's.
local function values_of(rank, dtype, device)
  return ((ty.arange(0, 24) * (rank + 1) + rank) % 5):reshape(6, 4):to(dtype):to(device or "cpu")
end

local function combined(op, dtype)
  local all = {}
  for rank = 0, dist.size() - 1 do
    all[rank + 1] = values_of(rank, dtype):double()
  end
  local method = ({ sum = "sum", avg = "mean", product = "prod", max = "amax", min = "amin" })[op]
  return ty[method](ty.stack(all), 1):to(dtype)
end

case("all_reduce and reduce_scatter combine every dtype in every way", function(device)
  for _, dtype in ipairs(DTYPES) do
    for _, op in ipairs({ "sum", "product", "max", "min", dtype:find("float") and "avg" or nil }) do
      local x, wanted, what = values_of(dist.rank(), dtype, device), combined(op, dtype), dtype .. " " .. op
      local tolerance = op == "avg" and (dtype:find("16") and 0.01 or 1e-6) or 0
      local share = dist.reduce_scatter(x, op)
      assert.equal(dtype, share.dtype)
      expect.close(wanted:chunk(dist.size())[dist.rank() + 1], share, tolerance, what)
      assert.is_true(rawequal(x, dist.all_reduce(x, { op = op })))
      expect.close(wanted, x, tolerance, what)
    end
  end
end)

case("broadcast and all_gather move every dtype", function(device)
  local last = dist.size() - 1
  for _, dtype in ipairs(DTYPES) do
    local x = values_of(dist.rank(), dtype, device)
    for rank, part in ipairs(dist.all_gather(x):split(6)) do
      expect.close(values_of(rank - 1, dtype), part, 0)
    end
    expect.close(values_of(last, dtype), dist.broadcast(x, last), 0)
  end
  expect.close(ty.range(0, last), dist.all_gather(ty.tensor(dist.rank(), { device = device })), 0)
end)

case("layouts may differ between ranks, and tensors may be empty", function(device)
  local x = values_of(dist.rank(), "float32", device)
  local frame = ty.zeros({ 4, 12 }, { device = device })
  local own = dist.rank() == 0 and frame:narrow(2, 2, 6):t():copy_(x) or x
  expect.close(combined("sum", "float32"), dist.all_reduce(own), 0)
  assert.equal(0, frame:narrow(2, 8, 5):abs():sum():item())
  local empty = ty.zeros({ 0, 3 }, { device = device })
  assert.same({ 0, 3 }, dist.all_gather(dist.broadcast(dist.all_reduce(empty))).shape)
end)

case("NaN on one rank reaches all", function(device)
  for _, op in ipairs({ "sum", "avg", device == "cpu" and "max" or nil, device == "cpu" and "min" or nil }) do
    for source = 0, dist.size() - 1 do
      local number = dist.rank() == source and 0 / 0 or 1
      assert.is_true(dist.all_reduce(ty.full({ 40 }, number, { device = device }), op):isnan():all():item())
      local result = dist.all_reduce(number, op)
      assert.is_true(result ~= result)
    end
  end
end)

case("Lua's own values travel exactly", function()
  local rank, size = dist.rank(), dist.size()
  assert.equal(size * (size - 1) / 2, dist.all_reduce(rank))
  assert.equal((size - 1) / 2, dist.all_reduce(rank, "avg"))
  assert.is_true(dist.all_reduce(rank == size - 1))
  assert.equal(size == 1, dist.all_reduce(rank == 0, "min"))
  for _, value in ipairs({ 0.1, 2 ^ 53 - 1, -math.huge, "two\nlines\0", "", false }) do
    assert.equal(value, dist.broadcast(select(rank == 0 and 1 or 2, value, nil)))
  end
  assert.equal("r" .. size - 1, dist.all_gather("r" .. rank)[size])
  assert.equal(rank, dist.local_rank())
  dist.barrier()
end)

case("collectives run on every call of a compiled function", function(device)
  local total = ty.zeros({ 6, 4 }, { device = device })
  local step = ty.compile(function(x)
    total:add_(dist.all_reduce(x * 2))
    return dist.all_gather(dist.reduce_scatter(total + 1, "avg")) * 3
  end)
  for call = 1, 3 do
    local got = step(values_of(dist.rank(), "float32", device))
    expect.close((combined("sum", "float32") * 2 * call + 1) * 3, got)
  end
end)

case("ranks that disagree get an error, and can go on", function(device)
  local is_last, last = dist.rank() == dist.size() - 1, "but rank " .. dist.size() - 1
  if dist.size() > 1 then
    expect.error(function()
      dist.all_reduce(ty.ones({ is_last and 3 or 2 }, { device = device }))
    end, "rank 0 is at all_reduce (sum) of float32[2]", last, "float32[3]")
    expect.error(function()
      return is_last and dist.broadcast(1) or dist.barrier()
    end, "rank 0 is at a barrier", last .. " is at broadcast")
  end
  assert.equal(dist.size(), dist.all_reduce(ty.ones({}, { device = device })):item())
end)

case("bad arguments are named", function()
  for wanted, call in pairs({
    ['op must be one of "sum"'] = { dist.all_reduce, ty.ones(2), "mean" },
    ["must be a float tensor"] = { dist.all_reduce, ty.ones(2):long(), "avg" },
    ["x must be a tensor or a number"] = { dist.all_reduce, "3" },
    ["src must be a number from 0 to"] = { dist.broadcast, ty.ones(2), dist.size() },
    ["a tensor, a number, a string or a boolean"] = { dist.all_gather, { 1 } },
    ["first size is a multiple of"] = { dist.reduce_scatter, ty.tensor(1) },
  }) do
    expect.error(function()
      call[1](unpack(call, 2))
    end, wanted)
  end
end)

return cases
