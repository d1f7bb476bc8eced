local expect = require("spec.support.expect")
local jinja = require("tycho.jinja")
local json = require("tycho.jinja.json")
local mutate = require("spec.fuzz.mutate")
local samples = require("spec.tokenizers.jinja_samples")
local torch = require("spec.support.torch")

local REFERENCE = [[
import json
from transformers.utils.chat_template_utils import _compile_jinja_template
def render(source):
    try:
        return _compile_jinja_template(source).render(**json.loads(variables))
    except Exception:
        return False
[render(source) for source in sources]
]]

local function differences(sources)
  local wanted = torch.eval(REFERENCE, { sources = { unpack(sources) }, variables = samples.variables })
  local variables, found = json.decode(samples.variables), {}
  for i, source in ipairs(sources) do
    local ok, got = pcall(jinja.render, source, variables)
    if (ok and got) ~= wanted[i] or not (ok or got:find("the chat template")) then
      found[#found + 1] = ("%s\n  gave %s\n  not  %s"):format(source, got, wanted[i] or "an error")
    end
  end
  return table.concat(found, "\n")
end

local function refuses(source, ...)
  expect.error(function()
    jinja.render(source, {})
  end, ...)
end

describe("a template", function()
  torch.it("gives the text of jinja2, or fails as it does", function()
    assert.equal("", differences(samples))
  end)

  torch.it("treats random white space and tags as jinja2 does", function()
    local random, sources = mutate.random(1), {}
    local texts = { "", " ", "\n", "\n ", " \n\n", "a", "a \n\t", "\r\n", " b " }
    local tags = { { "{%", " set a = 1 ", "%}" }, { "{#", " c ", "#}" }, { "{{", " n ", "}}" } }
    local signs = { "", "", "-", "+" }
    for i = 1, 300 do
      sources[i] = texts[random(#texts)]
      for _ = 1, 3 do
        local tag = tags[random(3)]
        local pieces =
          { sources[i], tag[1], signs[random(4)], tag[2], signs[random(4)], tag[3], texts[random(#texts)] }
        sources[i] = table.concat(pieces)
      end
    end
    assert.equal("", differences(sources))
  end)

  torch.it("groups and evaluates random expressions as jinja2 does", function()
    local random, sources = mutate.random(2), {}
    local function pick(words)
      local list = {}
      for word in words:gmatch("[^;]+") do
        list[#list + 1] = word
      end
      return list[random(#list)]
    end
    local function expression(depth)
      if depth == 0 then
        return pick("n;n;x;0;2;-3;true;list;'a';missing;none;list[0];(n is odd)")
      elseif random(3) == 1 then
        return pick("(%s);(not %s);-%s;%s | string;%s | default(1);[%s];(%s is number)"):format(
          expression(depth - 1)
        )
      end
      local operator = pick("+;-;*;//;/;~;and;or;or not;==;<;>=;in;not in;if n else;if 0 else")
      return ("%s %s %s"):format(expression(depth - 1), operator, expression(random(depth) - 1))
    end
    for i = 1, os.getenv("TYCHO_TEST_THOROUGH") and 7000 or 400 do
      sources[i] = "{{ " .. expression(random(3)) .. " }}"
    end
    assert.equal("", differences(sources))
  end)

  it("names the line and the cause of a failure", function()
    refuses("a\n{{ 1 }}\n{{ user.name }}", "jinja_spec.lua", "line 3", "user is undefined")
    refuses("\n{% if (1 %}", "line 2", 'expected ")"')
    refuses("{% for a in b %}\n", "line 1", "{% for %} is never closed")
    refuses("{% import 'a' as b %}", 'the tag "import" is not supported')
    refuses("{{ 1 | wordwrap }}", "the filter 'wordwrap' is not supported")
    refuses("{{ raise_exception('bad\27[2J') }}", "refuses these messages: bad [2J")
  end)

  it("reaches nothing but its inputs", function()
    local names = "os, _G, require, ''.rep, ''.format.run, [].kind, "
      .. "{}.keys.kind, range.run, namespace().items, none.kind,"
      .. " ''.__class__, loop.accepted, loop.at, ('a' | safe).text, 1.5.number"
    local source = ("{%% for i in [1] %%}{{ [%s] | select('defined') | list }}{%% endfor %%}"):format(names)
    assert.equal("[]", jinja.render(source, {}))
    expect.error(function()
      jinja.render("", { message = { reply = print } })
    end, "reply holds a function")
  end)

  it("is refused past its limits, and the next one runs", function()
    local function doubling(start, step)
      return ("{%% set ns = namespace(a=%s) %%}{%% for i in range(60) %%}{%% set ns.a = %s %%}{%% endfor %%}"):format(
        start,
        step
      )
    end
    for source, reason in pairs({
      ["{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"] = "steps",
      ["{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"] = "levels deep",
      ["{{ 'a' * 2 ** 40 }}"] = "more than 64 MiB",
      ["{{ [0] * 2 ** 40 }}"] = "steps",
      ["{{ 9 ** (9 ** 9) }}"] = "beyond 2^53",
      ["{% set a = 'a' * 9999 %}{% for b in a %}{{ a }}{% endfor %}"] = "more than 64 MiB",
      ["{% set a = 'a' * 9999 %}{{ a.replace('a', a) }}"] = "more than 64 MiB",
      [doubling("'a'", "ns.a ~ ns.a")] = "more than 64 MiB",
      [doubling("1", "[ns.a, ns.a]") .. "{{ ns.a | tojson }}"] = "steps",
      [doubling("1", "[ns.a, 'a' * (2 ** 24 + i)]")] = "too much memory",
      ["{{ " .. ("("):rep(5000)] = "nests too deeply",
      ["{{ 1" .. (" + 1"):rep(5000) .. " }}"] = "levels deep",
      [("{% if 1 %}"):rep(5000)] = "levels deep",
      [("a"):rep(2 ^ 20 + 1)] = "longer than",
    }) do
      refuses(source, reason)
      assert.equal("2", jinja.render("{{ 1 + 1 }}", {}))
    end
  end)
end)
