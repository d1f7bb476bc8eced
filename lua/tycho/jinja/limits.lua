---What a template may use. Every operation pays here before it works, so that no template runs long or grows large.
---A rendering never yields or calls its user, so one set of counters serves.
local limits = {
  SOURCE_BYTES = 2 ^ 20,
  line = 1, -- of the tag in hand, for messages
}

local STEPS, STEPS_PER_INPUT_BYTE = 1e7, 4
local TEXT_BYTES, MEMORY_BYTES, DEPTH = 2 ^ 26, 2 ^ 28, 500
local STEPS_BETWEEN_MEMORY_CHECKS, BYTES_COPIED_PER_STEP = 1e5, 32

local steps, allowed, next_check, heap_limit, depth = 0, STEPS, 0, math.huge, 0

---Ends the parsing or rendering. `tycho.jinja` turns this into the user's error.
---@param format string
---@param ... any
---@return any never
function limits.fail(format, ...)
  error({ reason = format:format(...) })
end

local function heap_bytes()
  return collectgarbage("count") * 1024
end

function limits.reset()
  steps, allowed, next_check, depth, limits.line = 0, STEPS, 0, 0, 1
  heap_limit = heap_bytes() + MEMORY_BYTES
end

---Longer inputs may take longer.
---@param bytes integer
function limits.allow_for_input(bytes)
  allowed = allowed + STEPS_PER_INPUT_BYTE * bytes
end

local function check_limits()
  if steps > allowed then
    limits.fail("it takes more than %.0f steps", allowed)
  elseif heap_bytes() > heap_limit and collectgarbage() and heap_bytes() > heap_limit - MEMORY_BYTES / 2 then
    limits.fail("it needs too much memory")
  end
  next_check = steps + STEPS_BETWEEN_MEMORY_CHECKS
end

---@param count number A step is about the time that one name takes to look up.
function limits.spend(count)
  steps = steps + count
  if steps > next_check then
    check_limits()
  end
end

---Pays for making, searching or comparing a text of that size.
---@param bytes number
function limits.spend_text(bytes)
  if bytes > TEXT_BYTES then
    limits.fail("it makes a text of more than %d MiB", TEXT_BYTES / 2 ^ 20)
  end
  limits.spend(1 + bytes / BYTES_COPIED_PER_STEP)
end

---Joins texts, within the limits.
---@param pieces string[]
---@param separator? string
---@return string
function limits.join(pieces, separator)
  local bytes = separator and #separator * #pieces or 0
  for _, piece in ipairs(pieces) do
    bytes = bytes + #piece
  end
  limits.spend(#pieces)
  limits.spend_text(bytes)
  return table.concat(pieces, separator)
end

---Goes one level into an expression, a block or a value.
function limits.enter()
  depth = depth + 1
  if depth > DEPTH then
    limits.fail("it nests or recurses more than %d levels deep, or a table holds itself", DEPTH)
  end
  limits.spend(1)
end

---Comes back out, passing a result along.
---@generic T
---@param result? T
---@return T
function limits.leave(result)
  depth = depth - 1
  return result
end

return limits
