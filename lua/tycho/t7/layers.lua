---Modules for what Torch7's layers do and Tycho's own do not: lists as inputs, and guessing at a batch.
local check = require("tycho.check")
local nn = require("tycho.nn")
local ty = require("tycho")

local layers = {}

local Lambda = nn.Module:extend("Lambda")

function Lambda:init(class_name, fn)
  rawset(self, "class_name", class_name)
  self.fn = fn
end

function Lambda:forward(x)
  return self.fn(x)
end

---A layer without parameters, which prints under Torch7's name.
---@type fun(class_name: string, fn: fun(x: any): any): tycho.nn.Module
layers.Lambda = Lambda

---Runs its one module on a batch, or on a lone sample of one or three dimensions as a batch of one.
layers.Unbatched = nn.ModuleList:extend("Unbatched")

function layers.Unbatched:forward(x)
  return x:dim() % 2 == 1 and self[1](x:unsqueeze(1)):squeeze(1) or self[1](x)
end

---The same for a PReLU. Torch7's last releases took three dimensions as a batch, and earlier ones as an image.
layers.PerChannel = layers.Unbatched:extend("Unbatched")

function layers.PerChannel:forward(x)
  local is_batch = x:dim() == 3 and x:size(2) == #self[1].weight
  return is_batch and self[1](x) or layers.Unbatched.forward(self, x)
end

---Gives each module the input, and returns the list of results.
layers.ConcatTable = nn.ModuleList:extend("ConcatTable")

function layers.ConcatTable:forward(x)
  local results = {}
  for i, branch in ipairs(self) do
    results[i] = branch(x)
  end
  return results
end

---Gives each module its own item of a list.
layers.ParallelTable = nn.ModuleList:extend("ParallelTable")

function layers.ParallelTable:forward(inputs)
  check.that(type(inputs) == "table", "the input", "a list", inputs)
  local results = {}
  for i, branch in ipairs(self) do
    results[i] = branch(inputs[i])
  end
  return results
end

---Gives module i slice i along `input_dim`, and joins the results along `dim`.
layers.Parallel = nn.Concat:extend("Parallel")

function layers.Parallel:forward(x)
  local results = {}
  for i = 1, x:size(self.input_dim) do
    results[i] = self[i](x:select(self.input_dim, i))
  end
  return ty.cat(results, self.dim)
end

---As nn.Concat, after centring smaller results in zeros.
layers.DepthConcat = nn.Concat:extend("DepthConcat")

function layers.DepthConcat:forward(x)
  local results, largest = layers.ConcatTable.forward(self, x), {}
  for _, result in ipairs(results) do
    for d, size in ipairs(result.shape) do
      largest[d] = math.max(largest[d] or 0, size)
    end
  end
  for i, result in ipairs(results) do
    local margins = {}
    for d = #largest, 1, -1 do
      local missing = d == self.dim and 0 or largest[d] - result:size(d)
      margins[#margins + 1], margins[#margins + 2] = math.floor(missing / 2), math.ceil(missing / 2)
    end
    results[i] = math.max(unpack(margins)) > 0 and nn.functional.pad(result, margins) or result
  end
  return ty.cat(results, self.dim)
end

---@class tycho.t7.GraphStep
---@field parents integer[] Earlier steps. The first step has none, and takes the graph's input.
---@field module? integer Its place in the graph's list.
---@field item? integer Picks from a list instead.

---An nngraph model: its modules, and `steps` in the order of running. The last step gives the result.
layers.Graph = nn.ModuleList:extend("Graph")

function layers.Graph:forward(x)
  local values = {}
  for i, step in ipairs(self.steps) do
    local inputs = { i == 1 and x or nil }
    for k, parent in ipairs(step.parents) do
      inputs[k] = values[parent]
    end
    values[i] = #inputs == 1 and inputs[1] or inputs
    if step.module then
      values[i] = self[step.module](values[i])
    elseif step.item then
      check.that(type(values[i]) == "table", "the input", "a list", values[i])
      values[i] = values[i][step.item]
    end
  end
  return values[#self.steps]
end

return layers
