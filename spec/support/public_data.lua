-- The public sample files, in the folder that TYCHO_TEST_DATA names.
local busted = require("busted")
local native = require("tycho.native")

local public_data = {}

local root = os.getenv("TYCHO_TEST_DATA")

function public_data.path(name)
  return root .. "/" .. name
end

-- The names in a subfolder that match a pattern, sorted; there must be some.
function public_data.list(folder, pattern)
  local names = {}
  for _, name in ipairs(native.list_folder(public_data.path(folder))) do
    names[#names + 1] = name:match(pattern)
  end
  assert(#names > 0, "no samples match " .. pattern)
  table.sort(names)
  return names
end

-- As `it`, but reports a skip where the files are absent.
function public_data.it(title, body)
  if root and root ~= "" and native.describe_path(root) then
    busted.it(title, body)
  else
    busted.pending(title .. ": no sample files; set TYCHO_TEST_DATA")
  end
end

return public_data
