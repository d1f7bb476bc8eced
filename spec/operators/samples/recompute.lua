local T = require("spec.support.sample")
local ty = require("tycho")

-- The three rows only make sense together.
local checkpointed = {
  { T(3, 4) },
  call = function(x)
    return ty.utils.checkpoint(function(input)
      return input:sin() * input
    end, x)
  end,
  torch = "a.sin() * a",
}

return { tape_position = checkpointed, forget_saved = checkpointed, restore_saved = checkpointed }
