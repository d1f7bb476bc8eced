---Starts collectives on tensors, and finishes them later. The ranks must have agreed on them first.
local native = require("tycho.native")
local recording = require("tycho.recording")
local ty = require("tycho")
local world = require("tycho.dist.world")

local transfer = {}

---@class tycho.dist.Collective
---@field kind "all_reduce"|"broadcast"|"all_gather"|"reduce_scatter"
---@field op? "sum"|"avg"|"product"|"max"|"min"
---@field src? integer

---What the libraries may still write to, even if an error has made the caller drop it.
local in_flight = {} -- luacheck: ignore 241

---@param collective tycho.dist.Collective
---@param from tycho.Tensor[] Dense, and on one device.
---@param to tycho.Tensor[]
---@return fun() wait
function transfer.start(collective, from, to)
  recording.outside(world.connect, to[1].device)
  in_flight[to] = from
  native.start_collectives(collective.kind, collective.op, collective.src, from, to)
  return function()
    native.wait_for_collectives(collective.kind, collective.op, collective.src, from, to)
    in_flight[to] = nil
  end
end

---`x` if it is dense, of `dtype` and lies in memory as `like` does; otherwise a copy that is.
---@param x tycho.Tensor
---@param like tycho.Tensor
---@param dtype? string
---@return tycho.Tensor
function transfer.staged(x, like, dtype)
  local order, is_dense = native.dimension_order(x)
  if is_dense and order == native.dimension_order(like) and (dtype or x.dtype) == x.dtype then
    return x
  end
  return ty.empty_like(like, { dtype = dtype or x.dtype, device = x.device }):copy_(x)
end

---An all-reduce or a broadcast of tensors on any devices, by way of their staged forms.
---@param collective tycho.dist.Collective
---@param tensors tycho.Tensor[]
---@param staged tycho.Tensor[]
---@return fun() finish Waits, and brings the results back to `tensors`.
function transfer.start_in_place(collective, tensors, staged)
  local on_host, on_gpu, waits = {}, {}, {}
  for _, x in ipairs(staged) do
    table.insert(x.device == "cpu" and on_host or on_gpu, x)
  end
  for _, group in ipairs({ on_gpu, on_host }) do
    waits[#waits + 1] = group[1] and transfer.start(collective, group, group)
  end
  return function()
    for _, wait in ipairs(waits) do
      wait()
    end
    for i, x in ipairs(tensors) do
      if not rawequal(x, staged[i]) then
        x:copy_(staged[i])
      end
    end
  end
end

return transfer
