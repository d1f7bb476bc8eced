---Reads lines from the terminal with libedit: editing, saved history, search, completion and pasting.
local ffi = require("ffi")
local native = require("tycho.native")
local text = require("tycho.support.text")

local libedit = require("tycho.support.foreign").open(
  { "libedit.so.2", "libedit.so.0", "edit" },
  [[
  void *el_init(const char *, void *, void *, void *);
  void el_end(void *);
  int el_set(void *, int, ...);
  int el_source(void *, const char *);
  const char *el_gets(void *, int *);
  int el_wgetc(void *, int32_t *);
  const char *const *el_line(void *);
  int el_insertstr(void *, const char *);
  int el_winsertstr(void *, const int32_t *);
  void *history_init(void);
  int history(void *, void *, int, ...);
]]
) or {}

local EL = { PROMPT = 0, EDITOR = 2, SIGNAL = 3, BIND = 4, SETTY = 8, ADDFN = 9, HIST = 10 }
local HISTORY = { SETSIZE = 1, ENTER = 10, LOAD = 17, SAVE = 18, SETUNIQUE = 20 }
local AFTER = { NEWLINE = 1, REFRESH = 4, ERROR = 6, REDISPLAY = 8 }
local HISTORY_SIZE, MOST_CHOICES = 2000, 120
local PASTE_END = { ("\27[201~"):byte(1, -1) }

---@alias tycho.repl.Completer fun(before_cursor: string): string[], string

---@class tycho.repl.Editor
---@field private handle any
---@field private history any
---@field private history_path? string
---@field private complete tycho.repl.Completer
---@field package prompt string
---@field private cancelled boolean
local Editor = {}
Editor.__index = Editor

