---Keeps top-level locals alive from one input to the next, as true upvalues.
---
---An input is compiled inside a function that declares the earlier locals it names, and those are then joined
---to the real ones. After each statement come closures that capture whichever names turn out to be locals, so an
---error loses none that was declared before it.
local statements = require("tycho.repl.statements")

---@class tycho.repl.Scope
---@field private cells table<string, fun(): any> For each local, a function whose one upvalue it is.
local Scope = {}
Scope.__index = Scope

local KEYWORDS = {}
for word in
  ([[and break do else elseif end false for function goto if in local nil not or repeat return then true
  until while]]):gmatch("%a+")
do
  KEYWORDS[word] = true
end

---@param source string
---@return string[] words All that could be variables; those of strings and comments do no harm.
local function words_in(source)
  local seen, words = {}, {}
  for word in source:gmatch("[%a_\128-\255][%w_\128-\255]*") do
    if not seen[word] and not KEYWORDS[word] then
      seen[word], words[#words + 1] = true, word
    end
  end
  return words
end

---Every line keeps its number.
---@param source string
---@return string
local function with_captures(source)
  local parts, list = {}, statements.split(source)
  for i, statement in ipairs(list) do
    parts[#parts + 1] = i == #list and statement .. "\n" or statement
    if statement:find("%f[%w_]local%f[^%w_]") and load(statement .. "\ndo end") then -- nothing follows a `return`
      for _, word in ipairs(words_in(statement)) do
        parts[#parts + 1] = (" keep_local_(function() return %s end);"):format(word)
      end
    end
  end
  return table.concat(parts)
end

---@return tycho.repl.Scope
function Scope.new()
  return setmetatable({ cells = {} }, Scope)
end

---@private
---@param chunk function
function Scope:join(chunk)
  for i = 1, debug.getinfo(chunk, "u").nups do
    local cell = self.cells[debug.getupvalue(chunk, i)]
    if cell then
      debug.upvaluejoin(chunk, i, cell, 1)
    end
  end
end

---Compiles statements, as `load` does.
---@param source string
---@param name string
---@return function? chunk
---@return string? message
function Scope:load(source, name)
  local valid, message = load(source, name, "t")
  if not valid then
    return nil, message
  end
  local earlier = { "keep_local_" }
  for _, word in ipairs(words_in(source)) do
    earlier[#earlier + 1] = self.cells[word] and word or nil
  end
  local function wrap(body)
    return load(("local %s = ... return function(...) %s\nend"):format(table.concat(earlier, ", "), body), name)
  end
  local maker = wrap(with_captures(source))
  if not maker then -- a `goto` can jump over a local only to the very end
    maker, message = wrap(source)
  end
  if not maker then
    return nil, message
  end
  local chunk = maker(function(cell)
    local variable = debug.getupvalue(cell, 1)
    if variable then
      self.cells[variable] = cell
    end
  end)
  self:join(chunk)
  return chunk
end

---The globals, and the locals that hide them.
---@return table<string, any>
function Scope:variables()
  local variables = {}
  for name, value in pairs(_G) do
    variables[name] = value
  end
  for name, cell in pairs(self.cells) do
    variables[name] = cell()
  end
  return variables
end

return Scope
