-- compile_kernels.lua [--verbose] FILE...: see tool/compile-kernels. A file is a whole kernel, or names samples.
local ffi = require("ffi")
local shell = require("spec.support.shell")
require("tycho")

ffi.cdef([[
extern char ty_nvrtc_library[];
int ty_cuda_load(void *library);
const char *ty_error_message(void);
const char *ty_cuda_whole_source(const char *text, const char *function, const char *entry, int threads);
int nvrtcVersion(int *, int *);
int nvrtcCreateProgram(void **, const char *, const char *, int, void *, void *);
int nvrtcCompileProgram(void *, int, const char **);
int nvrtcGetProgramLogSize(void *, size_t *);
int nvrtcGetProgramLog(void *, char *);
int nvrtcDestroyProgram(void **);
]])

local maps = "/proc/self/maps"
local core = ffi.load(shell.read(maps):match("(/[^\n]*/libtycho)%.so") .. "_testing.so")
if core.ty_cuda_load(core.ty_nvrtc_library) ~= 0 then
  error(ffi.string(core.ty_error_message()), 0)
end
local nvrtc = ffi.load(shell.read(maps):match("(/[^\n]*/libnvrtc%.so[.%d]*)"))
local version = ffi.new("int[2]")
nvrtc.nvrtcVersion(version, version + 1)

---@param source string
---@param architecture integer
---@return boolean compiled
---@return string log
local function compile(source, architecture)
  local program, size = ffi.new("void *[1]"), ffi.new("size_t[1]")
  local flags = {
    "-arch=sm_" .. (architecture == 90 and "90a" or architecture),
    "--std=c++17",
    "-default-device",
    "--ptxas-options=-v",
  }
  flags[#flags + 1] = version[0] * 100 + version[1] >= 1204 and "--minimal" or nil
  assert(nvrtc.nvrtcCreateProgram(program, source, "kernel.cu", 0, nil, nil) == 0)
  local status = nvrtc.nvrtcCompileProgram(program[0], #flags, ffi.new("const char *[?]", #flags, flags))
  nvrtc.nvrtcGetProgramLogSize(program[0], size)
  local log = ffi.new("char[?]", size[0])
  nvrtc.nvrtcGetProgramLog(program[0], log)
  nvrtc.nvrtcDestroyProgram(program)
  return status == 0, ffi.string(log)
end

local verbose, count, failures = false, 0, 0

---Older GPUs take other paths through a kernel, which only have to compile.
---@param title string
---@param source string
---@param architecture integer
local function check(title, source, architecture)
  local began = os.clock()
  local compiled, log = compile(source, architecture)
  local spilled = architecture == 90 and tonumber(log:match("(%d+) bytes spill stores")) or 0
  count = count + 1
  if not compiled or spilled > 0 or log:find("wgmma.mma_async instructions are serialized", 1, true) then
    failures = failures + 1
    print(("FAILED %s for sm_%d\n%s"):format(title, architecture, log:sub(1, 3000)))
  elseif verbose then
    local registers = log:match("Used (%d+) registers")
    print(("%.1f s, %s registers: sm_%d, %s"):format(os.clock() - began, registers, architecture, title))
  end
end

---@param file string
---@param sample string As in "pool THREADS=256 DTYPE=TY_FLOAT32".
---@return string
local function source_of(file, sample)
  local text, name = {}, sample:match("%S+")
  for macro, value in sample:gmatch("([%w_]+)=(%S+)") do
    text[#text + 1] = macro ~= "THREADS" and ("#define %s %s\n"):format(macro, value) or nil
  end
  text[#text + 1] = ('#include "%s"\n'):format(file)
  local threads = tonumber(sample:match("THREADS=(%d+)"))
  return ffi.string(core.ty_cuda_whole_source(table.concat(text), name, "ty_" .. name, threads))
end

local kinds = {}

---@param kind string
---@return boolean
local function seen_before(kind)
  local seen = kinds[kind]
  kinds[kind] = true
  return seen
end

---@param path string
local function check_file(path)
  local text, file = shell.read(path), path:match("[^/]+$")
  if text:find("\nENTRY(", 1, true) then
    if text:find("struct Epilogue", 1, true) and not seen_before(text:match("\nENTRY%(([%w_]+)")) then
      check(file, text, text:find("wgmma", 1, true) and 90 or 75)
    end
    return check(file, text, 90)
  end
  assert(text:find("// samples?: "), file .. " names no sample to compile")
  for sample in text:gmatch("// sample: ([^\n]+)") do
    check(file .. ": " .. sample, source_of(file, sample), 90)
    if not seen_before(sample:match("%S+") .. (sample:match("OLDEST=%d+") or "")) then
      check(file .. ": " .. sample, source_of(file, sample), tonumber(sample:match("OLDEST=(%d+)")) or 75)
    end
  end
end

io.stdout:setvbuf("line")
for _, argument in ipairs(arg) do
  if argument == "--verbose" then
    verbose = true
  else
    check_file(argument)
  end
end
print(("%d kernels compiled, %d failed"):format(count, failures))
os.exit(failures == 0 and 0 or 1)
