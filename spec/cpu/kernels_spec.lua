-- The instruction set and the libraries are chosen once in a process, so each check gets a new one.
local shell = require("spec.support.shell")

local function doctor(settings)
  return (shell.run(settings .. [[ luajit -e 'print(require("tycho.native").cpu_report())']]))
end

local function passes(check, settings)
  local output, status = shell.run(("%s luajit spec/cpu/checks/%s.lua"):format(settings, check))
  assert.equal(0, status, output)
end

describe("the CPU's kernels", function()
  -- On Arm, the baseline runs the same vector code as NEON.
  for isa, threads in pairs(jit.arch == "arm64" and { neon = 3 } or { baseline = 2, avx2 = 3, avx512 = 5 }) do
    local settings = ("TYCHO_CPU_ISA=%s OMP_NUM_THREADS=%d"):format(isa, threads)
    local report = doctor(settings)
    local with_isa = report:find(isa .. " vectors", 1, true) and it or pending
    for _, check in ipairs({ "matmul", "loops", "rows", "lanes", "sequences" }) do
      with_isa(("compute %s with %s on %d threads"):format(check, isa, threads), function()
        passes(check, settings)
      end)
    end
    for _, extensions in ipairs({ "all", isa ~= "baseline" and "none" or nil }) do
      with_isa(
        ("multiply narrow numbers with %s and %s of its extensions"):format(isa, extensions),
        function()
          passes("narrow_matmuls", settings .. " TYCHO_CPU_EXTENSIONS=" .. extensions)
        end
      )
    end
    with_isa(("convolve with %s and without oneDNN"):format(isa), function()
      passes("convolutions", settings .. " TYCHO_ONEDNN=none")
    end)
    local with_onednn = report:find("\noneDNN\t") and with_isa or pending
    with_onednn(("convolve with %s and oneDNN"):format(isa), function()
      local output, status = shell.run(settings .. " DNNL_VERBOSE=1 luajit spec/cpu/checks/convolutions.lua")
      assert.equal(0, status, (output:gsub("%w+_verbose[^\n]*\n", "")))
      for _, direction in ipairs({ "forward_training", "backward_data", "backward_weights" }) do
        assert.is_truthy(output:find("exec,cpu,convolution,[^,]*," .. direction), direction)
      end
    end)
  end

  it("compute matmuls on one thread, and without extensions", function()
    passes("matmul", "OMP_NUM_THREADS=1 TYCHO_CPU_EXTENSIONS=none")
  end)

  it("say why a library named as oneDNN is not used, and convolve without it", function()
    assert.matches("!oneDNN\tnot used (/no/such.so", doctor("TYCHO_ONEDNN=/no/such.so"), 1, true)
    assert.matches("it has no dnnl_version", doctor("TYCHO_ONEDNN=libm.so.6"), 1, true)
    passes("convolutions", "TYCHO_ONEDNN=libm.so.6 OMP_NUM_THREADS=1")
  end)
end)
