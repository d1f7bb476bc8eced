local check = require("tycho.check")
local Module = require("tycho.nn.module")
local tree = require("tycho.nn.tree")

---@class tycho.dist.DataParallelOptions
---@field bucket_cap_mb? number Mebibytes that are sent together. Default 25.
---@field exchange_dtype? "bfloat16"|"float16" Gradients travel in this dtype.
---@field broadcast_buffers? boolean Each exchange gives all ranks the buffers of rank 0. Default true.
---@field zero_unused? boolean A parameter that no rank used gets a gradient of zeros, not none.

---What `DataParallel` and `ShardedDataParallel` share.
---@class tycho.dist.Wrapper: tycho.nn.Module
---@field module any The model.
local Wrapper = Module:extend("Wrapper")
Wrapper._is_parallel = true

local wrapper = { Wrapper = Wrapper }

local SIGNATURE = "module * bucket_cap_mb? exchange_dtype? broadcast_buffers? zero_unused?"
local DEFAULTS = { bucket_cap_mb = 25, broadcast_buffers = true, zero_unused = false }

---@param name string Of a class.
---@return fun(...: any): table read Reads its constructor's arguments.
function wrapper.signature(name)
  return check.signature(name, SIGNATURE, DEFAULTS)
end

---@param name string
---@param options table
---@return table options
function wrapper.checked(name, options)
  check.range(name .. ": bucket_cap_mb", options.bucket_cap_mb, 0)
  check.one_of(name .. ": exchange_dtype", options.exchange_dtype or "float16", { "bfloat16", "float16" })
  check.type(name .. ": broadcast_buffers", options.broadcast_buffers, "boolean")
  check.type(name .. ": zero_unused", options.zero_unused, "boolean")
  return options
end

---@param self tycho.dist.Wrapper
---@param module any
function wrapper.hold(self, module)
  if tree.compiled_module(module) then
    check.fail("%s: wrap the model first, and compile the result", self.class_name)
  end
  local fits = Module.is_module(module) and not module:is_a(Wrapper)
  check.that(fits, self.class_name .. ": module", "a module other than a DataParallel", module)
  self.module, self.training = module, module.training
end

local count = 0

---A name for messages that tells this model from those wrapped before it.
---@param name string
---@return string
function wrapper.next_title(name)
  count = count + 1
  return count == 1 and name or name .. " no. " .. count
end

---@param ... any
---@return any ...
function Wrapper:forward(...)
  return self.module(...)
end

---The model's own, so that a checkpoint also loads without the wrapper.
---
---    local weights = wrapped:state_dict()
---@return table<string, tycho.Tensor>
function Wrapper:state_dict()
  return self.module:state_dict()
end

---@param ... any state_dict, strict
---@return { missing_keys: string[], unexpected_keys: string[] }
function Wrapper:load_state_dict(...)
  return self.module:load_state_dict(...)
end

return wrapper
