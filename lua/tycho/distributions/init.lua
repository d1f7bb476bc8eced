---Probability distributions over batches of parameters. Log-probabilities, entropies and divergences have gradients.
local distributions = { Distribution = require("tycho.distributions.distribution") }

for part in
  ("continuous gamma trials categorical multivariate_normal composite transforms divergences"):gmatch("%S+")
do
  for name, value in pairs(require("tycho.distributions." .. part)) do
    distributions[name] = value
  end
end

return distributions
