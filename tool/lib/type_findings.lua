-- type_findings.lua REPORT FILE...: prints what lua-language-server's report says of the files.
local json = require("cjson")

local report = assert(io.open(arg[1]))
local findings = json.decode(report:read("*a"))
report:close()

local count = 0
for i = 2, #arg do
  for uri, list in pairs(findings) do
    if uri:sub(-#arg[i] - 1) == "/" .. arg[i] then
      for _, finding in ipairs(list) do
        local message = finding.message:match("[^\n]*")
        print(("%s:%d: %s [%s]"):format(arg[i], finding.range.start.line + 1, message, finding.code))
        count = count + 1
      end
    end
  end
end
os.exit(count == 0 and 0 or 1)
