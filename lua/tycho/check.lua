---Argument checks whose errors point at the user's line.
local check = {}

if not package.loaded.jit then
  error(
    ("Tycho needs LuaJIT 2.1, and this is %s; run the program with `luajit` or `tycho`"):format(_VERSION),
    0
  )
end

local package_folder = debug.getinfo(1, "S").source:match("^(.*[/\\])") or "\0"

---Whether a chunk's source, as `debug.getinfo` gives it, is one of Tycho's files, or Lua inside the binding.
---@param source string
---@return boolean
function check.is_own_source(source)
  return source:sub(1, #package_folder) == package_folder or source == "=tycho"
end

---The "file:line: " of the innermost caller outside Tycho's own Lua, or "" if there is none.
---@return string
function check.user_line()
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "Sl")
    if not frame then
      break
    end
    if frame.currentline > 0 and not check.is_own_source(frame.source) then
      return ("%s:%d: "):format(frame.short_src, frame.currentline)
    end
  end
  return ""
end

---Raises an error at the user's line.
---@param format string
---@param ... any
---@return any never
function check.fail(format, ...)
  error(check.user_line() .. format:format(...), 0)
end

---@param value any
---@return boolean
function check.is_tensor(value)
  return type(value) == "userdata" and getmetatable(value) == "tycho.Tensor"
end

---Whether a tensor is float or complex, and so can have a gradient.
---@param x tycho.Tensor
---@return boolean
function check.is_inexact(x)
  return x:is_floating_point() or x:is_complex()
end

---The metatable of `x.shape` and `x:stride()`, which are otherwise plain lists. tycho/tensor.lua fills it.
check.Sizes = {}

---Whether a value is a table that is only data, and no object of a class.
---@param value any
---@return boolean
function check.is_plain_table(value)
  return type(value) == "table" and (getmetatable(value) or check.Sizes) == check.Sizes
end

