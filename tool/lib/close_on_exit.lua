-- Runs before every script under a sanitizer. The leak check cannot see into Lua's heap, so the state must close.
local exit = os.exit
rawset(os, "exit", function(status)
  exit(status, true)
end)
