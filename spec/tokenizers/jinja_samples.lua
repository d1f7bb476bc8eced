-- Small templates whose text, or failure, must be that of jinja2, with the variables to give them as JSON.
-- luacheck: no max line length
local samples = {}

samples.variables =
  [[{"n": 7, "x": 2.0, "nothing": null, "word": " Él dit \"l'été\"\u00a0\n", "list": [3, 1, 2],
  "people": [{"name": "bo", "age": 3}, {"name": "Al", "age": 3}, {"name": "cy", "age": 1, "pet": {"kind": "cat"}}],
  "map": {"b": 1, "a": [], "items": {}, "C": 1e-7, "😀": "\t\u0001\u007f"}}]]

local EXPRESSIONS = [==[
1 + 2 * 3 - 4 // 3, 7 / 2, 4 / 2, -7 // 2, -7 % 3, 7 % -3, 2 ** 10, 2 ** -1, 2 ** 3 ** 2, 7.5 // 2, 1_000, true + 1
x, 0.1 + 0.2, 1e15, 1e16, 1.5e-5, 0.0001, 123456.789, -0.0, 1e22, x * 1e308, -n | abs, +n, - - n
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, true == 1, "a" < "b", [1, 2] < [1, 3], [1] == (1,), {"a": 1, "b": 2} == {"b": 2, "a": 1}
not 1 == 2, not n in list, n not in list, 0 or "" or "z", 1 and [], not not x, 1 ~ 2 * 3, "a" if 0 else "b" if 0 else "c"
"a" 'b', "\n\t\\\'\x41\u00e9\U0001F600\101\d", "}}", '%}', (), (1,), [1, 2,], {"a": {"b": 1}}, {1: 2, 1.0: 3}
word, map, [nothing, true, none], "it's", "\u200b\u00ad\u0085é", [missing]
word | length, word[1], word[-2], word[1:4], word[::-1], word[5:1:-2], word[99:], word[-99:2], "abc"[1:], "abc"[2:1], "abc"[:0]
list[1:], list[:-1], list[::2], list[::-1], list[-1], list[7] is defined, list.0, list[none:2], list * 2, 2 * "ab", list + [4]
word.strip(), word.lstrip(" É"), word.rstrip(), word | trim, word.upper(), word.lower(), "ß".upper(), word.title(), word | title
word.split(), word.split("t"), word.split(none, 1), word.split("t", maxsplit=1), word.rsplit("t", 1), word.rsplit(none, 1), "".split(",")
word.replace("t", "%1"), word.replace("t", "", 1), "ab".replace("", "-"), word | replace("é", 1), "hELLO".capitalize()
word.startswith(" É"), word.endswith(("x", "\n")), word.endswith(""), word.find("d"), word.rfind("t"), word.find("z"), word.count("t")
"a\r\nb\n\nc\n".splitlines(), "a=b=c".partition("="), "a=b=c".rpartition("="), "ab".removeprefix("a"), "ab".removesuffix("b")
"-".join(["a", "b"]), "{} {}{{}}".format(1, "a"), "{1}{k}".format(0, x, k=2), "%s=%03d %.2f%%" % ("a", n, x), "%s" | format(list)
map.items is mapping, map["items"], map.keys() | list, map.values() | list, map.items() | list, map.get("z"), map.get("z", false)
"b" in map, "z" in missing, "t" in word, "" in "", list.index(2), list.count(9), nothing.a is defined, map.z | default("d"), 0 | default(1, true)
map | tojson, map | tojson(indent=2), map | tojson(true), map | tojson(sort_keys=true, separators=(",", ":")), "<&'>" | tojson
people | tojson(indent="\t"), list | tojson(indent=0), {1: none, none: x, true: (1,)} | tojson, word | tojson
map | dictsort, map | dictsort(true, reverse=true), {"a": 2, "b": 1} | dictsort(by="value"), map | items | list, missing | items | list
people | sort(attribute="name"), people | sort(attribute="age", reverse=true), people | sort(attribute="age,name"), list | sort
people | map(attribute="pet.kind", default="-") | list
people | map(attribute="age") | unique | list, ["a", "A"] | unique | list, ["a"] | map("upper") | list, nothing | map("upper") | list
people | selectattr("pet") | list, people | rejectattr("age", "gt", 1) | list, list | select("odd") | list, list | reject("in", [1]) | list
1 if list | select("none") else 0, list | first, list | last, [] | first is defined, list | reverse | list, "ab" | reverse, map | list
list | join, people | join("/", attribute="name"), list | sum, list | min, people | max(attribute="age"), missing | length
"3.7" | int, "x" | int(5), 3.9 | int, "2" | float, n | float, nothing | int, x | string, "a\n\nb" | indent, "a\n\nb\n" | indent(1, true, true)
("<" + "<" | safe + ">") ~ "<" ~ ("<" | safe) ~ "<a href='&'>" | e
range(3) | list, range(1, 9, 3) | list, range(3, 0, -1) | list, dict(a=1, **{"b": 2}), dict(map, b=5), range(*[1, 3]) | list
n is divisibleby 7, n is divisibleby(2), n is not even, n is eq 7, nothing is sameas none, 0 is sameas false, "a" is lower, "A1" is upper
strftime_now("%Y %%") | length, "x" if missing, missing == missing, missing ~ "a"
missing.a
missing + 1
missing()
"a" + 1
"a" + nothing
1 / 0
nothing | length
list | select | length
missing | tojson
list.append(1)
map.update({})
list.pop()
1 < "a"
1 in "a"
word.split("")
word.strip(1)
word | nonsense
word | trim(1, 2)
range(200000)
raise_exception("no")
1 +
[1
"a
1 2
]==]

for line in EXPRESSIONS:gmatch("[^\n]+") do
  samples[#samples + 1] = "{{ " .. line .. " }}"
end

local TESTS =
  "defined undefined none boolean true false integer float number string mapping sequence iterable callable"
for test in TESTS:gmatch("%S+") do
  samples[#samples + 1] = ("{%% for v in [missing, none, true, false, 0, x, word, list, map, (), range, list | select] %%}{{ v is %s }}{%% endfor %%}"):format(
    test
  )
end

for _, sample in ipairs({
  "a\r\n  {% if 1 %}\r  b\n\t{% endif %}  \n c {% if 1 %} d {% endif %}\n\n",
  "  {# note #}\n  {{ 1 }}\n {%+ if 1 +%}\n {%- endif -%} \n\u{a0}x\u{a0} {{- 2 -}} \n{#- a -#} y {#+ b +#}\n",
  "{% if 1 %}\n  {% if 1 %}  {% endif %}\n\n{% endif %}{{ 5 %2 }}{{ 5 -}}{% set a = 5 -%} { } {{ '{{' }}",
  " {% raw %}\n{{ a }}{% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
  "{% for i in list %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length,"
    .. " loop.previtem, loop.nextitem, loop.cycle(1, 2), loop.changed(i > 2) }}{% endfor %}",
  "{% for i in list if i > 1 %}{{ i }}{{ loop.length }}{% else %}no{% endfor %}{% for i in missing %}{% else %}no{% endfor %}",
  "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}{{ i }}{% endfor %}",
  "{% for i in list %}{% break %}{% else %}else{% endfor %}",
  "{% for i in list %}{% for j in [] %}{% else %}{% break %}{% endfor %}{{ i }}{% endfor %}",
  "{% for k, (a, b) in {'k': 'xy'}.items() %}{{ k, a, b }}{% endfor %}{% set p, q = 1, 2 %}{{ q }}",
  "{% set a = 1 %}{% for i in list %}{{ a }}{% set a = i %}{{ a }}{% endfor %}{{ a }}{% if 1 %}{% set a = 5 %}{% endif %}{{ a }}",
  "{% set ns = namespace(done=false) %}{% for i in list if not ns.done %}{{ i }}{% set ns.done = true %}{% endfor %}",
  "{% set odd = list | select('odd') %}{{ odd | list }}{{ odd | list }}",
  "{% macro m(a, b=a + 1, c=false) %}{{ a, b, c, n, i is defined }}{% endmacro %}{% for i in [1] %}{{ m(1) }}{{ m(c=1, a=2) }}{% endfor %}",
  "{% macro down(k) %}{{ k }}{{ down(k - 1) if k }}{% endmacro %}{{ down(30) | length }}",
  "{% macro m() %}{{ varargs, kwargs }}<{{ caller(2) }}>{% endmacro %}{% call(v) m(1, z=2) %}{{ v * n }}{% endcall %}",
  "{% set a | upper | trim %} x{{ n }} {% endset %}{{ a }}{% filter replace('a', 'b') %}aa{% endfilter %}",
  "{% with a = 1, n = n + 1 %}{{ a + n }}{% endwith %}{{ a }}{% generation %}{% set n = 0 %}{{ n }}{% endgeneration %}{{ n }}",
  "{% set map.a = 1 %}",
  "{% for a, b in [[1]] %}{% endfor %}",
  "{% for a in nothing %}{% endfor %}",
  "{% if 1 %}",
  "{% endif %}",
  "{% if 1 %}{% else %}{% else %}{% endif %}",
  "{% break %}",
  "{% raw %}a",
  "{# open",
  "{% include 'a' %}",
}) do
  samples[#samples + 1] = sample
end

return samples
