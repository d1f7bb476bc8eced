---Layers that only rearrange or pick from their input.
local check = require("tycho.check")
local layer = require("tycho.nn.stateless").layer
local Module = require("tycho.nn.module")
local ty = require("tycho")

local layers = {}

---Returns its inputs. It takes any arguments and ignores them, so that it can stand in for any layer.
---
---    nn.Identity()(ty.randn(2, 4))
---@class tycho.nn.Identity: tycho.nn.Module
local Identity = Module:extend("Identity")
layers.Identity = Identity

function Identity.init() end

---@param ... any
---@return any ...
function Identity.forward(_, ...)
  return ...
end

---Merges the dimensions from `start_dim` to `end_dim`, and so keeps the batch.
---
---    nn.Flatten()(ty.randn(8, 3, 4))
layers.Flatten = layer("Flatten", "start_dim? end_dim?", { start_dim = 2, end_dim = -1 }, function(self, x)
  return ty.flatten(x, self.start_dim, self.end_dim)
end)

---Splits `dim` into the sizes in the list `unflattened_size`.
---
---    nn.Unflatten(2, { 2, 2 })(ty.randn(2, 4))
layers.Unflatten = layer("Unflatten", "dim unflattened_size", {}, function(self, x)
  return ty.unflatten(x, self.dim, self.unflattened_size)
end)

---The positions `first` to `last` of `dim`, both included. Negative ones count from the end.
---
---    nn.Concat(2, nn.Slice(2, 1, 4), nn.Sequential(nn.Slice(2, 5), nn.ReLU()))
layers.Slice = layer("Slice", "dim first last?", { last = -1 }, function(self, x)
  check.tensor("the input", x)
  local size = x:size(self.dim)
  local first = self.first < 0 and size + self.first + 1 or self.first
  local last = self.last < 0 and size + self.last + 1 or self.last
  if first < 1 or last > size or first > last then
    check.fail(
      "input %s has no positions %d to %d in dimension %d",
      check.describe(x),
      self.first,
      self.last,
      self.dim
    )
  end
  return x:narrow(self.dim, first, last - first + 1)
end, function(args, owner)
  for _, key in ipairs({ "dim", "first", "last" }) do
    local value = args[key]
    local counts = type(value) == "number" and value % 1 == 0 and value ~= 0
    check.that(counts, owner .. ": " .. key, "counted from 1, or from -1 at the end", value)
  end
end)

local function padding(name, mode)
  return layer(name, "padding", {}, function(self, x)
    local width = self.padding
    return ty.pad(x, type(width) == "table" and width or { width, width, width, width }, mode)
  end, function(args, owner)
    local fits = type(args.padding) == "number" or type(args.padding) == "table" and #args.padding == 4
    check.that(fits, owner .. ": padding", "a number or { left, right, top, bottom }", args.padding)
  end)
end

---Surrounds images with zeros: one width, or { left, right, top, bottom }. `F.pad` has the other forms.
---
---    nn.ZeroPad2d(1)(ty.rand(1, 2, 2))
layers.ZeroPad2d = padding("ZeroPad2d", "constant")

---Surrounds images with their mirror image.
---
---    nn.ReflectionPad2d(1)(ty.rand(1, 2, 2))
layers.ReflectionPad2d = padding("ReflectionPad2d", "reflect")

---Surrounds images with copies of their edges.
---
---    nn.ReplicationPad2d(1)(ty.rand(1, 2, 2))
layers.ReplicationPad2d = padding("ReplicationPad2d", "replicate")

return layers
