---Finds where top-level statements end, by asking Lua's own parser which starts of a source are whole.
local statements = {}

---Whether the source ends between two statements, and not inside a comment.
local function is_whole(source)
  return load(source) ~= nil and load(source .. " ?") == nil
end

---The places where a statement may start, each with its first token: after a semicolon, and at the lines that are
---indented no deeper than the first.
---@param source string
---@return fun(): integer?, string?
local function starts(source)
  local depth, ends =
    #(source:match("^%s*\n([ \t]*)%S") or source:match("^[ \t]*")), source:gmatch("([\n;])()")
  return function()
    for mark, at in ends do
      local indent, token = source:match("^([ \t]*)(%S[%w_-]*)", at)
      if token and not token:find("^%-%-") and (mark == ";" or #indent <= depth) then
        return at, token:match("^[%a_][%w_]*") or token:sub(1, 1)
      end
    end
  end
end

---Nothing else can follow a whole statement without being able to continue it.
local function is_word(token)
  return token:find("^[%a_]") and token ~= "and" and token ~= "or"
end

---Pieces that together are the source. Each is one or more statements, though the last may be invalid.
---@param source string
---@return string[]
function statements.split(source)
  local pieces, from = {}, 1
  for at, token in starts(source) do
    if is_word(token) and is_whole(source:sub(from, at - 1)) then
      pieces[#pieces + 1], from = source:sub(from, at - 1), at
    end
  end
  pieces[#pieces + 1] = source:sub(from)
  return pieces
end

---Makes statements that end in an expression return its values. Every line keeps its number.
---@param source string
---@return string
function statements.returning(source)
  local last = table.remove(statements.split(source))
  local found = load("return " .. last) and #source - #last + 1
  local is_valid = load(last)
  for at, token in starts(last) do
    local may_start = token == "(" or not is_valid
    if not found and may_start and load("return " .. last:sub(at)) and is_whole(last:sub(1, at - 1)) then
      found = #source - #last + at
    end
  end
  -- A tail call would leave errors without their line.
  local changed = found
    and ("%sreturn (function(...) return ... end)(%s\n)"):format(source:sub(1, found - 1), source:sub(found))
  return changed and load(changed) and changed or source
end

return statements
