-- The busted output handler of tool/test. It prints failures as they happen and keeps a tally on disk, a
-- line an event, so that a crash or a hang loses nothing.
local busted = require("busted")
local pretty = require("pl.pretty")

local OUTCOMES = { success = "passed", pending = "skipped" }

return function(options)
  local handler = require("busted.outputHandlers.base")()
  local tally = assert(io.open(assert(os.getenv("TYCHO_TEST_TALLY")), "a"))
  tally:setvbuf("no")
  io.stdout:setvbuf("no")

  local function on(event, react)
    busted.subscribe(event, function(...)
      react(...)
      return nil, true
    end)
  end

  local function report_failure(element, _, message, trace)
    local place = element.trace and ("%s:%d: "):format(element.trace.short_src, element.trace.currentline)
    local text = type(message) == "string" and message or pretty.write(message)
    if options.verbose and trace and trace.traceback then
      text = text .. trace.traceback
    end
    io.write(
      ("FAILED %s%s\n  %s\n"):format(place or "", handler.getFullName(element), (text:gsub("\n", "\n  ")))
    )
    tally:write("failed\n")
  end

  on({ "failure" }, report_failure)
  on({ "error" }, report_failure)
  on({ "test", "start" }, function(element)
    tally:write(("start %s\n"):format((handler.getFullName(element):gsub("\n", " "))))
  end)
  on({ "test", "end" }, function(element, _, status)
    local outcome = OUTCOMES[status]
    if outcome then
      tally:write(outcome .. "\n")
      if options.verbose then
        io.write(("%s: %s\n"):format(outcome, handler.getFullName(element)))
      end
    end
  end)
  on({ "suite", "end" }, function()
    tally:write("finished\n")
  end)
  return handler
end
