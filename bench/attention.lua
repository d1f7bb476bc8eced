---Times attention alone, in compiled steps of several calls: `tool/run bench/attention.lua [DEVICE]`.
local timer = require("tycho.monitor.timer")
local ty = require("tycho")

local attention = ty.nn.functional.scaled_dot_product_attention
local device = arg[1] or ty.best_device()
local dtype = device == "cpu" and "float32" or "bfloat16"
local calls = device == "cpu" and 1 or 6

local function random(...)
  return ty.randn({ ... }, { device = device, dtype = dtype })
end

local function positions(count)
  return ty.range(1, count):long():to(device)
end

---The median of seven windows, for one call.
---@param fn fun(): tycho.Tensor
---@return number microseconds
local function measure(fn)
  local step, windows = ty.compile(fn), {}
  for i = 0, 7 do
    local start = timer.now()
    for _ = 1, calls * calls do
      step()
    end
    ty.synchronize(device)
    windows[i] = (timer.now() - start) / calls ^ 3 * 1e6
  end
  table.sort(windows)
  return windows[4]
end

---Each call waits for the one before, so that they cannot overlap.
---@param title string
---@param sizes integer[] Batch, heads, key heads, length and width.
---@param options table
local function train(title, sizes, options)
  local batch, heads, key_heads, length, width = unpack(sizes)
  local function side_by_side(count)
    return random(batch, length, count, width):transpose(2, 3)
  end
  local q, k, v = side_by_side(heads), side_by_side(key_heads), side_by_side(key_heads)
  options.enable_gqa = true
  local function chain(y)
    for _ = 1, calls do
      y = attention(y, k, v, options)
    end
    return y
  end
  local forward = measure(function()
    return chain(q)[{ 1, 1, 1 }]
  end)
  local both = measure(function()
    local leaf = q:detach():requires_grad_()
    return ty.grad(chain(leaf), { leaf }, q)[1][{ 1, 1, 1 }]
  end)
  print(("%-44s %9.1f µs forward, %9.1f with the gradients"):format(title, forward, both))
end

---@param width integer
---@param slots integer
---@param filled integer
local function decode(width, slots, filled)
  local caches, q, new = {}, random(1, 32, 1, width), random(1, 8, 1, width)
  local position = ty.tensor({ filled }, { dtype = "int64", device = device })
  for i = 1, calls do
    caches[i] = { random(1, 8, slots, width), random(1, 8, slots, width) }
  end
  local time = measure(function()
    local y = q
    for _, cache in ipairs(caches) do
      local k, v = cache[1]:index_copy_(3, position, new), cache[2]:index_copy_(3, position, new)
      y = attention(y, k, v, { last_key = position, enable_gqa = true })
    end
    return y
  end)
  print(("%-44s %9.1f µs"):format(("a token, width %d, %d of %d slots"):format(width, filled, slots), time))
end

train("GPT-2: 16 x 1,024, causal", { 16, 12, 12, 1024, 64 }, { is_causal = true })
train("Llama 1B: 4 x 512, causal, grouped", { 4, 32, 8, 512, 64 }, { is_causal = true })
train("Llama 8B: 2 x 2,048, causal, grouped", { 2, 32, 8, 2048, 128 }, { is_causal = true })
local window = { is_causal = true, first_key = positions(2048) - 511 }
train("Gemma 3 1B: 4 x 2,048, a window of 512", { 4, 4, 1, 2048, 256 }, window)
local padding = positions(128):le(positions(32):reshape(32, 1, 1, 1) * 2 + 64)
train(
  "BERT: 32 x 128, padding and dropout",
  { 32, 12, 12, 128, 64 },
  { attn_mask = padding, dropout_p = 0.1 }
)
train("ViT small: 128 x 197", { 128, 6, 6, 197, 64 }, {})
for _, cache in ipairs({ { 1024, 1024 }, { 32768, 1024 }, { 32768, 32768 } }) do
  decode(64, unpack(cache))
end