---A value in a few words, for messages.
---@param value any
---@return string
function check.describe(value)
  if check.is_tensor(value) then
    return ("%s[%s]"):format(value.dtype, table.concat(value.shape, ", "))
  elseif type(value) == "string" then
    return ("%q"):format(#value > 60 and value:sub(1, 57) .. "..." or value)
  elseif type(value) == "table" or type(value) == "function" then
    return "a " .. type(value)
  end
  return tostring(value)
end

---Fails unless `ok`, saying what `name` must be.
---@param ok any
---@param name string
---@param wanted string
---@param value any
function check.that(ok, name, wanted, value)
  if not ok then
    check.fail("%s must be %s, got %s", name, wanted, check.describe(value))
  end
end

---@param name string
---@param value any
---@param wanted string A result of `type`.
function check.type(name, value, wanted)
  if type(value) ~= wanted then
    check.that(false, name, "a " .. wanted, value)
  end
end

---@param name string
---@param value any
function check.callable(name, value)
  local metatable = debug.getmetatable(value)
  check.that(type(value) == "function" or (metatable and metatable.__call), name, "a function", value)
end

---@param name string
---@param value any
function check.tensor(name, value)
  check.that(check.is_tensor(value), name, "a tensor", value)
end

---@param name string
---@param value any
function check.positive_integer(name, value)
  check.that(type(value) == "number" and value >= 1 and value % 1 == 0, name, "a positive integer", value)
end

---@param name string
---@param value any
function check.natural(name, value)
  check.that(
    type(value) == "number" and value >= 0 and value % 1 == 0,
    name,
    "an integer of 0 or more",
    value
  )
end

---@param name string
---@param value any
---@param low number
---@param high? number No upper bound if absent.
function check.range(name, value, low, high)
  if not (type(value) == "number" and value >= low and value <= (high or math.huge)) then
    local wanted = high and ("a number from %g to %g"):format(low, high)
      or ("a number of %g or more"):format(low)
    check.that(false, name, wanted, value)
  end
end

---@param name string
---@param value any
---@param choices string[]
function check.one_of(name, value, choices)
  for _, choice in ipairs(choices) do
    if value == choice then
      return
    end
  end
  check.that(false, name, 'one of "' .. table.concat(choices, '", "') .. '"', value)
end

---Knows an object by a field, so that a user's wrapper that inherits from it counts too.
---@param value any
---@param field string
---@return boolean
function check.has(value, field)
  return type(value) == "table" and value[field] ~= nil
end

---Fails unless a method got its object, which it does not when it is called with a dot.
---@param ok any
---@param call string How it should be called.
function check.colon(ok, call)
  if not ok then
    check.fail("a method needs a colon, as in %s", call)
  end
end

---Refuses what a loop over the list would pass over: a hole, or a key that is no position. A count in `n`, as
---`table.pack` leaves it, may stay.
---@param name string
---@param list any
function check.list(name, list)
  check.that(type(list) == "table", name, "a list", list)
  local items, last = 0, 0
  for key, value in next, list do
    local is_count = key == "n" and type(value) == "number"
    if type(key) == "number" and key >= 1 and key % 1 == 0 then
      items, last = items + 1, math.max(last, key)
    elseif is_count and value >= table.maxn(list) then
      last = math.max(last, value)
    else
      local hint = key == 0 and "; counting starts at 1"
        or type(key) == "string" and "; options go in a table of their own, last"
      check.fail("%s must be a plain list, but has the key %s%s", name, check.describe(key), hint or "")
    end
  end
  for position = 1, items < last and last or 0 do
    if rawequal(rawget(list, position), nil) then
      check.fail("%s must be a plain list, but item %d of %.0f is nil", name, position, last)
    end
  end
end
jit.off(check.list) -- Debian 12's LuaJIT can miscompile `next`

---Refuses what follows a function's last argument. Nils and `{}`, which is no options, pass.
---@param owner string
---@param ... any
function check.no_more(owner, ...)
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    if not rawequal(value, nil) and (type(value) ~= "table" or getmetatable(value) or next(value) ~= nil) then
      check.fail("%s: got a surplus argument, %s", owner, check.describe(value))
    end
  end
end

-- PyTorch's switches between ways to run an optimiser or to clip.
local needless = { fused = true, foreach = true, capturable = true }

---@param owner string
---@param key any
---@param known string[]
local function fail_unknown(owner, key, known)
  if needless[key] then
    check.fail(
      "%s: the option %s is not needed, since Tycho picks the fastest way itself; leave it out",
      owner,
      check.describe(key)
    )
  end
  local nearest = require("tycho.native").nearest_name(tostring(key), known)
  local hint = nearest and ('; did you mean "%s"?'):format(nearest) or "; it takes none"
  check.fail("%s: unknown option %s%s", owner, check.describe(key), hint)
end

---An option inside a list, as in `nn.MaxPool2d({ 2, 2, stride = 1 })`, would be lost.
---@param owner string
---@param list table
---@param names string[]
local function refuse_options_in(owner, list, names)
  for _, name in ipairs(names) do
    if not rawequal(list[name], nil) then
      check.fail("%s: %s is inside a list; options go in a table of their own, last", owner, name)
    end
  end
end

---What each reader of `check.signature` was made from, for `help`.
---@type table<function, { signature: string, defaults: table<string, any> }>
check.readers = setmetatable({}, { __mode = "k" })

---Makes a reader for the arguments of a function that is called as PyTorch's is: by position, with any of
---them by name in a last table. In `signature`, "name?" is optional and names after "*" are by name only.
---
---    local read = check.signature("nn.Linear", "in_features out_features bias? * dtype?", { bias = true })
---    local args = read(...)
---@param owner string The function's name, for messages.
---@param signature string
---@param defaults? table<string, any>
---@return fun(...: any): table<string, any>
function check.signature(owner, signature, defaults)
  local names, known, required, positional = {}, {}, {}, nil
  for name, optional in signature:gmatch("([%w_*]+)(%??)") do
    if name == "*" then
      positional = #names
    else
      names[#names + 1], known[name] = name, true
      required[#required + 1] = optional == "" and name or nil
    end
  end
  positional, defaults = positional or #names, defaults or {}

  local function read(...)
    local count, args = select("#", ...), {}
    while count > 0 and rawequal(select(count, ...), nil) do
      count = count - 1
    end
    local last = count > 0 and (select(count, ...))
    local is_plain = type(last) == "table" and not getmetatable(last)
    if is_plain and rawequal(last[1], nil) and type(next(last)) ~= "number" then
      -- A table in a required place is that argument, unless it names the argument itself.
      if count > math.min(#required, positional) or not rawequal(last[names[count]], nil) then
        count = count - 1
        for key, value in pairs(last) do
          if not known[key] then
            fail_unknown(owner, key, names)
          end
          args[key] = value
        end
      end
    end
    if count > positional then
      local noun = positional == 1 and "argument" or "arguments"
      check.fail("%s: takes at most %d %s before its options, got %d", owner, positional, noun, count)
    end
    for i = 1, count do
      local value = select(i, ...)
      if not rawequal(value, nil) then
        if not rawequal(args[names[i]], nil) then
          check.fail("%s: %s is given both by position and by name", owner, names[i])
        elseif check.is_plain_table(value) and not rawequal(value[1], nil) then
          refuse_options_in(owner, value, names)
        end
        args[names[i]] = value
      end
    end
    for _, name in ipairs(required) do
      if rawequal(args[name], nil) then
        check.fail("%s: %s is missing", owner, name)
      end
    end
    for name, value in pairs(defaults) do
      if rawequal(args[name], nil) then
        args[name] = value
      end
    end
    return args
  end
  check.readers[read] = { signature = signature, defaults = defaults }
  return read
end

return check
