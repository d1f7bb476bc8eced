local ty = require("tycho")

local function resident_mib()
  local file = assert(io.open("/proc/self/statm"))
  local pages = tonumber(file:read("*a"):match(" (%d+)"))
  file:close()
  return pages * 4096 / 2 ^ 20
end

describe("tensors that share huge pages", function()
  it("give their memory back one by one, and leave their neighbours whole", function()
    local tensors = {}
    for i = 1, 400 do
      tensors[i] = ty.full({ 50000 + i }, i)
    end
    local before = resident_mib()
    for i = 1, #tensors do
      if i % 8 ~= 0 then
        tensors[i]:free()
      end
    end
    ty.empty_cache()
    assert.is_true(before - resident_mib() > 60 or os.getenv("TYCHO_SANITIZE") ~= nil)
    local later = ty.zeros(60000)
    for i = 8, #tensors, 8 do
      assert.is_true(tensors[i]:eq(i):all():item())
    end
    assert.equal(0, later:sum():item())
  end)
end)
