---Writes numbers by step to `metrics.csv` and to an event file for TensorBoard, both in one folder. A folder
---that has them already is added to, so a resumed run goes on where it stopped.
---
---    local metrics = ty.metrics("runs/first")
---    metrics:log(step, { loss = loss, ["test/accuracy"] = accuracy })
---    metrics:close()
local Source = require("tycho.files.source")
local check = require("tycho.check")
local events = require("tycho.metrics.events")
local job = require("tycho.support.job")
local methods = require("tycho.support.methods")
local native = require("tycho.native")
local output = require("tycho.files.output")
local text_cell = require("tycho.data.csv.text_cell")

local HEADER = "step,time,name,value\n"

---@class tycho.Metrics
---@field folder string
---@field private csv? tycho.Tensor The handle of an open file.
---@field private events? tycho.Tensor
---@field private last_steps table<string, integer> By name.
---@field private epoch number What to add to the monotonic clock to get seconds since 1970.
---@field private closed? boolean
local Metrics = methods.of("metrics")
Metrics.__index = Metrics

---@param value number
---@return string
local function csv_number(value)
  local short = ("%.15g"):format(value)
  return tonumber(short) == value and short or ("%.17g"):format(value)
end

---Records numbers, or tensors of one element, by name. They are written when it returns. Under `ty.dist` every
---rank calls it with the same names, and rank 0 writes the means.
---@param step integer
---@param values table<string, number|tycho.Tensor>
function Metrics:log(step, values)
  if self.closed then
    check.fail("ty.metrics: the files in %s are closed", self.folder)
  end
  check.natural("metrics:log: step", step)
  check.range("metrics:log: step", step, 0, 2 ^ 53)
  check.type("metrics:log: values", values, "table")
  local names, numbers = {}, {}
  for name, value in pairs(values) do
    check.that(type(name) == "string" and native.is_utf8(name), "metrics:log: a name", "UTF-8 text", name)
    local number = check.is_tensor(value) and value:numel() == 1 and value:double():item() or value
    check.that(
      type(number) == "number",
      "metrics:log: " .. name,
      "a number or a tensor of one element",
      value
    )
    names[#names + 1], numbers[name] = name, number
  end
  table.sort(names)
  local ranks_names = job.all_gather(table.concat(names, ", "))
  for i, listed in ipairs(ranks_names) do
    if listed ~= ranks_names[1] then
      check.fail(
        "metrics:log: rank 0 gives the names %q, but rank %d gives %q",
        ranks_names[1],
        i - 1,
        listed
      )
    end
  end
  local time, lines, rewinds = self.epoch + native.now(), {}, false
  for i, name in ipairs(names) do
    numbers[name] = job.mean(numbers[name])
    lines[i] = ("%d,%.3f,%s,%s\n"):format(step, time, text_cell(name), csv_number(numbers[name]))
    rewinds, self.last_steps[name] = rewinds or step <= (self.last_steps[name] or step), step
  end
  if job.rank() > 0 then -- which has files if it made them before ty.dist.init
    return
  elseif self.csv then
    native.append_to_file(self.csv, table.concat(lines))
  end
  if self.events then
    local start = rewinds and events.rewind(time, step) or ""
    native.append_to_file(self.events, start .. events.scalars(time, step, names, numbers))
  end
end

---Closes the files.
function Metrics:close(...)
  check.no_more("close", ...)
  for _, file in pairs({ self.csv, self.events }) do
    file:free()
  end
  self.csv, self.events, self.closed = nil, nil, true
end

---@package
function Metrics:open_csv()
  local path = self.folder .. "/metrics.csv"
  local first, is_ended = nil, true
  if native.describe_path(path) == "file" then
    local source = Source.on_disk(path)
    first = source.size > 0 and source:string(0, math.min(source.size, 64)):match("^[^\r\n]*")
    is_ended = source:has(source.size - 1, "\n")
    source:close()
  end
  if first and first:gsub("^\239\187\191", "") .. "\n" ~= HEADER then
    check.fail(
      "ty.metrics: %s has other columns than %s; move it, or use another folder",
      path,
      HEADER:sub(1, -2)
    )
  end
  self.csv = output.open_to_append(path)
  native.append_to_file(self.csv, not first and HEADER or is_ended and "" or "\n")
end

---TensorBoard reads a folder's files in the order of their names, so each run starts a later one.
---@package
function Metrics:open_events()
  local name = ("%s/events.out.tfevents.%d.tycho.%017.0f"):format(self.folder, os.time(), native.now() * 1e6)
  self.events = output.open_to_append(name)
  native.append_to_file(self.events, events.header(self.epoch + native.now()))
end

local read = check.signature("ty.metrics", "folder * csv? tensorboard?", { csv = true, tensorboard = true })

---@param folder string Made if it is missing.
---@param options? { csv?: boolean, tensorboard?: boolean } Both are on by default.
---@return tycho.Metrics
return function(folder, options, ...)
  local args = read(folder, options, ...)
  check.that(type(args.folder) == "string" and args.folder ~= "", "ty.metrics: folder", "a path", args.folder)
  local metrics =
    setmetatable({ folder = args.folder, epoch = os.time() - native.now(), last_steps = {} }, Metrics)
  if job.rank() > 0 then
    return metrics
  end
  output.make_folder(args.folder)
  if args.csv then
    metrics:open_csv()
  end
  if args.tensorboard then
    metrics:open_events()
  end
  return metrics
end