---@private
---@param setting integer
---@param ... any
function Editor:set(setting, ...)
  local args = { ... }
  libedit.el_set(self.handle, setting, unpack(args, 1, #args + 1)) -- lists end with a null
end

---@private
---@param action integer
---@param argument? string|integer
function Editor:tell_history(action, argument)
  if argument then
    local value = type(argument) == "number" and ffi.new("int", argument) or argument
    libedit.history(self.history, ffi.new("void *[2]"), action, value)
  end
end

---@param choices string[]
local function list_choices(choices)
  local width = 0
  for i = 1, math.min(#choices, MOST_CHOICES) do
    width = math.max(width, text.width(choices[i]) + 2)
  end
  local across = math.max(1, math.floor((native.terminal_size(io.stdout) or 80) / width))
  for i = 1, math.min(#choices, MOST_CHOICES) do
    io.stdout:write((i - 1) % across == 0 and "\n" or "", text.pad(text.printable(choices[i]), width))
  end
  io.stdout:write(#choices > MOST_CHOICES and ("\n(and %d more)\n"):format(#choices - MOST_CHOICES) or "\n")
end

---@param choices string[] Sorted.
---@return string
local function common_start(choices)
  local first, last, length = choices[1], choices[#choices], 0
  while length < #first and first:byte(length + 1) == last:byte(length + 1) do
    length = length + 1
  end
  while first:find("^[\128-\191]", length + 1) do -- inside a character
    length = length - 1
  end
  return first:sub(1, length)
end

---@private
---@return integer
function Editor:on_tab()
  local line = libedit.el_line(self.handle) -- its start, then the cursor
  local before = ffi.string(line[0], line[1] - line[0])
  if before:find("^%s*$") or native.input_waiting() then -- indentation, or a paste that was not announced
    libedit.el_insertstr(self.handle, "  ")
    return AFTER.REFRESH
  end
  local ok, choices, typed = pcall(self.complete, before)
  if not ok or #choices == 0 then
    return AFTER.ERROR
  end
  local more = common_start(choices):sub(#typed + 1)
  if more == "" and #choices > 1 then
    list_choices(choices)
    return AFTER.REDISPLAY
  end
  libedit.el_insertstr(self.handle, more)
  return AFTER.REFRESH
end

---Takes a paste whole, so that its line ends and tabs do not act as keys.
---@private
---@return integer
function Editor:on_paste()
  local codes, code, matched = {}, ffi.new("int32_t[1]"), 0
  while matched < #PASTE_END and libedit.el_wgetc(self.handle, code) == 1 do
    matched = code[0] == PASTE_END[matched + 1] and matched + 1 or 0
    codes[#codes + 1] = code[0] == 13 and 10 or code[0]
  end
  local length = #codes - matched
  local pasted = ffi.new("int32_t[?]", length + 1)
  for i = 1, length do
    pasted[i - 1] = codes[i]
  end
  libedit.el_winsertstr(self.handle, pasted)
  return AFTER.REFRESH
end

---@private
---@return integer
function Editor:on_cancel()
  self.cancelled = true
  io.stdout:write("^C\n")
  return AFTER.NEWLINE
end

---@private
function Editor:bind_keys()
  for name, key in pairs({ on_tab = "^I", on_paste = "\27[200~", on_cancel = "^C" }) do
    local callback = ffi.cast("unsigned char (*)(void *, int)", function()
      return self[name](self)
    end)
    self:set(EL.ADDFN, name, name, callback)
    self:set(EL.BIND, key, name)
  end
  self:set(EL.BIND, "^R", "em-inc-search-prev")
  self:set(EL.BIND, "^W", "ed-delete-prev-word")
  self:set(EL.BIND, "\27[3~", "ed-delete-next-char")
  self:set(EL.SETTY, "-d", "-intr") -- so that Ctrl-C arrives as a key
end

---Reads a line, or several that were pasted. Returns false for Ctrl-C and nil at the end of the input.
---@param prompt string
---@return string|false|nil
function Editor:read(prompt)
  self.prompt, self.cancelled = prompt, false
  io.stdout:write("\27[?2004h") -- asks the terminal to announce pastes
  io.stdout:flush()
  local line = libedit.el_gets(self.handle, ffi.new("int[1]"))
  io.stdout:write("\27[?2004l")
  io.stdout:flush()
  if self.cancelled then
    return false
  end
  return line ~= nil and ffi.string(line):gsub("\n$", "") or nil
end
jit.off(Editor.read) -- compiled code may not call C that calls back

---Adds an entry to the history, and saves it.
---@param input string
function Editor:remember(input)
  self:tell_history(HISTORY.ENTER, input)
  self:tell_history(HISTORY.SAVE, self.history_path)
end

function Editor:close()
  libedit.el_end(self.handle)
end

Editor.available = libedit.library ~= nil

---@param complete tycho.repl.Completer Gives the sorted choices, and the part of them that is already typed.
---@param history_path? string
---@return tycho.repl.Editor? editor Nothing if libedit is not installed.
function Editor.open(complete, history_path)
  if not Editor.available then
    return nil
  end
  if (os.setlocale("", "ctype") or "C") == "C" then
    os.setlocale("C.UTF-8", "ctype") -- or libedit drops all but ASCII
  end
  local self = setmetatable({ complete = complete, history_path = history_path }, Editor)
  self.handle = libedit.el_init("tycho", io.stdin, io.stdout, io.stderr)
  self.history = libedit.history_init()
  self:tell_history(HISTORY.SETSIZE, HISTORY_SIZE)
  self:tell_history(HISTORY.SETUNIQUE, 1)
  self:tell_history(HISTORY.LOAD, history_path)
  self:set(EL.HIST, libedit.history, self.history)
  self:set(EL.EDITOR, "emacs")
  self:set(EL.SIGNAL, ffi.new("int", 1))
  local prompt = ffi.cast("const char *(*)(void *)", function()
    return self.prompt
  end)
  self:set(EL.PROMPT, prompt)
  self:bind_keys()
  libedit.el_source(self.handle, nil) -- the user's .editrc
  return self
end

return Editor
