---A progress bar with rate and time left. On a terminal or in a notebook it redraws one line; elsewhere it prints a
---plain line every few seconds.
---
---    local bar = ty.progress(#batches, { label = "epoch 1" })
---    for _, batch in ipairs(batches) do bar:update(1, { loss = step(batch) }) end
---    bar:close()
local check = require("tycho.check")
local job = require("tycho.support.job")
local methods = require("tycho.support.methods")
local native = require("tycho.native")
local text = require("tycho.support.text")
local timer = require("tycho.monitor.timer")

---@class tycho.Progress
---@field count number The work done so far.
---@field total? number
---@field private label string
---@field private unit string
---@field private file file*
---@field private terminal boolean
---@field private draw? fun(line?: string, share?: number) In a notebook.
---@field private interval number
---@field private leave boolean
---@field private started number
---@field private initial number
---@field private shown number
---@field private values table<string, any>
---@field private closed boolean
local Progress = methods.of("bar")
Progress.__index = Progress

local BAR_WIDTH = 20

---@param value any
---@return string
local function format_value(value)
  value = check.is_tensor(value) and value:item() or value
  return type(value) == "number" and ("%.4g"):format(value) or tostring(value)
end

---@private
---@return string
function Progress:status()
  local values = {}
  for name, value in pairs(self.values) do
    values[#values + 1] = ("%s %s"):format(name, format_value(value))
  end
  table.sort(values)
  local seconds = timer.now() - self.started -- after the values, whose reading waits for the GPU
  local rate = (self.count - self.initial) / seconds
  local parts = {
    self.total and ("%.14g/%.14g"):format(self.count, self.total) or ("%.14g"):format(self.count),
    (rate >= 100 and "%.0f %s/s" or "%.3g %s/s"):format(rate, self.unit),
    "in " .. timer.format(seconds),
    unpack(values),
  }
  if self.total and self.count < self.total and rate > 0 then
    parts[3] = timer.format(math.ceil((self.total - self.count) / rate)) .. " left"
  end
  return table.concat(parts, ", ")
end

---@private
function Progress:show()
  local head, status = self.label, self:status()
  local columns = native.terminal_size(self.file)
  local share = self.total and (self.total > 0 and math.min(self.count / self.total, 1) or 1)
  if share then
    head = ("%s%3d%% "):format(head, share * 100)
    local width = columns and math.min(BAR_WIDTH, columns - text.width(head .. status) - 2) or 0
    if width >= 5 then
      local full = math.floor(share * width)
      head = head .. ("█"):rep(full) .. ("░"):rep(width - full) .. " "
    end
  end
  local line = text.printable(head .. status)
  if self.draw then
    self.draw(line, share)
  else
    self.file:write(columns and "\r" .. text.clip(line, columns - 1) .. "\27[K" or line .. "\n")
    self.file:flush()
  end
  self.shown = timer.now()
end

---Counts finished work. Tensors among `values` are read only when a line is shown, so most steps do not wait
---for the GPU.
---@param amount? number 1 if absent.
---@param values? table<string, number|string|tycho.Tensor> Shown after the time, by name.
function Progress:update(amount, values)
  check.range("amount", amount or 1, 0)
  check.type("values", values or self.values, "table")
  self.count, self.values = self.count + (amount or 1), values or self.values
  if not self.closed and timer.now() - self.shown >= self.interval then
    self:show()
  end
end

---Shows the final line, or erases the bar if `leave` is false.
function Progress:close()
  if self.closed then
    return
  end
  self.closed = true
  if self.leave then
    self:show()
  elseif self.draw then
    self.draw()
  end
  if self.terminal then
    self.file:write(self.leave and "\n" or "\r\27[K")
    self.file:flush()
  end
end

local read = check.signature(
  "ty.progress",
  "total? * label? unit? initial? file? interval? leave?",
  { unit = "it", initial = 0, leave = true }
)

---@class tycho.ProgressOptions
---@field label? string
---@field unit? string What is counted.
---@field initial? number Work done earlier, which does not count towards the rate.
---@field file? file* Standard error if absent.
---@field interval? number Seconds between lines: 0.1 on a terminal or in a notebook, otherwise 5.
---@field leave? boolean Whether the last line stays after `close`.

---Starts a bar. Without a total it only counts.
---@param total? number
---@param options? tycho.ProgressOptions
---@return tycho.Progress
local function progress(total, options, ...)
  local bar = read(total, options, ...)
  bar.file = bar.file or io.stderr
  check.that(io.type(bar.file) == "file", "file", "an open file", bar.file)
  bar.terminal = native.terminal_size(bar.file) ~= nil
  local notebook = package.loaded["tycho.notebook.display"]
  bar.draw = notebook and (bar.file == io.stderr or bar.file == io.stdout) and notebook.new_bar() or nil
  bar.interval = bar.interval or (bar.terminal or bar.draw) and 0.1 or 5
  for _, name in ipairs({ "total", "initial", "interval" }) do
    check.range(name, bar[name] or 0, 0)
  end
  bar.label = bar.label and tostring(bar.label) .. " " or ""
  bar.count, bar.values, bar.closed = bar.initial, {}, job.rank() > 0 -- only rank 0 draws
  bar.started = timer.now()
  bar.shown = bar.started
  return setmetatable(bar, Progress)
end

return progress
