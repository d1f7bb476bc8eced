-- Runs programs on several ranks of this machine, connected by shared memory and loopback alone.
local busted = require("busted")
local shell = require("spec.support.shell")

local launcher = {}

-- Where there is no /sys, as in a chroot, hwloc complains in the output that specs compare.
local MPIRUN = "HWLOC_HIDE_ERRORS=2 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 timeout -k 2 240 "
  .. "mpirun --allow-run-as-root --oversubscribe --bind-to none "
  .. "--mca plm isolated --mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none "
  .. "--mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1"

-- Reports a skip if there is no Open MPI or no plug-in.
function launcher.is_missing()
  local has_plugin = require("tycho.native").dist_report():find("^MPI\tOpen MPI")
  if not (has_plugin and shell.run("mpirun --version"):find("Open MPI")) then
    busted.pending("ty.dist: no Open MPI")
    return true
  end
end

-- The numbers of ranks to try. NCCL needs a GPU for each, and the emulator gives each process its own.
function launcher.sizes(device)
  return device == "cpu" and { 2, 3 }
    or os.getenv("TYCHO_EMULATED") and { 2 }
    or { math.min(#require("tycho").devices() - 1, 3) }
end

-- Returns what all ranks printed, and mpirun's status.
function launcher.run(ranks, command)
  return shell.run(("%s -n %d %s </dev/null"):format(MPIRUN, ranks, command))
end

function launcher.lua(ranks, source)
  local start = "local ty = require('tycho'); local dist = ty.dist; local rank = dist.rank()\n"
  return launcher.run(ranks, "luajit -e " .. shell.quote(start .. source))
end

-- Makes a spec of each case in `module`, a list of { title, function(device) }, or of those whose titles have `pattern`.
-- One job runs them all, since starting it takes longer than they do.
function launcher.cases(module, ranks, device, pattern)
  local command = ("luajit spec/dist/run_cases.lua %s %s %s"):format(
    module,
    device:match("%a+"),
    shell.quote(pattern or "")
  )
  local output
  for _, case in ipairs(require(module)) do
    if case[1]:find(pattern or "") then
      busted.it(("%s, on %d ranks"):format(case[1], ranks), function()
        output = output or launcher.run(ranks, command)
        assert(output:find(("passed: %s\n"):format(case[1]), 1, true), output)
      end)
    end
  end
end

return launcher
