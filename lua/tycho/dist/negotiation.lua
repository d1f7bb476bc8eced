---Lets ranks that take different paths through a sharded model make the same collectives. Each says what it wants
---next, and all do the most urgent kind of work, for every weight that any of them named.
local check = require("tycho.check")
local recording = require("tycho.recording")
local world = require("tycho.dist.world")

local negotiation = {}

---@alias tycho.dist.Wish "gather"|"begin"|"reduce"|"end" Weights, the start of a backward pass, gradients, or its end.

local URGENCY = { gather = 4, begin = 3, reduce = 2, ["end"] = 1 }

---The numbers in all the texts, each once, rising.
---@param texts string[]
---@return integer[]
function negotiation.union(texts)
  local numbers, seen = {}, {}
  for i, text in ipairs(texts) do
    for word in (text ~= texts[i - 1] and text or ""):gmatch("%d+") do
      numbers[#numbers + 1], seen[word] = not seen[word] and tonumber(word) or nil, true
    end
  end
  table.sort(numbers)
  return numbers
end

local function decide(messages)
  local wishes, texts, chosen = {}, {}, 1
  for i, message in ipairs(messages) do
    wishes[i] = message:match("%a+")
    chosen = URGENCY[wishes[i]] > URGENCY[wishes[chosen]] and i or chosen
  end
  for i, message in ipairs(messages) do
    if wishes[i] == wishes[chosen] then
      texts[#texts + 1] = message:match(" .*")
    elseif wishes[chosen] == "begin" then
      check.fail(
        "ty.dist: the ranks are out of step: rank %d starts a backward pass, but rank %d is in one",
        chosen - 1,
        i - 1
      )
    end
  end
  return wishes[chosen], negotiation.union(texts)
end

---One round. In a compiled function it is held on each call, and must end as it did when that was recorded.
---@param wish tycho.dist.Wish
---@param numbers integer[]
---@return tycho.dist.Wish chosen
---@return integer[] numbers Of all who wished for that.
function negotiation.round(wish, numbers)
  local activity = recording.active() and "a compiled pass through a sharded model"
    or "the backward pass of a sharded model"
  local message, chosen, all, outcome = wish .. " " .. table.concat(numbers, " "), wish, numbers, nil
  recording.forbid_eager()
  recording.on_each_call(function()
    chosen, all = decide(world.exchange(activity, message))
    local now = chosen .. table.concat(all, " ")
    if now ~= (outcome or now) then
      world.abandon("a compiled step that no longer fitted")
      check.fail(
        "ShardedDataParallel: other ranks now use other parameters than when this step was compiled; pass "
          .. "{ zero_unused = true } if they run the same layers otherwise, or do not compile the step"
      )
    end
    outcome = now
  end)
  return chosen, all
end

return negotiation
