---Adafactor. Parameters of one shape are stacked, so each mean and norm is one kernel for them all.
local check = require("tycho.check")
local Optimizer = require("tycho.optim.optimizer")
local rules = require("tycho.optim.rules")
local ty = require("tycho")

local function averaging(name)
  return {
    title = "adafactor_" .. name,
    writes = { name, "average" },
    reads = { "fresh" },
    body = (("$ = $ + correction * (fresh - $); average = $"):gsub("%$", name)),
  }
end

local averages =
  { row_var = averaging("row_var"), col_var = averaging("col_var"), variance = averaging("variance") }

---The root of the mean square of each slice.
local function sizes(stack)
  local count = stack:numel() / #stack
  return stack:view(#stack, count):norm(2, 2) / math.sqrt(count)
end

local function rule(options)
  local gather = {
    title = "adafactor_gather",
    writes = { "gradients", "weights" },
    reads = { "p" },
    body = rules.direction(options) .. "gradients = g; weights = p",
  }
  local body = rules.when(options.weight_decay ~= 0, "p = p * retention; ")
    .. "p = p - rate * max(weight_size, least_size) / max(update_size / d, 1) * update"
  return {
    state = {},
    staged_state = function(p)
      return p:dim() > 1 and { "row_var", "col_var" } or { "variance" }
    end,
    numbers = {
      lr = options.lr,
      beta2_decay = options.beta2_decay,
      least_size = options.eps[2],
      d = options.d,
      retention = 1 - options.lr * options.weight_decay,
    },
    tick = "rate = min(lr, 1 / sqrt(step)); correction = pow(step, beta2_decay)",
    stage = function(params, run)
      local p = params[1]
      local like = { dtype = p.dtype == "float64" and "float64" or "float32", device = p.device }
      local g, eps = ty.empty({ #params, unpack(p.shape) }, like), options.eps[1] or ty.finfo(like.dtype).eps
      local weights = ty.empty_like(g)
      run(gather, { gradients = g, weights = weights })
      local weight_size = sizes(weights)
      weights:free()
      local function average(name, fresh)
        local result = ty.empty_like(fresh)
        run(averages[name], { fresh = fresh, average = result })
        return result
      end
      local variance
      if p:dim() > 1 then
        local rows = average("row_var", g:norm(2, -1, true):square_():div_(p:size(-1)))
        local columns = average("col_var", g:norm(2, -2, true):square_():div_(p:size(-2)))
        variance = rows / rows:mean(-2, true):clamp_(eps) * columns
      else
        variance = average("variance", g:square())
      end
      local update = variance:clamp_(eps * eps):rsqrt_():mul_(g)
      return { update = update, update_size = sizes(update), weight_size = weight_size }
    end,
    reads = { "update", "update_size", "weight_size" },
    body = body,
    terms = table.concat({ gather.body, body, options.eps[1] or "" }, "|"),
  }
end

---Keeps a matrix's squared gradients as only the means of its rows and of its columns, and takes steps in proportion
---to the weights' size. `eps` is { the least root of a variance, the least size }; false is the dtype's spacing at 1.
---
---    local opt = optim.Adafactor(model:parameters(), { lr = 0.01 })
local Adafactor = Optimizer.define({
  name = "Adafactor",
  signature = "lr? beta2_decay? eps? d? weight_decay?",
  defaults = { lr = 1e-2, beta2_decay = -0.8, eps = { false, 1e-3 }, d = 1, weight_decay = 0 },
  checks = {
    beta2_decay = function(name, value)
      check.that(type(value) == "number" and value <= 0, name, "0 or less", value)
    end,
    eps = function(name, value)
      check.that(type(value) == "table" and table.maxn(value) == 2, name, "a list of two", value)
      check.range(name .. "[1]", value[1] or 0, 0)
      check.range(name .. "[2]", value[2], 0)
    end,
    d = function(name, value)
      check.range(name, value, 1)
    end,
  },
  check_parameter = function(name, p)
    check.that(not p:is_complex() and p:dim() < 8, name, "real, with at most 7 dimensions", p)
  end,
  state_shape = function(name, p)
    local shape = { unpack(p.shape) }
    local averaged = name == "row_var" and #shape or name == "col_var" and #shape - 1
    if averaged then
      shape[averaged] = 1
      return shape
    end
  end,
  rule = rule,
})

return Adafactor
