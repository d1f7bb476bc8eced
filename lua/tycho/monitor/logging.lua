---Messages with levels, on named channels, to standard error, a file or both. Tycho's own go to the channel
---"tycho".
---
---    local log = ty.logging.channel("train", { file = "train.log" })
---    log:info("epoch %d: loss %.3f", epoch, loss)
local check = require("tycho.check")
local job = require("tycho.support.job")
local methods = require("tycho.support.methods")
local native = require("tycho.native")

---@alias tycho.LogLevel "debug"|"info"|"warning"|"error"|"off"

---@class tycho.LogSettings
---@field level? tycho.LogLevel The lowest level that is written.
---@field stderr? boolean Whether to write to standard error.
---@field file? string|false A file to append to, or false for none.

local LEVELS = { "debug", "info", "warning", "error", "off" }
local read_settings = check.signature("ty.logging", "* level? stderr? file?")

---@class tycho.LogChannel
---@field name string
---@field debug fun(self: tycho.LogChannel, format: any, ...: any)
---@field info fun(self: tycho.LogChannel, format: any, ...: any)
---@field warning fun(self: tycho.LogChannel, format: any, ...: any)
---@field error fun(self: tycho.LogChannel, format: any, ...: any)
local Channel = methods.of("log")
Channel.__index = Channel

---Whether a message of this level would be written.
---@param level tycho.LogLevel
---@return boolean
function Channel:enabled(level)
  check.one_of("ty.logging: level", level, LEVELS)
  return level ~= "off" and native.log_enabled(self.name, level)
end

---Changes the settings that are given and keeps the others.
---@param settings tycho.LogSettings
function Channel:configure(settings)
  local args = read_settings(settings)
  check.one_of("ty.logging: level", args.level or "off", LEVELS)
  check.type("ty.logging: stderr", args.stderr or false, "boolean")
  check.type("ty.logging: file", args.file or "", "string")
  native.log_configure(self.name, args.level or nil, args.stderr, args.file)
end

---@class tycho.logging
---@field debug fun(format: any, ...: any)
---@field info fun(format: any, ...: any)
---@field warning fun(format: any, ...: any)
---@field error fun(format: any, ...: any)
local logging = {}

---The channel of this name. It follows `ty.logging.configure` in whatever was not set for it.
---
---    ty.logging.channel("loader"):debug("opened %d files", 3)
---@param name string
---@param settings? tycho.LogSettings
---@return tycho.LogChannel
function logging.channel(name, settings)
  check.that(
    type(name) == "string" and name:find("^%C+$"),
    "ty.logging: a channel's name",
    "a line of text",
    name
  )
  local channel = setmetatable({ name = name }, Channel)
  if settings then
    channel:configure(settings)
  end
  return channel
end

---Sets the level, and where messages go, for all channels without settings of their own.
---
---    ty.logging.configure({ level = "info" })
---@param settings tycho.LogSettings
function logging.configure(settings)
  setmetatable({ name = "" }, Channel):configure(settings)
end

---@param format any
---@param ... any
---@return string
local function compose(format, ...)
  if select("#", ...) == 0 then
    return tostring(format)
  end
  local args = { ... }
  for i, value in pairs(args) do
    args[i] = check.is_tensor(value) and value:dim() == 0 and value:item() or value
  end
  local ok, message = pcall(string.format, format, unpack(args, 1, select("#", ...)))
  if not ok then
    check.fail("ty.logging: cannot format %s: %s", check.describe(format), message)
  end
  return message
end

local main = logging.channel("main")
for _, level in ipairs({ "debug", "info", "warning", "error" }) do
  Channel[level] = function(self, format, ...)
    local rank = job.rank()
    if native.log_enabled(self.name, level) and (rank == 0 or level ~= "info") then
      native.log_write(
        self.name,
        level,
        (rank > 0 and ("rank %d: "):format(rank) or "") .. compose(format, ...)
      )
    end
  end
  ---Writes a message of this level to the main channel, formatted as by `string.format`.
  ---
  ---    ty.logging.info("epoch %d", 3)
  ---@param format string
  ---@param ... any
  logging[level] = function(format, ...)
    main[level](main, format, ...)
  end
end

return logging
