-- Prints docs/tutorial.md as a notebook, with a cell for each Lua block and for the prose between them.
local json = require("tycho.models.pretrained.json")

local page, cells = assert(io.open("docs/tutorial.md")):read("*a"), {}

local function add(cell, text)
  cell.id, cell.metadata, cell.source = "cell-" .. #cells + 1, {}, text:match("^%s*(.-)%s*$")
  cells[#cells + 1] = cell.source ~= "" and cell or nil
end

for prose, code in (page .. "```lua\n\n```"):gmatch("(.-)```lua\n(.-)\n```") do
  add({ cell_type = "markdown" }, prose)
  add({ cell_type = "code", execution_count = json.null, outputs = {} }, code)
end

io.write(json.encode({
  cells = cells,
  metadata = { kernelspec = { name = "tycho", display_name = "Tycho", language = "lua" } },
  nbformat = 4,
  nbformat_minor = 5,
}, '{ "outputs": [] }')) -- which tells it that this empty table is a list
