-- The public interface as lines of text, and whether today's interface keeps such a line.
local annotation = require("tycho.help.annotation")
local shell = require("spec.support.shell")

local promises = { path = "spec/promises/interface.txt" }

local function add_lua(lines)
  for _, field in ipairs(annotation.natives().Tensor.fields) do
    lines["lua x." .. field.name] = true
  end
  for _, entry in ipairs(require("tool.lib.interface")) do
    -- An operator's method and in-place form take the function's arguments.
    local is_derived = entry.kind == "operator" and entry.name:find("^x:")
    for _, form in ipairs(not is_derived and entry.forms[1] and entry.forms or { { call = entry.name } }) do
      lines["lua " .. form.call] = true
    end
  end
end

local function add_c(lines)
  local source = shell.run("cat core/include/tycho/*.h"):gsub("/%*.-%*/", ""):gsub("\n#[^\n]*", "\n")
  for body in source:gmatch("enum (%b{})") do
    local number = 0
    for name, value in body:gmatch("(TY_[%w_]+) ?=? ?(%d*)") do
      number = tonumber(value) or number
      lines[("c %s = %d"):format(name, number)] = not name:find("_COUNT$") or nil
      number = number + 1
    end
  end
  for declaration in source:gmatch("\n(typedef struct %b{} [%w_]+);") do
    lines["c " .. declaration:gsub("%s+", " ")] = true
  end
  for declaration in source:gmatch("\n(%a[^\n;{}(]*ty_[%w_]+%b())") do
    lines["c " .. declaration:gsub("%s+", " ")] = true
  end
end

local function add_flags(lines)
  local commands = { tycho = "lua/bin/tycho", ["tool/bench"] = "bench/main.lua" }
  for example in shell.run("ls examples/*.lua"):gmatch("%S+") do
    commands[example] = example
  end
  for command, script in pairs(commands) do
    for flag in shell.run(("luajit %s --help"):format(script)):gmatch("%f[%S](%-%-?%a[%w-]*)") do
      lines[("flag %s %s"):format(command, flag)] = true
    end
  end
  local manual = shell.run("cat README.md docs/*.md")
  for name in shell.run([[grep -rho '"TYCHO_[A-Z_]*"' core lua]]):gmatch("[%u_]+") do
    lines["variable " .. name] = manual:find(name) and true
  end
end

-- Today's interface, as a set of lines.
function promises.current()
  local lines = {}
  add_lua(lines)
  add_c(lines)
  add_flags(lines)
  return lines
end

-- A call's name, its positional parameters in order, and all its parameters as a set, each with its default.
local function parse(line)
  local name, inside = line:match("^(lua [^(]+)%(?(.-)%)?$")
  local positional, all = {}, {}
  for parameter, rest in
    (inside or "")
      :gsub("= %b{}", function(list)
        return (list:gsub("[{},]", ""))
      end)
      :gmatch("({? ?[%w_.]+)([^,}]*)")
  do
    positional.ended = positional.ended or parameter:find("{")
    parameter = parameter:match("[%w_.]+") .. rest:gsub("%s+$", "")
    positional[#positional + 1], all[parameter] = not positional.ended and parameter or nil, true
  end
  return name, positional, all
end

-- Whether every call that `old` allows means the same to `new`.
local function extends(new, old)
  local _, positional, all = parse(new)
  local _, old_positional, old_all = parse(old)
  for i, parameter in ipairs(old_positional) do
    if positional[i] ~= parameter then
      return false
    end
  end
  for parameter in pairs(old_all) do
    if not all[parameter] then
      return false
    end
    all[parameter] = nil
  end
  for added in pairs(all) do
    if old:find("%(") and not added:find("[?=]") then
      return false
    end
  end
  return true
end

-- Those of the `promised` lines that the set `current` does not keep.
function promises.broken(promised, current)
  local forms, broken = {}, {}
  for line in pairs(current) do
    local name = parse(line) or ""
    forms[name] = forms[name] or {}
    table.insert(forms[name], line)
  end
  for _, line in ipairs(promised) do
    local kept = current[line]
    for _, form in ipairs(not kept and forms[parse(line) or false] or {}) do
      kept = kept or extends(form, line)
    end
    broken[#broken + 1] = not kept and line or nil
  end
  return broken
end

-- Rewrites the file with today's interface, and with whatever old lines that no longer keeps.
function promises.update()
  local current = promises.current()
  local lines = promises.broken(annotation.lines(promises.path), current)
  for line in pairs(current) do
    lines[#lines + 1] = line
  end
  table.sort(lines)
  shell.write(promises.path, table.concat(lines, "\n") .. "\n")
end

return promises
