-- Busted's own command starts plain Lua; this one runs under whichever interpreter loads it.
require("busted.runner")({ standalone = false })
