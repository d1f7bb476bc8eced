---Reads the LuaCATS comments of Lua source, for `help` and the reference page.
local methods = require("tycho.support.methods")

local annotation = {}

---@class tycho.Annotation
---@field text string[] The lines of prose.
---@field example string[] The lines that were indented by four spaces.
---@field params { name: string, rest: string }[] `rest` is the type, then any description.
---@field returns string[]
---@field fields { name: string, rest: string }[]
---@field class? string The type that it declares.

local HIDDEN = { private = true, protected = true, package = true }

---@param path string
---@return string[] lines None if the file cannot be read.
function annotation.lines(path)
  local file, lines = io.open(path), {}
  if file then
    for line in file:lines() do
      lines[#lines + 1] = line
    end
    file:close()
  end
  return lines
end

---Parses the run of `---` comments that ends just above line `below`.
---@param lines string[]
---@param below integer
---@return tycho.Annotation
function annotation.above(lines, below)
  local first = below
  while lines[first - 1] and lines[first - 1]:find("^%s*%-%-%-") do
    first = first - 1
  end
  local found = { text = {}, example = {}, params = {}, returns = {}, fields = {} }
  for i = first, below - 1 do
    local line = lines[i]:match("^%s*%-%-%-(.*)")
    local tag, name, rest = line:match("^@(%a+)%s*(%S*)%s*(.*)")
    if tag == "param" or tag == "field" and name:find("^[%w_]+%??$") and not HIDDEN[name] then
      table.insert(found[tag .. "s"], { name = name, rest = rest })
    elseif tag == "return" then
      table.insert(found.returns, (line:gsub("^@return%s*", "")))
    elseif tag == "class" then
      found.class = name:match("[%w_.]+")
    elseif line:find("^    ") then
      table.insert(found.example, line:sub(5))
    elseif not tag and line ~= "" then
      table.insert(found.text, line)
    end
  end
  return found
end

---Parses the comment at the top of a file.
---@param lines string[]
---@return tycho.Annotation
function annotation.header(lines)
  local below = 1
  while lines[below] and lines[below]:find("^%-%-%-") do
    below = below + 1
  end
  return annotation.above(lines, below)
end

---The source file of a Lua function, and the line where it starts.
---@param fn function
---@return string[] lines None for a C function or typed input.
---@return integer line
function annotation.source_of(fn)
  local info = debug.getinfo(methods.bodies[fn] or fn, "S")
  return info.source:sub(1, 1) == "@" and annotation.lines(info.source:sub(2)) or {}, info.linedefined
end

---What is written in C besides the operators, from meta/native.lua, by names such as "Tensor" and "Tensor:item".
---@return table<string, tycho.Annotation>
function annotation.natives()
  local lines, found = annotation.lines(package.searchpath("tycho.meta.native", package.path) or ""), {}
  for number, line in ipairs(lines) do
    local name = line:match("^function ([%w_.:]+)") or line:match("^local ([%w_]+)")
    if name then
      found[name] = annotation.above(lines, number)
    end
  end
  return found
end

return annotation
