---Special functions: those of the gamma function, the normal distribution and entropy, and Bessel's.
local native = require("tycho.native")

---@class tycho.special
---@field [string] function
local special = native.namespaces.special

-- These are in `ty` too, some under other names.
for names in
  ([[digamma erf erfc erfinv exp2 expm1 expit=sigmoid gammainc=igamma gammaincc=igammac gammaln=lgamma i0 log1p
  log_softmax logit logsumexp multigammaln=mvlgamma polygamma psi=digamma round sinc softmax xlogy]]):gmatch(
    "%S+"
  )
do
  special[names:match("^[^=]+")] = native.operators[names:match("[^=]+$")]
end

return special
