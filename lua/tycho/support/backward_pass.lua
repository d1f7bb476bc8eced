---Lets a gradient hook leave work for the end of the `backward` call that runs it.
local errors = require("tycho.support.errors")

local backward_pass = {}

---A mode, which is set while forward mode runs a backward pass in order to differentiate it.
backward_pass.TRANSPOSED = "transposed"

---@alias tycho.BackwardEnding { finish: fun(), abandon: fun() }

---@type tycho.BackwardEnding[]?
local endings
local is_watched = false

---Must be called before the first pass that uses `at_end`; until then, passes cost nothing extra.
function backward_pass.watch()
  is_watched = true
end

---A table that stands for the running pass, if there is one. Objects may keep notes in it, under themselves.
---@return table?
function backward_pass.running()
  return endings
end

---Has `finish` called when the outermost running pass is over, and `abandon` if that or the pass has failed.
---@param finish fun()
---@param abandon fun()
---@return integer place 1 for the pass's first ending.
function backward_pass.at_end(finish, abandon)
  table.insert(assert(endings, "no backward pass is running"), { finish = finish, abandon = abandon })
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
    if ok then
      ok, caught = errors.catch(ending.finish)
    end
    if not ok then
      ending.abandon()
    end
  end
  errors.pass(ok, caught)
end

return backward_pass
