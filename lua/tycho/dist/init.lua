---One script on many processes, each with a GPU or some cores: `mpirun -n 8 luajit train.lua`. Every rank must
---make the same calls in the same order; ranks that do not get an error. Ranks count from 0.
local check = require("tycho.check")
local native = require("tycho.native")
local recording = require("tycho.recording")
local transfer = require("tycho.dist.transfer")
local ty = require("tycho")
local world = require("tycho.dist.world")

---`ty.dist(x, other, p)` is the operator `x:dist(other, p)`.
---
---    ty.dist(ty.ones(3), ty.zeros(3))
---@class tycho.dist
---@overload fun(x: tycho.Tensor, other: tycho.Tensor, p?: number): tycho.Tensor
local dist = {
  DataParallel = require("tycho.dist.data_parallel"),
  ShardedDataParallel = require("tycho.dist.sharded_data_parallel"),
}
setmetatable(dist, {
  __call = function(self, x, ...) -- luacheck: no unused
    return native.operators.dist(x, ...)
  end,
})

---Joins the job, and makes "cuda" mean the GPU of this rank. Without a launcher, the job is this process alone.
---Call it before making devices, loaders and logs; the other functions here call it if nothing has.
---
---    ty.dist.init()
function dist.init(...)
  check.no_more("ty.dist.init", ...)
  world.join()
end

---Whether `init` has run.
---
---    ty.dist.is_initialized()
---@return boolean
function dist.is_initialized()
  return world.is_initialized
end

---This process's number, from 0.
---
---    ty.manual_seed(ty.dist.rank())
---@return integer
function dist.rank(...)
  check.no_more("ty.dist.rank", ...)
  world.join()
  return world.rank
end

---How many processes the job has.
---
---    local total_batch = 32 * ty.dist.size()
---@return integer
function dist.size(...)
  check.no_more("ty.dist.size", ...)
  world.join()
  return world.size
end

---This process's number among those on its machine, from 0.
---
---    local is_first_here = ty.dist.local_rank() == 0
---@return integer
function dist.local_rank(...)
  check.no_more("ty.dist.local_rank", ...)
  world.join()
  return world.local_rank
end

---Prints on rank 0, and does nothing on the others.
---
---    ty.dist.print("epoch", 3)
---@param ... any
function dist.print(...)
  if dist.rank() == 0 then
    print(...)
    io.stdout:flush()
  end
end

local function refuse_recording(what)
  if recording.active() then
    check.fail("ty.dist: %s cannot be inside a compiled function, whose Lua runs only once", what)
  end
end

---Returns when every rank has finished its queued work and has come here.
---
---    ty.dist.barrier()
function dist.barrier(...)
  check.no_more("ty.dist.barrier", ...)
  refuse_recording("a barrier")
  world.join()
  ty.synchronize()
  world.exchange("a barrier")
end

---Every rank's number, string, boolean or nil.
---@return table
local function gather_values(activity, value)
  local kind = type(value)
  local is_plain = kind == "number" or kind == "string" or kind == "boolean" or kind == "nil"
  check.that(is_plain, "ty.dist: the value", "a tensor, a number, a string or a boolean", value)
  refuse_recording(activity)
  local own, values = kind == "number" and ("%a"):format(value) or tostring(value), {}
  for i, text in ipairs(world.exchange(activity, kind .. " " .. own)) do
    kind, text = text:match("^(%a+) (.*)$")
    if kind == "boolean" then
      values[i] = text == "true"
    else
      values[i] = kind == "number" and tonumber(text) or kind == "string" and text or nil
    end
  end
  return values
end

local function agree(activity, x)
  world.agree(("%s of %s on %s"):format(activity, check.describe(x), x.device:match("%a+")))
end

local folds = {
  sum = function(a, b)
    return a + b
  end,
  product = function(a, b)
    return a * b
  end,
  max = function(a, b)
    return (a > b or a ~= a) and a or b
  end,
  min = function(a, b)
    return (a < b or a ~= a) and a or b
  end,
}

local function reduce_values(value, op)
  local kind = type(value)
  local fits = kind == "number" or kind == "boolean" and op ~= "avg"
  check.that(fits, "all_reduce: x", 'a tensor or a number, or a boolean unless op is "avg"', value)
  local values = gather_values(
    ("all_reduce (%s) of a %s"):format(op, kind),
    kind == "number" and value or value and 1 or 0
  )
  local result = values[1]
  for i = 2, #values do
    result = (folds[op] or folds.sum)(result, values[i])
  end
  if kind == "boolean" then
    return result > 0
  end
  return op == "avg" and result / #values or result
end

local function check_op(owner, x, op)
  check.one_of(owner .. ": op", op, { "sum", "avg", "product", "max", "min" })
  if check.is_tensor(x) and x:is_complex() then
    check.one_of(owner .. ": op for complex numbers", op, { "sum", "avg" })
  elseif op == "avg" and check.is_tensor(x) then
    check.that(x.dtype:find("float"), owner .. ": x", 'a float tensor when op is "avg"', x)
  end
