-- Makers of random calls, in the format of sample.lua. Sizes favour 1, primes and the neighbours of vector widths.
-- A call may be one that PyTorch refuses.
local T = require("spec.support.sample")

local random = math.random

local function pick(...)
  return (select(random(select("#", ...)), ...))
end

local function coin()
  return random(2) == 1
end

local function maybe(value)
  return coin() and value or nil
end

local function list(count, make, ...)
  local items = {}
  for i = 1, count do
    items[i] = make(...)
  end
  return items
end

local function join(...)
  local joined = {}
  for _, part in ipairs({ ... }) do
    for _, item in ipairs(part) do
      joined[#joined + 1] = item
    end
  end
  return joined
end

local function size()
  return pick(1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33)
end

-- Up to `budget` elements, with now and then one long dimension.
local function shape(rank, budget)
  local sizes, count = list(rank, size), 1
  if rank > 0 and random(3) == 1 then
    sizes[random(rank)] = pick(64, 127, 257, 1031, 4099)
  end
  for _, length in ipairs(sizes) do
    count = count * length
  end
  return count <= (budget or 1e5) and sizes or shape(rank, budget)
end

local function of(sizes)
  return T(unpack(sizes))
end

local function dim(rank)
  return random(rank) - pick(0, rank + 1)
end

local function dims(rank)
  local chosen = {}
  for d = 1, rank do
    chosen[#chosen + 1] = maybe(d)
  end
  return chosen[1] and chosen or { rank }
end

local function with(sizes, d, length)
  local changed = { unpack(sizes) }
  changed[d] = length
  return changed
end

-- A shape that broadcasts to `sizes`.
local function thinned(sizes)
  local thin = {}
  for d = pick(1, 1, random(#sizes + 1)), #sizes do
    thin[#thin + 1] = pick(sizes[d], sizes[d], 1)
  end
  return thin
end

local makers = {}

-- `make(name, sizes, rank)` gives a call of any of the named operators.
local function define(names, least_rank, most_rank, make)
  for name in names:gmatch("%S+") do
    makers[name] = function()
      local rank = random(least_rank, most_rank)
      return make(shape(rank), rank, name)
    end
  end
end

define("add mul maximum atan2 lt", 0, 5, function(s)
  return { of(thinned(s)), of(thinned(s)) }
end)
define("where", 1, 4, function(s)
  return { T.mask(unpack(thinned(s))), of(s), of(thinned(s)) }
end)
define("sum mean amax amin logsumexp var std", 1, 5, function(s, rank)
  return { of(s), dims(rank), keepdim = coin() }
end)
define("norm", 1, 4, function(s, rank)
  return { of(s), pick(1, 2, 3, math.huge), dims(rank), coin() }
end)
define("max min argmax argmin median", 1, 4, function(s, rank, name)
  return { of(s), dim(rank), coin(), distinct = name == "median" }
end)
define("cumsum softmax log_softmax", 1, 4, function(s, rank)
  return { of(s), dim(rank) }
end)
define("prod cumprod", 1, 4, function(s, rank)
  return { T.within(0.98, 1.02, unpack(s)), dim(rank) }
end)
define("sort", 1, 4, function(s, rank)
  return { of(s), dim = dim(rank), descending = coin(), stable = true }
end)
define("topk", 1, 3, function(s, rank)
  local d = random(rank)
  return { of(s), random(s[d]), d, coin(), distinct = true }
end)

define("flip", 1, 5, function(s, rank)
  return { of(s), dims(rank) }
end)
define("roll", 1, 4, function(s, rank)
  return { of(s), random(-40, 40), dim(rank) }
end)
define("tril triu", 2, 4, function(s)
  return { of(s), random(-9, 9) }
end)
define("diagonal", 2, 4, function(s, rank)
  return { of(s), random(-5, 5), dim(rank), dim(rank) }
end)
define("unfold", 1, 3, function(s, rank)
  return { of(s), dim(rank), random(4), random(4) }
end)
define("tile", 0, 3, function(s)
  return { of(s), list(random(3), random, 2) }
end)
define("repeat_interleave", 1, 3, function(s, rank)
  return { of(s), random(3), maybe(dim(rank)) }
end)
define("cat", 1, 4, function(s, rank)
  local d = random(rank)
  return { list(random(4), function()
    return of(with(s, d, random(0, 5)))
  end), d }
end)
define("stack", 0, 3, function(s, rank)
  return { list(random(4), of, s), dim(rank + 1) }
end)
define("chunk", 1, 3, function(s, rank)
  return { of(s), random(6), dim(rank) }
end)
define("pad", 3, 5, function(s, rank)
  local mode = pick("constant", "reflect", "replicate", "circular")
  return { of(s), list(2 * (rank - 2), random, mode == "constant" and -1 or 0, 2), mode }
end)

define("gather", 1, 4, function(s, rank)
  local d = random(rank)
  return { of(s), d, T.positions(s[d], unpack(with(s, d, random(6)))) }
end)
define("scatter_add", 1, 4, function(s, rank)
  local d = random(rank)
  local from = with(s, d, random(6))
  return { of(s), d, T.positions(s[d], unpack(from)), of(from) }
end)
define("index_select", 1, 4, function(s, rank)
  local d = random(rank)
  return { of(s), d, T.positions(s[d], random(9)) }
end)
define("index_add", 1, 4, function(s, rank)
  local d, count = random(rank), random(9)
  return { of(s), d, T.positions(s[d], count), of(with(s, d, count)) }
end)
define("embedding", 2, 2, function(s)
  return { T.positions(s[1], unpack(shape(random(0, 3), 300))), of(s), maybe(random(s[1])) }
end)

define("matmul", 3, 3, function(s)
  local batch = list(random(0, 2), random, 3)
  local a, b = join(thinned(batch), { s[1], s[2] }), join(thinned(batch), { s[2], s[3] })
  return { of(pick(a, a, a, { s[2] })), of(pick(b, b, b, { s[2] })) }
end)
define("linear", 3, 3, function(s)
  return { of(join(list(random(0, 2), random, 3), { s[1], s[2] })), T(s[3], s[2]), maybe(T(s[3])) }
end)
define("addmm", 3, 3, function(s)
  return {
    of(thinned({ s[1], s[3] })),
    T(s[1], s[2]),
    T(s[2], s[3]),
    beta = pick(0, 1, 0.5),
    alpha = pick(1, -2),
  }
end)
define("einsum", 0, 0, function()
  local length, terms, call, output = list(5, random, 5), {}, {}, ""
  for i = 1, random(3) do
    local labels = list(random(0, 3), random, 5)
    local sizes = {}
    terms[i] = ""
    for k, label in ipairs(labels) do
      local letter = ("ijklm"):sub(label, label)
      terms[i], sizes[k] = terms[i] .. letter, length[label]
      output = not output:find(letter) and coin() and pick(output .. letter, letter .. output) or output
    end
    call[i + 1] = of(sizes)
  end
  call[1] = table.concat(terms, ",") .. pick("->" .. output, "->" .. output, "")
  return call
end)

for rank = 1, 3 do
  local function image(channels)
    return of(join(pick({ 1 }, { 2 }, { 3 }, {}), { channels }, list(rank, random, ({ 40, 14, 7 })[rank])))
  end
  local function each(low, high)
    return list(rank, random, low, high)
  end
  define(("conv%dd conv_transpose%dd"):format(rank, rank), 0, 0, function(_, _, name)
    local groups, from, to = pick(1, 1, 1, 2, 8), pick(1, 1, 3, 8, 17), pick(1, 2, 8, 17)
    local transposed = name:find("transpose")
    local weight = transposed and { from * groups, to } or { to * groups, from }
    return {
      image(from * groups),
      of(join(weight, each(1, 3))),
      bias = maybe(T(to * groups)),
      stride = each(1, pick(1, 2, 3)),
      padding = each(0, 2),
      dilation = each(1, pick(1, 2)),
      output_padding = transposed and each(0, pick(0, 1)),
      groups = groups,
    }
  end)
  define(("max_pool%dd"):format(rank), 0, 0, function()
    local dilated = random(3) == 1 -- with padding too, a window could miss the input, which Tycho refuses
    return {
      image(size()),
      each(2, 4),
      each(1, 3),
      each(0, dilated and 0 or 1),
      each(1, dilated and 2 or 1),
      coin(),
      coin(),
    }
  end)
  define(("avg_pool%dd"):format(rank), 0, 0, function()
    return { image(size()), each(2, 4), each(1, 3), each(0, 1), coin(), coin() }
  end)
  define(("adaptive_avg_pool%dd adaptive_max_pool%dd"):format(rank, rank), 0, 0, function()
    return { image(size()), each(1, 6) }
  end)
end
define("interpolate", 1, 3, function(_, rank)
  local smooth = ({ "linear", pick("bilinear", "bicubic"), "trilinear" })[rank]
  local call =
    { of(join({ random(2), size() }, list(rank, random, 9))), mode = pick(smooth, smooth, "nearest", "area") }
  call.size = maybe(list(rank, random, 12))
  call.scale_factor = not call.size and list(rank, pick, 1.5, 2, 3) or nil
  call.align_corners = call.mode == smooth and coin() or nil
  return call
end)

define("layer_norm rms_norm", 2, 4, function(s, rank, name)
  local last = { unpack(s, random(2, rank)) }
  return {
    of(s),
    last,
    weight = maybe(of(last)),
    bias = name == "layer_norm" and maybe(of(last)) or nil,
    eps = 0.1,
  }
end)
define("group_norm", 3, 4, function(s)
  local groups = random(3)
  s[2] = groups * pick(2, 3, 8)
  return { of(s), groups, weight = T(s[2]), bias = T(s[2]), eps = 0.1 }
end)
define("batch_norm instance_norm", 3, 5, function(s)
  local mean, variance = T.constant(T(s[2])), T.constant(T.positive(s[2]))
  return { of(s), mean, variance, T(s[2]), T(s[2]), coin(), 0.2, 0.1 }
end)
define("cross_entropy nll_loss", 2, 4, function(s, _, name)
  local labels = T.positions(s[2], s[1], unpack(s, 3))
  return {
    of(s),
    labels,
    maybe(T.constant(T.positive(s[2]))),
    reduction = pick("mean", "sum", "none"),
    label_smoothing = name == "cross_entropy" and maybe(0.1) or nil,
  }
end)
define("mse_loss smooth_l1_loss binary_cross_entropy_with_logits", 0, 4, function(s)
  return { of(s), T.within(0, 1, unpack(s)), reduction = pick("mean", "sum", "none") }
end)
define("scaled_dot_product_attention", 0, 0, function()
  local batch, heads, sharing, width = random(2), random(3), pick(1, 1, 2), pick(3, 8, 16, 64)
  local queries, keys, causal = pick(1, 5, 16, 67), pick(1, 5, 16, 67), coin()
  local mask = join(thinned({ batch, heads * sharing }), { queries, keys })
  keys = causal and queries or keys
  return {
    T.within(-1, 1, batch, heads * sharing, queries, width),
    T(batch, heads, keys, width),
    T(batch, heads, keys, pick(width, width, 8)),
    attn_mask = not causal and pick(T.mask(unpack(mask)), of(mask), nil) or nil,
    is_causal = causal,
    enable_gqa = sharing > 1,
  }
end)

return makers
