---What the thread of a `ty.Worker` does.
local errors = require("tycho.support.errors")
local pack = require("tycho.support.pack")
local serializer = require("tycho.workers.serializer")
local ty = require("tycho")

local RESULTS = { owner = "ty.Worker", name = "results", modules_by_name = true }

local function outcome(ok, ...)
  return ok and pack(...) or { caught = ... }
end

---@param setup { fn: function, seed: integer }
---@return fun(job: string, tensors: tycho.Tensor[]): string, tycho.Tensor[]
return function(setup)
  ty.manual_seed(setup.seed)
  return function(job, tensors)
    local arguments = serializer.unpack(job, tensors)
    return serializer.pack(outcome(errors.catch(setup.fn, unpack(arguments, 1, arguments.n))), RESULTS)
  end
end
