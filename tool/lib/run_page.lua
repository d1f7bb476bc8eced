-- run_page.lua PATH NAME: see tool/check-docs. Errors give the page's own line numbers.
local Scope = require("tycho.repl.scope")
local annotation = require("tycho.help.annotation")
local ty = require("tycho")

local path, name = ...

---@param lines string[]
---@return { source: string, runs: boolean }[] blocks
---@return table<integer, string> prose The other lines, by number.
local function split(lines)
  local blocks, prose, number = {}, {}, 1
  while lines[number] do
    local first, line = number, lines[number]
    local closing = line:find("^%s*```") and "^%s*```" or line:find("^<!%-%- setup") and "^%-%->"
    prose[number] = not closing and line or nil
    if closing then
      repeat
        number = number + 1
      until assert(lines[number], ("%s:%d: the block never ends"):format(name, first)):find(closing)
    end
    if closing and (line:find("```lua") or line:find("^<")) then
      blocks[#blocks + 1] = {
        source = ("\n"):rep(first) .. table.concat(lines, "\n", first + 1, number - 1),
        runs = not (lines[first - 1] or ""):find("<!%-%- not run: .+%-%->"),
      }
    end
    number = number + 1
  end
  return blocks, prose
end

---@param file string
---@param anchor string
---@return boolean
local function has_heading(file, anchor)
  for _, line in pairs(select(2, split(annotation.lines(file)))) do
    local title = line:match("^#+ (.*)")
    if title and title:lower():gsub("[^%w_ -]", ""):gsub(" ", "-") == anchor then
      return true
    end
  end
  return false
end

---@param target string
---@return boolean
local function leads_somewhere(target)
  local file, anchor = target:match("^([^#]*)#?(.*)")
  file = file == "" and path or path:match(".*/") .. file
  return target:find("^%a+:") ~= nil or io.open(file) ~= nil and (anchor == "" or has_heading(file, anchor))
end

local blocks, prose = split(annotation.lines(path))
for global, value in pairs({ ty = ty, nn = ty.nn, optim = ty.optim, data = ty.data, F = ty.nn.functional }) do
  rawset(_G, global, value)
end
rawset(_G, "arg", { [0] = name })

local scope = Scope.new()
for _, block in ipairs(blocks) do
  local chunk = assert(scope:load(block.source, "@" .. name))
  if block.runs then
    chunk()
  end
end

local broken = false
for number, line in pairs(prose) do
  for target in line:gsub("`[^`]*`", ""):gmatch("%]%(([^)%s]+)%)") do
    if not leads_somewhere(target) then
      print(("%s:%d: the link to %s is broken"):format(name, number, target))
      broken = true
    end
  end
end
os.exit(not broken, true)
