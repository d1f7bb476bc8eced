---Shows values in a notebook. Only a kernel loads this module, which is how a progress bar knows that it is in one.
local base64 = require("tycho.support.base64")
local check = require("tycho.check")
local link = require("tycho.notebook.link")
local native = require("tycho.native")
local Session = require("tycho.repl.session")
local ty = require("tycho")

local display = {}

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" }
local SMALLEST_PICTURE = 8 -- pixels a side; anything smaller says more as numbers
local print = print

local function own_forms(value)
  local metatable = debug.getmetatable(value)
  return metatable and rawget(metatable, "__display")
end

local function is_picture(x)
  local shape = check.is_tensor(x) and x.dtype == "uint8" and x.shape or {}
  return #shape == 3 and shape[1] >= 1 and shape[1] <= 4 and math.min(shape[2], shape[3]) >= SMALLEST_PICTURE
end

---The forms of a value by MIME type, or the text alone of several.
---@param ... any
---@return table<string, any>
function display.forms(...)
  local value, forms = select("#", ...) == 1 and ... or nil, {}
  if is_picture(value) then
    return { ["text/plain"] = check.describe(value), ["image/png"] = base64(ty.image.encode(value, "png")) }
  end
  local given = own_forms(value) and own_forms(value)(value) or {}
  check.type("the result of __display", given, "table")
  for kind, form in pairs(given) do
    local is_text = tostring(kind):find("^text/")
      or tostring(kind):find("xml$")
      or tostring(kind):find("json$")
    forms[kind] = is_text and form or base64(form)
  end
  forms["text/plain"] = forms["text/plain"] or Session.format(...)
  return forms
end

---A function that shows forms where it is first called, and replaces them on each later call.
local function new_place()
  local kind, id = "display_data", ("tycho-%d-%.9f"):format(os.time(), native.now())
  return function(forms)
    link.publish(kind, { data = forms, metadata = {}, transient = { display_id = id } })
    kind = "update_display_data"
  end
end

local places = {}

---Lets the next cell use the same `display_id` for output of its own.
function display.start_cell()
  places = {}
end

local read = check.signature("display", "* display_id?")

---Shows a value as a cell's result is shown. Within a cell, it replaces what had the same `display_id`.
---
---    display(ty.plot.line(losses), { display_id = "loss" })
---@param value any
---@param options? { display_id?: string }
function display.show(value, options, ...)
  local id = read(options, ...).display_id
  local place = places[id] or new_place()
  if id then
    places[id] = place
  end
  place(display.forms(value))
end

---Lua's `print`, which shows figures and the like after the line.
---@param ... any
function display.print(...)
  local plain, rich, count = {}, {}, 0
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    if own_forms(value) then
      rich[#rich + 1] = value
    else
      count = count + 1
      plain[count] = value
    end
  end
  if count > 0 or #rich == 0 then
    print(unpack(plain, 1, count))
  end
  for _, value in ipairs(rich) do
    display.show(value)
  end
end

---@return fun(line?: string, share?: number) draw Without a line, it erases the bar.
function display.new_bar()
  local place = new_place()
  return function(line, share)
    local bar = share and ('<progress value="%.4f"></progress> '):format(share) or ""
    local html = line and ("%s<code>%s</code>"):format(bar, (line:gsub("[&<>]", ENTITIES)))
    place({ ["text/plain"] = line or "", ["text/html"] = html })
  end
end

return display
