---Rotary position embedding (Su et al., 2021), with the ways in which transformers stretches it to longer texts.
local check = require("tycho.check")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local settings = {
  rope_type = S.alias("type", S.one_of("default", "linear", "dynamic", "yarn", "longrope", "llama3")),
  rope_theta = S.positive(),
  factor = S.positive(),
  original_max_position_embeddings = S.count(),
  attention_factor = S.positive(),
  beta_fast = S.positive(32),
  beta_slow = S.positive(1),
  mscale = S.number(0),
  mscale_all_dim = S.number(0),
  truncate = S.flag(true),
  low_freq_factor = S.positive(),
  high_freq_factor = S.positive(),
  short_factor = S.list(S.positive()),
  long_factor = S.list(S.positive()),
  partial_rotary_factor = S.only(1),
  mrope_section = S.only(),
}

local required = {
  linear = { "factor" },
  dynamic = { "factor" },
  llama3 = { "factor", "low_freq_factor", "high_freq_factor" },
  longrope = { "short_factor", "long_factor" },
}

---Each takes the plain frequencies, and gives the scaled ones and any factor on the cosines and sines.
---@type table<string, fun(frequencies: tycho.Tensor, rope: table): tycho.Tensor, number?>
local scalings = {}

function scalings.linear(frequencies, rope)
  return frequencies / rope.factor
end

function scalings.llama3(frequencies, rope)
  local low, high = rope.low_freq_factor, rope.high_freq_factor
  check.that(high >= low, "high_freq_factor", "at least low_freq_factor", high)
  local turns = rope.original_max_position_embeddings / (2 * math.pi / frequencies)
  return (frequencies / rope.factor):lerp(frequencies, ((turns - low) / (high - low)):clamp(0, 1))
end

function scalings.yarn(frequencies, rope)
  local pairs_count = #frequencies
  local function pair_that_turns(times)
    return pairs_count
      * math.log(rope.original_max_position_embeddings / (times * 2 * math.pi))
      / math.log(rope.rope_theta)
  end
  local function magnitude(weight)
    return 1 + 0.1 * weight * math.log(math.max(rope.factor, 1))
  end
  local low, high = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
  low = math.max(rope.truncate and math.floor(low) or low, 0)
  high = math.min(rope.truncate and math.ceil(high) or high, 2 * pairs_count - 1)
  local ramp = ((ty.arange(0, pairs_count) - low) / (high == low and 0.001 or high - low)):clamp(0, 1)
  local has_both = rope.mscale > 0 and rope.mscale_all_dim > 0
  return frequencies:lerp(frequencies / rope.factor, ramp),
    rope.attention_factor
      or has_both and magnitude(rope.mscale) / magnitude(rope.mscale_all_dim)
      or magnitude(1)
end

---Two rows: for texts within the original length, and for longer ones.
function scalings.longrope(frequencies, rope)
  for _, name in ipairs(required.longrope) do
    check.that(#rope[name] == #frequencies, name, ("a list of %d numbers"):format(#frequencies), rope[name])
  end
  local growth = math.log(math.max(rope.factor, 1)) / math.log(rope.original_max_position_embeddings)
  return frequencies / ty.tensor({ rope.short_factor, rope.long_factor }),
    rope.attention_factor or math.sqrt(1 + growth)
end

-- Frequencies are kept in fixed point, because `model:to(dtype)` would round a floating-point buffer.
local ONE = 2 ^ 56

---@class tycho.models.Rotary: tycho.nn.Module
---@field frequencies tycho.Tensor
local Rotary = ty.nn.Module:extend("Rotary")

---The settings that a family with rotary embedding adds to its own.
Rotary.settings = {
  rope_theta = S.positive(),
  rope_scaling = S.table(), -- up to transformers 4
  rope_parameters = S.table(),
  original_max_position_embeddings = S.count(),
  partial_rotary_factor = S.only(1),
  rope_interleaved = S.only(false),
}

---@param width integer Of a head.
---@param config table
---@param parameters? table In place of the configuration's own.
---@param theta? number If the parameters have none.
function Rotary:init(width, config, parameters, theta)
  check.that(width % 2 == 0 and width <= 4096, "the width of a head", "even, and at most 4096", width)
  parameters = parameters
    or next(config.rope_scaling or {}) and config.rope_scaling
    or config.rope_parameters
    or {}
  local by_layer = parameters.full_attention or parameters.sliding_attention
  check.that(not by_layer, "rope_parameters", "the same for all layers of this family", parameters)
  local rope = S.read(settings, parameters, "the rotary setting ")
  for _, name in ipairs(required[rope.rope_type] or {}) do
    check.that(rope[name], "the rotary setting " .. name, "given for " .. rope.rope_type, nil)
  end
  local longest = config.max_position_embeddings
  rope.rope_theta = rope.rope_theta or theta or config.rope_theta or 10000
  rope.original_max_position_embeddings = config.original_max_position_embeddings
    or rope.original_max_position_embeddings
    or longest
  rope.factor = rope.factor or longest / rope.original_max_position_embeddings

  -- Rounded to float32 at the same steps as in training, since far positions magnify the last bit.
  local exponents = ty.arange(0, width, 2):float() / width
  local frequencies, magnitude = (rope.rope_theta ^ exponents:double()):float():reciprocal(), nil
  if scalings[rope.rope_type] then
    frequencies, magnitude = scalings[rope.rope_type](frequencies, rope)
  end
  check.that(
    frequencies:lt(100):all():item() == true,
    "each rotary frequency",
    "below 100",
    frequencies:max():item()
  )
  self.rope = rope
  self.kind, self.factor, self.magnitude = rope.rope_type, rope.factor, magnitude or 1
  self.trained_length = self.kind == "dynamic" and longest or rope.original_max_position_embeddings
  self:register_buffer("frequencies", (frequencies * ONE):long(), false)
end

---@private
---@param positions tycho.Tensor
---@return tycho.Tensor
function Rotary:frequencies_at(positions)
  local frequencies = self.frequencies:float() / ONE
  if self.kind == "longrope" then
    return ty.where(positions:max():gt(self.trained_length), frequencies[2], frequencies[1])
  elseif self.kind == "dynamic" then
    local stretch = 1 + self.factor * (positions:max() / self.trained_length - 1):clamp(0)
    return frequencies
      / stretch ^ (ty.arange(0, #frequencies, { device = frequencies.device }) / (#frequencies - 1))
  end
  return frequencies
end

---Makes a function that turns queries or keys [batch, length, heads, width] by their positions.
---@param context tycho.models.Context
---@param dtype string
---@return fun(x: tycho.Tensor): tycho.Tensor
function Rotary:forward(context, dtype)
  local positions = context.position_ids or context:places()
  local angles = (positions - 1):reshape(#positions, -1, 1, 1, 1) * self:frequencies_at(positions)
  local signs = ty.range(-1, 1, 2, { device = angles.device }):unsqueeze(2)
  local cos, sin =
    (angles:cos() * self.magnitude):to(dtype), (angles:sin() * self.magnitude * signs):to(dtype)
  return function(x)
    local halves = x:unflatten(4, { 2, -1 })
    return (halves * cos + halves:flip(4) * sin):flatten(4)
  end
end

return Rotary
