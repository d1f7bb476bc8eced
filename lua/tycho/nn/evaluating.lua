---Runs inference on a model that may be in training, in whole or in part.
local errors = require("tycho.support.errors")

---Calls `fn` with the model in evaluation mode, and gives each module its own mode back. `fn` gets a stand-in for the
---user's `callback`, during which the modes are back too: it may yield, and need never return.
---@param model tycho.nn.Module
---@param fn fun(callback?: function): ...
---@param callback? function
---@return any ...
return function(model, fn, callback)
  local modules, training = model:modules(), {}
  local function enter(...)
    for _, module in ipairs(modules) do
      if module.training then
        training[#training + 1], module.training = module, false
      end
    end
    return ...
  end
  local function leave(...)
    for i = #training, 1, -1 do
      training[i].training, training[i] = true, nil
    end
    return ...
  end
  enter()
  return errors.pass(leave(errors.catch(fn, callback and function(...)
    return enter(callback(leave(...)))
  end)))
end
