---Whether a regular expression of peft's matches the whole of a name. PCRE2 reads them as Python does.
local check = require("tycho.check")
local ffi = require("ffi")
local foreign = require("tycho.support.foreign")

local pcre = foreign.open(
  { "libpcre2-8.so.0" },
  [[
    void *pcre2_compile_8(const char *, size_t, uint32_t, int *, size_t *, void *);
    void *pcre2_match_data_create_8(uint32_t, void *);
    int pcre2_match_8(void *, const char *, size_t, size_t, uint32_t, void *, void *);
    void pcre2_match_data_free_8(void *);
    void pcre2_code_free_8(void *);
  ]]
) or check.fail("nn.lora: regular expressions need PCRE2; install libpcre2-8-0, or give a list of names")
---@cast pcre -?

local ANCHORED_AT_BOTH_ENDS, NO_MATCH = 0x80000000 + 0x20000000, -1

---@param pattern string
---@param name string
---@return boolean
return function(pattern, name)
  local code = pcre.pcre2_compile_8(
    pattern,
    #pattern,
    ANCHORED_AT_BOTH_ENDS,
    ffi.new("int[1]"),
    ffi.new("size_t[1]"),
    nil
  )
  if code == nil then
    check.fail("nn.lora: %s is not a regular expression", check.describe(pattern))
  end
  local found = pcre.pcre2_match_data_create_8(1, nil)
  local result = pcre.pcre2_match_8(code, name, #name, 0, 0, found, nil)
  pcre.pcre2_match_data_free_8(found)
  pcre.pcre2_code_free_8(code)
  if result < NO_MATCH then
    check.fail("nn.lora: the regular expression %s takes too long", check.describe(pattern))
  end
  return result > NO_MATCH
end
