---The variable `loop`. Items are tested only when they are needed, since the body may change what the test reads.
local limits = require("tycho.jinja.limits")
local values = require("tycho.jinja.values")

---@class tycho.jinja.Loop
---@field position integer
---@field private candidates any[]
---@field private tested integer
---@field private accepted any[]
---@field private accepts? fun(item: any): boolean
---@field private latest? table The arguments of the last call of `changed`.
local Loop = { kind = "loop" }
Loop.__index = Loop

---@param candidates any[]
---@param accepts? fun(item: any): boolean
---@return tycho.jinja.Loop
function Loop.new(candidates, accepts)
  return setmetatable(
    { candidates = candidates, accepts = accepts, accepted = {}, tested = 0, position = 0 },
    Loop
  )
end

---@param position number
---@return any item Nil past the end.
function Loop:at(position)
  local accepted = self.accepted
  while #accepted < position and self.tested < #self.candidates do
    limits.spend(1)
    self.tested = self.tested + 1
    local item = self.candidates[self.tested]
    if not self.accepts or self.accepts(item) then
      accepted[#accepted + 1] = item
    end
  end
  return accepted[position]
end

---@param name any
---@return any
function Loop:field(name)
  local position = self.position
  if name == "index" or name == "index0" then
    return name == "index" and position or position - 1
  elseif name == "first" then
    return position == 1
  elseif name == "last" then
    return self:at(position + 1) == nil
  elseif name == "previtem" or name == "nextitem" then
    return self:at(position + (name == "nextitem" and 1 or -1))
  elseif name == "length" or name == "revindex" or name == "revindex0" then
    self:at(math.huge)
    return #self.accepted - (name == "length" and 0 or name == "revindex" and position - 1 or position)
  elseif name == "depth" or name == "depth0" then
    return name == "depth" and 1 or 0
  elseif name == "cycle" then
    return values.callable(function(choices)
      return choices[#choices > 0 and (position - 1) % #choices + 1 or limits.fail("cycle needs arguments")]
    end)
  elseif name == "changed" then
    return values.callable(function(arguments)
      local previous = self.latest
      self.latest = values.list(arguments)
      return not (previous and values.equal(previous, self.latest))
    end)
  end
end

return Loop
