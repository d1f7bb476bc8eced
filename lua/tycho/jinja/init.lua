---The part of Jinja that chat templates use, set up as transformers does. A template is parsed into nodes and
---interpreted over copies of its inputs; it never becomes Lua source.
local check = require("tycho.check")
if not pcall(require, "lpeg") then
  check.fail("chat templates need LPeg; install lua-lpeg, or the lpeg rock")
end
local globals = require("tycho.jinja.globals")
local inputs = require("tycho.jinja.inputs")
local limits = require("tycho.jinja.limits")
local parser = require("tycho.jinja.parser")
local printable = require("tycho.support.text").printable
local statements = require("tycho.jinja.statements")

local jinja = {}

local LONGEST_MESSAGE = 1000

-- A conversation renders one template again and again.
local latest = {}

---Gives the text of a template.
---@param source string
---@param variables table<string, any>
---@return string
function jinja.render(source, variables)
  local stage = "the chat template's input is refused"
  -- Compiled traces are no faster here, and their deep recursion crashes the LuaJIT of Debian 12.
  local was_compiling = jit.status()
  jit.off()
  local ok, result = pcall(function()
    limits.reset()
    local scope =
      { variables = inputs.convert(variables, "arguments").items, parent = { variables = globals } }
    stage = "the chat template fails at line %d"
    if latest.source ~= source then
      latest = { source = source, nodes = parser.parse(source) }
    end
    return statements.render(latest.nodes, scope)
  end)
  if was_compiling then
    jit.on()
  end
  if ok then
    return result
  elseif type(result) ~= "table" then
    error(result, 0)
  end
  local heading = result.refusal and "the chat template refuses these messages" or stage:format(limits.line)
  return check.fail("%s: %s", heading, printable((result.refusal or result.reason):sub(1, LONGEST_MESSAGE)))
end

return jinja
