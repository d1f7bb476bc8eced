local check = require("tycho.check")
local class = require("tycho.support.class")
local errors = require("tycho.support.errors")
local methods = require("tycho.support.methods")
local pack = require("tycho.support.pack")
local recording = require("tycho.recording")
local serializer = require("tycho.workers.serializer")
local threads = require("tycho.workers.threads")
local ty = require("tycho")

local ARGUMENTS = { owner = "worker:submit", name = "arguments", modules_by_name = true }
local WAIT_SECONDS = 0.1 -- short waits let Ctrl-C through

---A call that a worker is to make.
---@class tycho.Task
---@field package worker tycho.Worker
---@field package next? tycho.Task The one submitted after it, until it is done.
---@field package outcome? { n: integer?, caught: tycho.Caught? }
local Task = methods.of("task")
Task.__index = Task

---Runs a function or a model on a thread of its own, so that the caller's loop goes on meanwhile. The thread has
---its own Lua state, with a copy of the function and of the variables that it uses. Tensors share their memory.
---
---    local worker = ty.Worker(nn.Linear(4, 2))
---    local task = worker:submit(ty.randn(3, 4))
---    print(task:done(), task:wait())
---@class tycho.Worker
---@field private fn function|table
---@field private thread any Nil once it is closed.
---@field private oldest? tycho.Task Of those that are not done.
---@field private newest? tycho.Task
---@overload fun(fn: function|table): tycho.Worker
local Worker = class(nil, "worker")

local function start(fn)
  local seed = math.floor(ty.rand({ 1 }, { dtype = "float64" }):item() * 2 ^ 53)
  return threads.start(1, {
    value = { fn = fn, seed = seed },
    root = { owner = "ty.Worker", name = "worker" },
    runner = "tycho.workers.runner",
    uses_all_cores = true,
  })
end

local function finish_oldest(worker, outcome)
  local task = worker.oldest
  worker.oldest, worker.newest = task.next, task.next and worker.newest
  task.outcome, task.next = outcome, nil
end

local function fail_all(worker, why)
  while worker.oldest do
    finish_oldest(worker, { caught = { value = "ty.Worker: " .. why } })
  end
end

---Takes the results that are ready, after waiting up to `seconds` for the first.
local function collect(worker, seconds)
  if worker.thread and worker.thread:is_parents() then
    fail_all(worker, "the task was submitted before this process was forked, and belongs to the parent")
    worker.thread = start(worker.fn)
  end
  while worker.oldest and worker.thread:wait(seconds) do
    local ok, outcome = errors.catch(function()
      return serializer.unpack(worker.thread:take())
    end)
    finish_oldest(worker, ok and outcome or { caught = outcome })
    seconds = 0
  end
end

---@param fn function|table
function Worker:init(fn, ...)
  check.callable("ty.Worker: fn", fn)
  check.no_more("ty.Worker", ...)
  self.fn, self.thread = fn, start(fn)
end

---Queues a call with copies of these arguments, and returns at once. Calls run one at a time, in order. Leave the
---tensors among the arguments unchanged until the task is done.
---
---    local task = ty.Worker(function(x) return x * 2 end):submit(ty.ones(3))
---@param ... any
---@return tycho.Task
function Worker:submit(...)
  if recording.active() then
    check.fail(
      "worker:submit: a compiled function would not submit again when it is replayed; submit outside it"
    )
  elseif not self.thread then
    check.fail("worker:submit: the worker is closed")
  end
  collect(self, 0)
  self.thread:submit(serializer.pack(pack(...), ARGUMENTS))
  local task = setmetatable({ worker = self }, Task)
  if self.newest then
    self.newest.next = task
  end
  self.oldest, self.newest = self.oldest or task, task
  return task
end

---Ends the thread, as the collector also does. It waits for the running call, in which `ty.interrupted()` is then
---true. The tasks that were not done fail.
---
---    ty.Worker(function(x) return x * 2 end):close()
function Worker:close(...)
  check.no_more("close", ...)
  if self.thread then
    collect(self, 0)
    self.thread:stop()
    self.thread = nil
    fail_all(self, "the worker was closed before the task was done")
  end
end

---Whether the call has returned or failed. It never waits.
---@return boolean
function Task:done(...)
  check.no_more("done", ...)
  if not self.outcome then
    collect(self.worker, 0)
  end
  return self.outcome ~= nil
end

---Blocks until the call has ended, and gives its results or raises its error.
---@return any ...
function Task:wait(...)
  check.no_more("wait", ...)
  while not self.outcome do
    collect(self.worker, WAIT_SECONDS)
  end
  if self.outcome.caught then
    errors.rethrow(self.outcome.caught)
  end
  return unpack(self.outcome, 1, self.outcome.n)
end

---In nginx a plain yield would be resumed at once, before any other request.
local function default_pause()
  local ngx = package.loaded.ngx
  if ngx then
    ngx.sleep(0.001)
  else
    coroutine.yield()
  end
end

---As `wait`, but lets the host run meanwhile, by calling `pause(...)` for as long as the task is not done. By
---default that yields the coroutine or, in nginx, sleeps for a millisecond.
---@param pause? function
---@param ... any
---@return any ...
function Task:await(pause, ...)
  local running, is_main = coroutine.running()
  if pause then
    check.callable("task:await: pause", pause)
  elseif not running or is_main then
    check.fail("task:await: this is no coroutine, so it cannot yield; use task:wait() or task:done()")
  end
  pause = pause or default_pause --[[@as function]]
  while not self:done() do
    pause(...)
  end
  return self:wait()
end

return Worker
