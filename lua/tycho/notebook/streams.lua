---Takes over the process's standard output and error, so that what C code and child processes print arrives too.
local ffi = require("ffi")
local native = require("tycho.native")
local system = require("tycho.notebook.system")
local zmq = require("tycho.notebook.zmq")

local NAMES = { "stdout", "stderr" }
local O_CLOEXEC = 0x80000
local CAPACITY = 2 ^ 20 -- no less than a pipe's, so that one read empties it
local GATHER_SECONDS = 0.05 -- a message for each line would swamp a browser

---@class tycho.notebook.Streams
---@field pipes integer[] The ends to read.
---@field private originals integer[]
---@field private buffer ffi.cdata*
---@field private unfinished string[] The start of a character that a read has cut.
---@field private runs { name: string, [integer]: string }[]
---@field private due number
local Streams = {}
Streams.__index = Streams

---@return tycho.notebook.Streams
function Streams.capture()
  local self = { pipes = {}, originals = {}, unfinished = { "", "" }, runs = {}, due = math.huge }
  self.buffer = ffi.new("char[?]", CAPACITY)
  for file in ipairs(NAMES) do
    local ends = ffi.new("int[2]")
    assert(system.pipe2(ends, O_CLOEXEC) == 0, "cannot make a pipe")
    self.pipes[file], self.originals[file] = ends[0], system.dup(file)
    system.dup2(ends[1], file)
  end
  return setmetatable(self, Streams)
end

function Streams:release()
  for file, original in ipairs(self.originals) do
    system.dup2(original, file)
  end
end

---Writes to the standard error that the process started with, which is Jupyter's log.
---@param message string
function Streams:log(message)
  local line = ("tycho kernel: %s\n"):format(message)
  system.write(self.originals[2], line, #line)
end

local function split_unfinished(text)
  local tail = text:sub(-3):match("[\194-\244][\128-\191]*$")
  if not tail or native.is_utf8(tail) then
    return text, ""
  end
  return text:sub(1, -#tail - 1), tail
end

---Reads all that has been written.
---@return boolean is_due Whether some of it has waited long enough.
function Streams:gather()
  local readable = zmq.poll(self.pipes, 0)
  for file, pipe in ipairs(self.pipes) do
    local length = readable[pipe] and system.read(pipe, self.buffer, CAPACITY) or 0
    if length > 0 then
      if (self.runs[#self.runs] or {}).name ~= NAMES[file] then
        table.insert(self.runs, { name = NAMES[file] })
      end
      local run = self.runs[#self.runs]
      run[#run + 1], self.unfinished[file] =
        split_unfinished(self.unfinished[file] .. ffi.string(self.buffer, length))
      self.due = math.min(self.due, native.now() + GATHER_SECONDS)
    end
  end
  return native.now() >= self.due
end

---What has been written since the last call, in order.
---@param is_final? boolean Whether to give up waiting for the rest of a character.
---@return { name: string, text: string }[]
function Streams:take(is_final)
  self:gather()
  for file, name in ipairs(is_final and NAMES or {}) do
    self.runs[#self.runs + 1], self.unfinished[file] = { self.unfinished[file], name = name }, ""
  end
  local texts = {}
  for _, run in ipairs(self.runs) do
    local text = table.concat(run)
    texts[#texts + 1] = text ~= "" and { name = run.name, text = text } or nil
  end
  self.runs, self.due = {}, math.huge
  return texts
end

return Streams
