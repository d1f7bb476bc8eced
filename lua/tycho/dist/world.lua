---The ranks of a job, and the short messages with which they check that they are all doing the same thing.
local check = require("tycho.check")
local native = require("tycho.native")
local recording = require("tycho.recording")

local world = { rank = 0, size = 1, local_rank = 0, is_initialized = false, is_launched = false }

---Why the ranks can exchange no more, once some have started collectives that others never will.
---@type string?
local broken_by

---In the running backward pass. Buckets leave without a check, so a collective among them must check its place.
world.buckets_sent = 0

---The activity of a rank that wants sharded weights. It never puts the ranks out of step: all answer through `serve`, and
---the others then say again what they are doing.
world.REQUEST = "a request for sharded weights, which all ranks must make, or wait for at a dist.barrier()"

-- Those of `run_on_first`. Ranks that are waiting elsewhere pass over the second.
local AWAITING, FINISHED = "a wait for rank 0 to save a sharded model", "the end of saving a sharded model"

---@type fun(requests: string[], own?: string)
world.serve = nil

local function number_in(variable)
  return tonumber(os.getenv(variable) or "")
end

---A Slurm step of one task does not count: it is usually a shell, in which MPI would fail to start.
---@return number? size Nothing without a launcher.
local function launched_size()
  local step = number_in("SLURM_STEP_NUM_TASKS")
  if os.getenv("OMPI_COMM_WORLD_SIZE") then
    return number_in("OMPI_COMM_WORLD_SIZE")
  end
  local size = number_in("PMI_SIZE") or step or os.getenv("PMIX_RANK") and 1
  return not (step and size == 1) and size or nil
end

---Launchers for PyTorch, such as torchrun, set these variables but do not connect their processes by MPI.
local function refuse_other_launchers(connected)
  local size = (os.getenv("RANK") or os.getenv("LOCAL_RANK")) and number_in("WORLD_SIZE")
    or number_in("LOCAL_WORLD_SIZE")
    or 1
  if size > connected then
    check.fail(
      "ty.dist: this is one of %d processes of torchrun or its like, which cannot connect them for Tycho; start "
        .. "them with `mpirun -n %d` or `srun --mpi=pmix`, or unset WORLD_SIZE and LOCAL_WORLD_SIZE to run alone",
      size,
      size
    )
  end
end

---Gives every rank a list of all ranks' payloads, or fails on every rank unless all give the same `activity`.
---@param activity string One line.
---@param payload? string
---@return string[]
function world.exchange(activity, payload)
  if broken_by then
    check.fail("ty.dist: the ranks cannot go on together after %s; restart from a checkpoint", broken_by)
  elseif not world.is_launched then
    return { payload or "" }
  end
  local messages, activities, requests = native.exchange_messages(activity .. "\n" .. (payload or "")), {}, {}
  for i, message in ipairs(messages) do
    activities[i], messages[i] = message:match("^([^\n]*)\n(.*)$")
    requests[#requests + 1] = activities[i] == world.REQUEST and messages[i] or nil
  end
  if requests[1] then
    local is_own = activity == world.REQUEST
    world.serve(requests, is_own and payload or nil)
    return is_own and requests or world.exchange(activity, payload)
  elseif activities[1] == FINISHED then
    return (activity == FINISHED or activity == AWAITING) and messages or world.exchange(activity, payload)
  end
  for i = 2, #activities do
    if activities[i] ~= activities[1] then
      check.fail(
        "ty.dist: the ranks are out of step: rank 0 is at %s, but rank %d is at %s",
        activities[1],
        i - 1,
        activities[i]
      )
    end
  end
  return messages
end

---Calls `fn` on rank 0. The other ranks may call this too, and then wait for its outcome, or may wait anywhere else.
---@param fn function
---@param ... any
function world.run_on_first(fn, ...)
  local ok, reason = true, nil
  if world.rank == 0 then
    ok, reason = pcall(fn, ...)
  end
  local outcome =
    world.exchange(world.rank == 0 and FINISHED or AWAITING, not ok and tostring(reason) or nil)[1]
  if outcome ~= "" then
    error(outcome, 0)
  end
end

---Ends this rank's exchanges, since it may have started or recorded collectives that the others never will.
---@param cause string
function world.abandon(cause)
  if world.size > 1 then
    broken_by = broken_by or cause
    native.abandon_collectives()
  end
end

---Checks that all ranks are at the same activity: now and, in a compiled function, on every call.
---@param activity string
function world.agree(activity)
  activity = world.buckets_sent > 0
      and ("%s, after %d buckets of gradients"):format(activity, world.buckets_sent)
    or activity
  recording.forbid_eager()
  recording.on_each_call(function()
    world.exchange(activity)
  end)
end

local function first_line(path, pattern)
  local file = io.open(path)
  local line = file and file:read("*a"):match(pattern)
  if file then
    file:close()
  end
  return line or ""
end

---Ranks that may run on the same cores divide them, or their threads would spin against each other.
local function share_cores()
  local host = first_line("/proc/sys/kernel/hostname", "[^\n]*")
  local own, sharing = host .. first_line("/proc/self/status", "Cpus_allowed_list:[^\n]*"), 0
  for _, other in ipairs(world.exchange("init", own)) do
    sharing = sharing + (other == own and 1 or 0)
  end
  if sharing > 1 and not os.getenv("OMP_NUM_THREADS") then
    native.threads(math.max(math.floor(native.threads() / sharing), 1))
  end
end

---Joins the job, if a launcher started this process and it has not joined yet.
function world.join()
  local expected = not world.is_initialized and launched_size()
  if expected then
    local rank, size, local_rank, is_first = native.join_world()
    if size < expected then
      check.fail(
        "ty.dist: %d ranks were launched, but MPI connects only %d; use the mpirun of the MPI that Tycho was "
          .. "built with, or srun --mpi=pmix",
        expected,
        size
      )
    end
    world.rank, world.size, world.local_rank, world.is_launched = rank, size, local_rank, true
    if is_first then -- and not a loader's worker
      share_cores()
    end
  end
  if not world.is_initialized then
    refuse_other_launchers(world.size)
  end
  world.is_initialized = true
end

local connected = { cpu = true }

---Sets NCCL up for a GPU. A rank that cannot load it tells the others, which would wait for it for ever.
---@param device string
function world.connect(device)
  if connected[device] then
    return
  end
  local loaded, address = pcall(native.network_address, world.rank == 0)
  local answers = world.exchange("its first use of a GPU", (loaded and "+" or "-") .. address)
  for i, answer in ipairs(answers) do
    if answer:sub(1, 1) == "-" then
      check.fail("ty.dist: on rank %d: %s", i - 1, (answer:sub(2):gsub("^[^\n]-:%d+: ", "")))
    end
  end
  native.connect_device(device, answers[1]:sub(2))
  connected[device] = true
end

return world
