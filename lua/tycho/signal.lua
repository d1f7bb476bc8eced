---Signal processing: `windows` has the windows for spectral analysis and filter design.
local native = require("tycho.native")

---@class tycho.signal
---@field windows table<string, function>
local signal = native.namespaces.signal

return signal
