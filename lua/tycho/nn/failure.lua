---Adds the failing layer to an error as it passes out through the modules that were running.
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local tree = require("tycho.nn.tree")

local failure = {}

-- The error on its way out, so that enclosing modules lengthen its path instead of adding their own.
local latest = setmetatable({}, { __mode = "v" })

local function start(module, message)
  local line, text = message:match("^([^\n]-:%d+: )(.*)$")
  if not line or line:find("tycho/nn/[%w_]+%.lua:") then
    line, text = check.user_line(), text or message
  end
  latest.line, latest.text, latest.layer, latest.title = line, text, module, module:title()
  return ("%sin %s: %s"):format(line, latest.title, text)
end

local function lengthen(module, message)
  for _, member in ipairs(tree.all(module)) do
    if rawequal(member.value, latest.layer) and member.path ~= "" then
      return ("%sin model%s (%s): %s"):format(latest.line, member.path, latest.title, latest.text)
    end
  end
  return message
end

---Raises an error again, naming the layer it came from.
---@param module tycho.nn.Module The module whose call failed.
---@param caught tycho.Caught
function failure.raise(module, caught)
  local message = caught.value
  if type(message) == "string" then
    caught.value = message == latest.message and lengthen(module, message) or start(module, message)
    latest.message = caught.value
  end
  errors.rethrow(caught)
end

return failure
