---Completion of globals, fields, methods and paths. It looks values up but never calls what was typed.
local members = require("tycho.help.members")
local native = require("tycho.native")

---@param start string What is typed of a path.
---@return string[] names
---@return string typed
local function paths(start)
  local folder, typed = start:match("^(.-)([^/]*)$")
  local names = native.list_folder(folder == "" and "." or folder)
  for i, name in ipairs(names) do
    if name:sub(1, #typed) == typed and native.describe_path(folder .. name) == "folder" then
      names[i] = name .. "/"
    end
  end
  return names, typed
end

---@param line string
---@return string? start The contents of a string that is still open at the end of the line.
local function open_string(line)
  local quote, start, escaped = nil, 0, false
  for i = 1, #line do
    local character = line:sub(i, i)
    if quote then
      quote = (escaped or character ~= quote) and quote or nil
      escaped = not escaped and character == "\\"
    elseif character == '"' or character == "'" then
      quote, start = character, i
    end
  end
  return quote and line:sub(start + 1)
end

---@param line string
---@param variables table<string, any>
---@return string[] names
---@return string typed
local function names(line, variables)
  local expression = line:gsub("%.%.", " "):match("[%w_.:%[%]]*$"):gsub("^.*%[(%a)", "%1")
  local path, separator, typed = expression:match("^(.-)([.:]?)([%w_]*)$")
  local owner = variables
  for key in path:gmatch("[%w_]+") do
    owner = owner[tonumber(key) or key]
  end
  local list = {}
  for _, name in ipairs(members.names(owner, separator == ":")) do
    if typed ~= "" or name:sub(1, 1) ~= "_" then
      list[#list + 1] = name
    end
  end
  return list, typed
end

---@param line string What stands before the cursor.
---@param variables table<string, any>
---@return string[] choices Sorted.
---@return string typed The start that they all share with the line.
return function(line, variables)
  local start = open_string(line)
  local all, typed
  if start then
    all, typed = paths(start)
  else
    all, typed = names(line, variables)
  end
  local choices = {}
  for _, name in ipairs(all) do
    choices[#choices + 1] = name:sub(1, #typed) == typed and name or nil
  end
  table.sort(choices)
  return choices, typed
end
