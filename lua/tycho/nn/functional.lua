---Layers as functions: the functional rows of the operator table.
---@class tycho.nn.functional
---@field [string] function
local functional = require("tycho.native").functional

return functional
