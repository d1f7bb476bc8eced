-- What the cases that run on each rank share.
local ty = require("tycho")

local ranks = {}

-- A list for launcher.cases, a function that adds a case, and one that adds it both eager and compiled.
function ranks.cases()
  local cases = {}
  local function case(title, body)
    cases[#cases + 1] = { title, body }
  end
  local function eager_and_compiled(title, body)
    case(title, function(device)
      body(device, function(step)
        return step
      end)
    end)
    case(title .. ", compiled", function(device)
      body(device, ty.compile)
    end)
  end
  return cases, case, eager_and_compiled
end

-- A rank's part of a batch.
function ranks.share(x, rank)
  return x:chunk(ty.dist.size())[(rank or ty.dist.rank()) + 1]:clone()
end

return ranks
