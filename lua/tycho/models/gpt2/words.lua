---Cuts text into the words that GPT-2's tokenizer merges within. PCRE2 supplies the Unicode classes.
local check = require("tycho.check")
local ffi = require("ffi")
local foreign = require("tycho.support.foreign")

local pcre = foreign.open(
  { "libpcre2-8.so.0" },
  [[
    void *pcre2_compile_8(const char *, size_t, uint32_t, int *, size_t *, void *);
    void *pcre2_match_data_create_8(uint32_t, void *);
    int pcre2_match_8(void *, const char *, size_t, size_t, uint32_t, void *, void *);
    size_t *pcre2_get_ovector_pointer_8(void *);
    size_t pcre2_get_startchar_8(void *);
  ]]
) or check.fail("GPT-2's tokenizer needs PCRE2; install libpcre2-8-0")
---@cast pcre -?

local UTF, NO_UTF_CHECK, ANCHORED = 0x80000, 0x40000000, 0x80000000

-- "_" is Unicode's white space, to which PCRE2's own \s adds a Mongolian separator.
local pattern = ([['(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^_\p{L}\p{N}]+|[_]+(?![^_])|[_]+]]):gsub(
  "_",
  [[\t-\r\x85\p{Z}]]
)
local compiled =
  pcre.pcre2_compile_8(pattern, #pattern, UTF + ANCHORED, ffi.new("int[1]"), ffi.new("size_t[1]"), nil)
local match = pcre.pcre2_match_data_create_8(1, nil)
local bounds = pcre.pcre2_get_ovector_pointer_8(match)

---@param text string
---@return fun(): string?
return function(text)
  local done = 0
  return function()
    if done == #text then
      return nil
    end
    if pcre.pcre2_match_8(compiled, text, #text, done, done > 0 and NO_UTF_CHECK or 0, match, nil) < 0 then
      local at = tonumber(pcre.pcre2_get_startchar_8(match)) + 1
      check.fail("encode: the text is not UTF-8 at byte %d; convert it first, as iconv does", at)
    end
    local first = done + 1
    done = tonumber(bounds[1]) --[[@as integer]]
    return text:sub(first, done)
  end
end