end

local function row_major(x)
  return x:is_contiguous() and x or x:contiguous()
end

---Row-major, and in a dtype that both libraries can add.
local function as_addends(x)
  return row_major((x.dtype == "bool" or x.dtype == "int16") and x:to("int32") or x)
end

local read_all_reduce = check.signature("all_reduce", "x op?", { op = "sum" })

---Replaces `x` on every rank with its "sum", "avg", "product", "max" or "min" over all ranks, and returns it. A
---number or a boolean is not changed, only returned; the sum of booleans says whether any is true.
---
---    ty.dist.all_reduce(ty.ones(3), "avg")
---@generic T: tycho.Tensor|number|boolean
---@param x T
---@param op? "sum"|"avg"|"product"|"max"|"min"|{ op: string }
---@return T
function dist.all_reduce(x, op, ...)
  local args = read_all_reduce(x, op, ...)
  check_op("all_reduce", args.x, args.op)
  world.join()
  if not check.is_tensor(args.x) then
    return reduce_values(args.x, args.op)
  end
  agree(("all_reduce (%s)"):format(args.op), args.x)
  if world.is_launched then
    local own = args.x:detach()
    transfer.start_in_place({ kind = "all_reduce", op = args.op }, { own }, { as_addends(own) })()
  end
  return args.x
end

local read_broadcast = check.signature("broadcast", "x? src?", { src = 0 })

---Gives every rank the `x` of the rank `src`, and returns it. A tensor is overwritten in place. A number, a string
---or a boolean is only returned, and other ranks may pass nil for it.
---
---    local seed = ty.dist.broadcast(os.time())
---@generic T: tycho.Tensor|number|string|boolean
---@param x T?
---@param src? integer|{ src: integer } 0 by default.
---@return T
function dist.broadcast(x, src, ...)
  local args = read_broadcast(x, src, ...)
  check.natural("broadcast: src", args.src)
  check.range("broadcast: src", args.src, 0, dist.size() - 1)
  local activity = ("broadcast from rank %d"):format(args.src)
  if not check.is_tensor(args.x) then
    return gather_values(activity .. " of a Lua value", args.x)[args.src + 1]
  end
  agree(activity, args.x)
  if world.is_launched then
    local own = args.x:detach()
    transfer.start_in_place({ kind = "broadcast", src = args.src }, { own }, { row_major(own) })()
  end
  return args.x
end

---All ranks' tensors, which must have one shape, joined along the first dimension in the order of the ranks. Numbers,
---strings and booleans come as a list.
---
---    ty.dist.all_gather(ty.ones(3))
---@param x tycho.Tensor|number|string|boolean
---@return any
function dist.all_gather(x, ...)
  check.no_more("all_gather", ...)
  world.join()
  if not check.is_tensor(x) then
    check.that(x ~= nil, "all_gather: x", "a tensor, a number, a string or a boolean", x)
    return gather_values("all_gather of a Lua value", x)
  end
  ---@cast x tycho.Tensor
  agree("all_gather", x)
  local shape = x.shape
  shape[1] = (shape[1] or 1) * world.size
  local all = ty.empty(shape, { dtype = x.dtype, device = x.device })
  if not world.is_launched then
    return all:copy_(x:detach())
  end
  transfer.start({ kind = "all_gather" }, { x:detach():contiguous() }, { all })()
  return all
end

local read_reduce_scatter = check.signature("reduce_scatter", "x op?", { op = "sum" })

---This rank's share of what `all_reduce` would give: the first dimension is split evenly. `x` is not changed.
---
---    ty.dist.reduce_scatter(ty.ones(4 * ty.dist.size()))
---@param x tycho.Tensor
---@param op? "sum"|"avg"|"product"|"max"|"min"|{ op: string }
---@return tycho.Tensor
function dist.reduce_scatter(x, op, ...)
  local args = read_reduce_scatter(x, op, ...)
  local fits = check.is_tensor(args.x) and args.x:dim() > 0 and #args.x % dist.size() == 0
  check.that(
    fits,
    "reduce_scatter: x",
    ("a tensor whose first size is a multiple of %d"):format(dist.size()),
    args.x
  )
  check_op("reduce_scatter", args.x, args.op)
  agree(("reduce_scatter (%s)"):format(args.op), args.x)
  local own, shape = as_addends(args.x:detach()), args.x.shape
  shape[1] = shape[1] / world.size
  local share = ty.empty(shape, { dtype = own.dtype, device = own.device })
  if world.is_launched then
    transfer.start(
      { kind = "reduce_scatter", op = args.op },
      { args.op == "avg" and own:clone() or own },
      { share }
    )()
  else
    share:copy_(own)
  end
  return share:to(args.x.dtype)
end

return dist
