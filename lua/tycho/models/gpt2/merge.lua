---Byte-pair encoding of one word: the best-ranked pair of neighbours is joined, again and again. The pairs wait in
---a heap, so that even a word of a million letters is quick.

local PLACES = 2 ^ 31 -- a heap's entry is rank * PLACES + the left part's place

local function push(heap, entry)
  local at = #heap + 1
  while at > 1 and heap[math.floor(at / 2)] > entry do
    heap[at], at = heap[math.floor(at / 2)], math.floor(at / 2)
  end
  heap[at] = entry
end

local function pop(heap)
  local least, at = heap[1], 1
  local last = table.remove(heap)
  local count = #heap
  while 2 * at <= count do
    local child = 2 * at < count and heap[2 * at + 1] < heap[2 * at] and 2 * at + 1 or 2 * at
    if heap[child] >= last then
      break
    end
    heap[at], at = heap[child], child
  end
  heap[at] = count > 0 and last or nil
  return least
end

---@param ranks table<string, integer> By "left right".
---@param parts (string|false)[] The word's letters. They are overwritten.
---@return string[] tokens
return function(ranks, parts)
  local heap, before, after = {}, {}, {}
  local function entry_at(place)
    local left, right = parts[place], parts[after[place]]
    local rank = left and right and ranks[left .. " " .. right]
    return rank and rank * PLACES + place
  end
  local function offer(place)
    local entry = entry_at(place)
    if entry then
      push(heap, entry)
    end
  end

  for place = 1, #parts do
    before[place], after[place] = place - 1, place + 1
    offer(place)
  end
  while heap[1] do
    local entry = pop(heap)
    local place = entry % PLACES
    if entry_at(place) == entry then -- or one of the two has been joined to another since
      local right = after[place]
      parts[place], parts[right] = parts[place] .. parts[right], false
      after[place], before[after[right]] = after[right], place
      offer(before[place])
      offer(place)
    end
  end

  local tokens = {}
  for _, part in ipairs(parts) do
    tokens[#tokens + 1] = part or nil
  end
  return tokens
end
