---Linear algebra on matrices and batches of them: solves, factorisations, spectra, determinants and norms.
local native = require("tycho.native")

---@class tycho.linalg
---@field [string] function
local linalg = native.namespaces.linalg

return linalg
