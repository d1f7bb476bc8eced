-- luajit spec/fuzz/campaign.lua TARGET FOLDER SEED RUNS SECONDS: feeds a parser mutated files until either count is
-- reached. Each must load, or fail soon with an error of Tycho's own that names the file. Those that do otherwise are
-- kept in FOLDER as finding-N; after a crash, FOLDER holds the file that caused it. With no arguments: the targets.
local native = require("tycho.native")

function native.crc32() -- or no mutation would get past a checksum
  return 0
end

local mutate = require("spec.fuzz.mutate")
local shell = require("spec.support.shell")
local targets = require("spec.fuzz.targets")
local ty = require("tycho")

if not arg[1] then
  for name in pairs(targets) do
    print(name)
  end
  return
end

local SLOW_SECONDS, MEMORY_LIMIT, CORPUS_LIMIT = 5, 2 ^ 28, 3000
local target, folder = assert(targets[arg[1]], "no such target"), arg[2]
local random, runs, seconds = mutate.random(tonumber(arg[3])), tonumber(arg[4]), tonumber(arg[5])

local function fault_in(message)
  if type(message) ~= "string" then
    return "an error that is no string"
  elseif message:find("^wrong result") then
    return "a wrong result"
  elseif
    message:find("attempt to ")
    or message:find("bad argument #")
    or message:find("lua/tycho/[%w_/]+%.lua:%d")
  then
    return "an error of Lua's"
  elseif message:find("stack overflow") or message:find("not enough memory") then
    return "Lua ran out of room"
  elseif not (target.anonymous or message:find(folder, 1, true)) then
    return "the file is not named"
  end
end

-- A message without what varies. Files that give a new one have reached new code, and are mutated further.
local function kind_of(message)
  return (
    tostring(message)
      :gsub("^.*" .. folder:gsub("%p", "%%%0"), "")
      :gsub('".*"', "")
      :gsub("[%A]", "")
      :sub(1, 50)
  )
end

ty.manual_seed(1)
ty.logging.configure({ level = "off" })
local corpus, seen, findings, loaded, done = target.seeds(folder), {}, 0, 0, 0
local path, seed_count, start = folder .. "/" .. (target.file or "input"), #corpus, ty.timer.now()
ty.set_memory_limit("cpu", MEMORY_LIMIT)

while done < runs and ty.timer.now() - start < seconds do
  local parent = corpus[random(random(2) == 1 and seed_count or #corpus)]
  local bytes = (target.mutate or mutate.bytes)(parent, corpus[random(seed_count)], random)
  os.remove(path) -- which earlier tensors may still map
  shell.write(path, bytes)
  local before = os.clock()
  local ok, message = pcall(target.run, path, folder)
  local fault = os.clock() - before > SLOW_SECONDS and "too slow" or not ok and fault_in(message)
  local kind = (fault or "") .. (ok and "" or kind_of(message))
  if fault and not seen[kind] then
    findings = findings + 1
    print(
      ("%s: %s: %q"):format(
        shell.write(folder .. "/finding-" .. findings, bytes),
        fault,
        tostring(message):sub(1, 300)
      )
    )
    io.flush()
  elseif not fault and #bytes > 0 and #bytes < 30000 and (not seen[kind] or ok and random(20) == 1) then
    corpus[#corpus < CORPUS_LIMIT and #corpus + 1 or seed_count + random(#corpus - seed_count)] = bytes
  end
  seen[kind], loaded, done = true, loaded + (ok and 1 or 0), done + 1
  if done % 500 == 0 then
    collectgarbage() -- mapped files are few bytes to Lua, and a process may have only so many
  end
end

print(
  ("%s: %d files in %.0f s of CPU, %d accepted, %d findings"):format(
    arg[1],
    done,
    os.clock(),
    loaded,
    findings
  )
)
os.exit(findings == 0 and 0 or 1, true)
