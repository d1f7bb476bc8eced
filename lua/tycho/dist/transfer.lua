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

local function start_on_device(collective, from, to)
  recording.outside(world.connect, to[1].device)
  in_flight[to] = from
  native.start_collectives(collective.kind, collective.op, collective.src, from, to)
  return function()
    native.wait_for_collectives(collective.kind, collective.op, collective.src, from, to)
    in_flight[to] = nil
  end
end

---@param collective tycho.dist.Collective
---@param from tycho.Tensor[] Dense, on the CPU or this rank's GPU.
---@param to tycho.Tensor[]
---@return fun() wait
function transfer.start(collective, from, to)
  local on_host, on_gpu, waits = { from = {}, to = {} }, { from = {}, to = {} }, {}
  for i, x in ipairs(to) do
    local group = x.device == "cpu" and on_host or on_gpu
    local is_complex = x:is_complex()
    table.insert(group.from, is_complex and ty.view_as_real(from[i]) or from[i])
    table.insert(group.to, is_complex and ty.view_as_real(x) or x)
  end
  for _, group in ipairs({ on_gpu, on_host }) do
    waits[#waits + 1] = group.to[1] and start_on_device(collective, group.from, group.to)
  end
  return function()
    for _, wait in ipairs(waits) do
      wait()
    end
  end
end

---`x` if it is dense, of `dtype` and lies in memory as `like` does; otherwise a copy that is.
---@param x tycho.Tensor
---@param like tycho.Tensor
---@param dtype? string Complex numbers keep their own.
---@return tycho.Tensor
function transfer.staged(x, like, dtype)
  local order, is_dense = native.dimension_order(x)
  dtype = not x:is_complex() and dtype or nil
  if is_dense and order == native.dimension_order(like) and (dtype or x.dtype) == x.dtype then
    return x
  end
  return ty.empty_like(like, { dtype = dtype or x.dtype, device = x.device }):copy_(x)
end

---An all-reduce or a broadcast of tensors, by way of their staged forms.
---@param collective tycho.dist.Collective
---@param tensors tycho.Tensor[]
---@param staged tycho.Tensor[]
---@return fun() finish Waits, and brings the results back to `tensors`.
function transfer.start_in_place(collective, tensors, staged)
  local wait = transfer.start(collective, staged, staged)
  return function()
    wait()
    for i, x in ipairs(tensors) do
      if not rawequal(x, staged[i]) then
        x:copy_(staged[i])
      end
    end
  end
end

return transfer
