---Discrete Fourier transforms of any length, and the frequencies of their bins.
local native = require("tycho.native")

---@class tycho.fft
---@field [string] function
local fft = native.namespaces.fft

return fft
