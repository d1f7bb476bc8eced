---The loop of `generate`. The prompt runs eagerly, whatever its length; each further token is one compiled step.
local check = require("tycho.check")
local Picker = require("tycho.models.generation.picker")
local Pool = require("tycho.models.generation.pool")
local Row = require("tycho.models.generation.row")
local Session = require("tycho.models.generation.session")
local evaluating = require("tycho.nn.evaluating")
local shards = require("tycho.support.shards")
local ty = require("tycho")

-- A GPU is given up to this many steps before their tokens are read, so that it seldom waits for the host.
local MOST_AHEAD = 8

---@class tycho.models.Generation
---@field options tycho.models.GenerateOptions
---@field session tycho.models.Session
---@field rows tycho.models.Row[]
---@field device string
---@field max_positions number
---@field filled integer The slots of the cache that are in use.
---@field count integer The tokens chosen so far for each row.
local Generation = {}
Generation.__index = Generation

---How many slots already hold what they should, short of the last, whose logits are needed.
local function common_start(held, wanted)
  local count = #wanted[1] - 1
  for row, ids in ipairs(wanted) do
    local same = 0
    while same < count and held[row][same + 1] == ids[same + 1] do
      same = same + 1
    end
    count = same
  end
  return count
end

---The ids that the model sees, padded on the left with zeros so that all rows end at the same slot.
---@return integer[][] padded
---@return integer[][] padding
function Generation:padded_rows()
  local longest, padded, padding = 0, {}, {}
  for _, row in ipairs(self.rows) do
    longest = math.max(longest, #row.ids - row.first + 1)
  end
  for i, row in ipairs(self.rows) do
    padded[i], padding[i] = {}, { longest - (#row.ids - row.first + 1) }
    for slot = 1, longest do
      padded[i][slot] = slot > padding[i][1] and row.ids[#row.ids - longest + slot] or 0
    end
  end
  return padded, padding
end

---Puts the rows into the cache, apart from what it holds already. A row that has outgrown the model's positions is
---cut to its last `kept` ids.
---@param kept number
---@param held? integer[][]
---@return tycho.Tensor logits
function Generation:prefill(kept, held)
  for _, row in ipairs(self.rows) do
    row.first = #row.ids - row.first >= self.max_positions and #row.ids - kept + 1 or row.first
  end
  local padded, padding = self:padded_rows()
  local known, long = held and common_start(held, padded) or 0, { dtype = "int64", device = self.device }
  if self.session.layers.padding then
    self.session.layers.padding:copy_(ty.tensor(padding, long))
  end
  self.filled = #padded[1]
  return self.session:prefill(
    ty.tensor(padded, long):narrow(2, known + 1, self.filled - known):clamp(1),
    known + 1
  )
end

---@param logits tycho.Tensor
---@return tycho.Tensor tokens
function Generation:pick(logits)
  local options, picker = self.options, self.session.picker
  if self.count == 0 or self.count == options.min_new_tokens then
    local banned = { unpack(options.suppressed) }
    for id in pairs(self.count < options.min_new_tokens and options.stop_ids or {}) do
      banned[#banned + 1] = id >= 1 and id <= logits:size(2) and id or nil
    end
    picker.module:ban(banned)
  end
  self.count = self.count + 1
  return (options.compile and picker.compiled or picker.module)(logits)
end

---Hands tokens [batch, steps] to the rows.
---@param tokens tycho.Tensor
---@return boolean goes_on
function Generation:deliver(tokens)
  local ids, goes_on = tokens:totable(), false
  for step = 1, #ids[1] do
    for i, row in ipairs(self.rows) do
      row:add(ids[i][step])
    end
  end
  for _, row in ipairs(self.rows) do
    goes_on = goes_on or not row.done
  end
  return goes_on and self.count < self.options.limit
end

---@return tycho.Tensor tokens [batch, steps]
function Generation:advance()
  local session, options, tokens = self.session, self.options, {}
  local ahead = self.device == "cpu" and 1 or math.min(MOST_AHEAD, math.ceil(self.count / 4))
  local steps = math.min(ahead, options.limit - self.count, self.max_positions - self.filled)
  if steps == 0 then
    return self:pick(self:prefill(math.ceil(self.max_positions / 2)))
  end
  self.filled = self.filled + steps
  session:reserve(self.filled)
  for i = 1, steps do
    local logits = session:decode(session.picker.module.tokens, options.compile)
    tokens[i] = self:pick(logits)
    if options.compile then -- no hook can have kept them, and the next step finds their memory in the cache
      logits:free()
    end
  end
  return ty.cat(tokens, 2)
end

---@param model tycho.models.Decoder
---@param options tycho.models.GenerateOptions
---@param rows tycho.models.Row[]
local function run(model, options, rows)
  local session = options.cache and Session.of(options.cache, model, #rows) or Pool.take(model, #rows)
  local self = setmetatable({ options = options, session = session, rows = rows, count = 0 }, Generation)
  self.device, self.max_positions = model:placement().device, model:body().max_positions or math.huge
  local held = session.ids
  session.user, session.ids = rows, nil -- an error would leave the cache half written

  local logits = self:prefill(self.max_positions, held)
  session.picker = Picker.reuse(session.picker, options, logits)
  session.picker.module:start(options.prompts)
  local tokens = self:pick(logits)
  while self:deliver(tokens) do
    if session.user ~= rows then
      check.fail("generate: another call has taken this cache; give each conversation its own")
    end
    tokens = self:advance()
  end

  if not options.cache then
    table.insert(model.sessions.idle, session)
  elseif session.user == rows then
    session.ids = self:padded_rows()
    for _, ids in ipairs(session.ids) do
      ids[#ids] = nil -- the last token was never fed back
    end
  end
end

---@param model tycho.models.Decoder
---@param options tycho.models.GenerateOptions
---@return integer[]|integer[][]
return function(model, options)
  local rows, results = {}, {}
  for i = 1, #options.prompts do
    rows[i] = Row.new(options, i)
    results[i] = rows[i].fresh
  end
  if options.limit > 0 then
    local has_hooks = false -- which a replay would not call
    for _, module in ipairs(model:modules()) do
      has_hooks = has_hooks or rawget(module, "_hooks") ~= nil
    end
    -- Ranks with a sharded model would have to take equally many compiled steps.
    options.compile = options.compile or options.compile == nil and not (has_hooks or shards.any_in(model))
    evaluating(model, function(on_token)
      options.on_token = on_token
      ty.scope(false, ty.no_grad, run, model, options, rows)
    end, options.on_token)
  end
  return options.is_batch and results or results[1]
end
