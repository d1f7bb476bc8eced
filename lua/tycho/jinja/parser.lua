---Turns a template into nested lists of nodes, with the white space rules `trim_blocks` and `lstrip_blocks`.
local grammar = require("tycho.jinja.grammar")
local limits = require("tycho.jinja.limits")
local strings = require("tycho.jinja.strings")

local parser = {}

local BLOCKS =
  { ["if"] = true, ["for"] = true, with = true, macro = true, call = true, filter = true, generation = true }

local function read_tag(pattern, source, at)
  local ok, before, node, after, next_at = pcall(pattern.match, pattern, source, at)
  if not ok then
    error(type(before) == "table" and before or { reason = "an expression is too long or nests too deeply" })
  elseif not node then
    limits.fail("{%% raw %%} is never closed")
  end
  return before, node, after, next_at
end

local function without_indentation(text, starts_line)
  local line = text:match("^.*\n()") or starts_line and 1
  return line and strings.skip(text, line) > #text and text:sub(1, line - 1) or text
end

local function count_lines(source, from, to)
  limits.line = limits.line + select(2, source:sub(from, to - 1):gsub("\n", ""))
end

---The template's texts and tags, in order.
local function scan(source)
  local nodes, at, is_raw = {}, 1, false
  while at <= #source or is_raw do
    local stop = (is_raw and grammar.raw_text or grammar.text):match(source, at)
    local text = { type = "text", text = source:sub(at, stop - 1), line = limits.line }
    nodes[#nodes + 1] = text
    if stop > #source and not is_raw then
      break
    end
    count_lines(source, at, stop)
    local before, node, after, next_at = read_tag(is_raw and grammar.raw_end or grammar.tag, source, stop)
    is_raw = node.type == "raw"
    if before == "-" then
      text.text = strings.strip(text.text, nil, "right")
    elseif before == "" and node.type ~= "print" then
      text.text = without_indentation(text.text, at == 1 or source:sub(at - 1, at - 1) == "\n")
    end
    if after == "-" then
      next_at = strings.skip(source, next_at)
    elseif after == "" and node.type ~= "print" and not is_raw then
      next_at = source:match("^\n?()", next_at)
    end
    if node.type ~= "comment" and not is_raw then
      nodes[#nodes + 1], node.line = node, limits.line
    end
    count_lines(source, stop, next_at)
    at = next_at
  end
  return nodes
end

---@param open table[] The blocks around a tag, outermost first.
local function is_in_loop(open)
  for i = #open, 1, -1 do
    local kind = open[i].node.type
    if kind == "for" and not open[i].node.otherwise then
      return true
    elseif kind ~= "if" and kind ~= "for" and kind ~= "with" then
      return false
    end
  end
end

---@param source string
---@return table[] nodes
function parser.parse(source)
  if #source > limits.SOURCE_BYTES then
    limits.fail("it is longer than %d bytes", limits.SOURCE_BYTES)
  end
  local open = { { node = {}, body = {} } }
  for _, node in ipairs(scan((source:gsub("\r\n?", "\n"):gsub("\n$", "")))) do
    local block, kind = open[#open], node.type
    local owner = block.node
    limits.line = node.line
    if kind == "end" .. (owner.type or "") then
      open[#open] = limits.leave()
    elseif kind == "elif" and owner.type == "if" and not owner.otherwise then
      block.body = {}
      owner[#owner + 1], node.body = node, block.body
    elseif kind == "else" and (owner.type == "if" or owner.type == "for") and not owner.otherwise then
      block.body = {}
      owner.otherwise = block.body
    elseif kind:find("^e[nl]") or (kind == "break" or kind == "continue") and not is_in_loop(open) then
      limits.fail("{%% %s %%} is out of place", kind)
    elseif node.text ~= "" then
      table.insert(block.body, node)
      if BLOCKS[kind] or kind == "set" and not node.value then
        limits.enter()
        node.body = {}
        node[1] = kind == "if" and { test = node.test, body = node.body, line = node.line } or nil
        open[#open + 1] = { node = node, body = node.body }
      end
    end
  end
  if #open > 1 then
    limits.line = open[#open].node.line
    limits.fail("{%% %s %%} is never closed", open[#open].node.type)
  end
  return open[1].body
end

return parser
