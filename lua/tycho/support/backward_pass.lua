---Lets a gradient hook leave work for the end of the `backward` call that runs it.
local errors = require("tycho.support.errors")

local backward_pass = {}

---@alias tycho.BackwardEnding fun(succeeded: boolean)

---@type tycho.BackwardEnding[]?
local endings
local is_watched = false

---Must be called before the first pass that uses `at_end`; until then, passes cost nothing extra.
function backward_pass.watch()
  is_watched = true
end

---Has `ending` called when the outermost running pass is over, whether or not it failed.
---@param ending tycho.BackwardEnding
---@return integer place 1 for the pass's first ending.
function backward_pass.at_end(ending)
  table.insert(assert(endings, "no backward pass is running"), ending)
  return #endings
end

---@param backward function
---@param ... any
function backward_pass.run(backward, ...)
  if endings or not is_watched then
    backward(...)
    return
  end
  endings = {}
  local ok, caught = errors.catch(backward, ...)
  local due = endings
  endings = nil
  for _, ending in ipairs(due) do
    local ended, why = errors.catch(ending, ok)
    if ok then
      ok, caught = ended, why
    end
  end
  errors.pass(ok, caught)
end

return backward_pass
