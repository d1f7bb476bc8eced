---The grammar of Jinja's tags and expressions. A node is a table with a `type`.
local limits = require("tycho.jinja.limits")
local lpeg = require("lpeg")
local strings = require("tycho.jinja.strings")
local values = require("tycho.jinja.values")

local P, R, S, V = lpeg.P, lpeg.R, lpeg.S, lpeg.V
local C, Cc, Cg, Cmt, Cp, Ct = lpeg.C, lpeg.Cc, lpeg.Cg, lpeg.Cmt, lpeg.Cp, lpeg.Ct

local space, digit = S(" \t\n\v\f") ^ 0, R("09")
local letter = R("az", "AZ") + "_"
local identifier = letter * (letter + digit) ^ 0
local tag_end = S("-+") ^ -1 * (P("%}") + "}}")

local function symbol(text)
  return P(text) * space
end

local function keyword(word)
  return P(word) * -(letter + digit) * space
end

local function one_of(words, make)
  local pattern = P(false)
  for word in words:gmatch("%S+") do
    pattern = pattern + make(word) * Cc(word)
  end
  return pattern
end

---Commits to a choice. Failing at once gives a precise message, and keeps parsing linear.
local function expect(pattern, what)
  return pattern
    + P(function(source, at)
      limits.fail("expected %s before %q", what, source:match("^[^\n]*", at):sub(1, 20))
    end)
end

local function closing(bracket)
  return expect(symbol(bracket), '"' .. bracket .. '"')
end

---Builds a node as soon as it is matched, so that captures never nest deeply.
local function build(pattern, make)
  return Cmt(pattern, function(_, at, ...)
    return at, make(...)
  end)
end

---A node whose fields are the pattern's captures, in order. An absent part is captured as false.
local function node(pattern, kind, ...)
  local fields = { ... }
  return build(Cc(kind) * pattern, function(_, ...)
    local made = { type = kind }
    for i, field in ipairs(fields) do
      made[field] = select(i, ...)
    end
    return made
  end)
end

local function optional(pattern)
  return pattern + Cc(false)
end

local function list_of(item)
  return Ct((item * (symbol(",") * item) ^ 0 * symbol(",") ^ -1) ^ -1)
end

-- Literals

local ESCAPES = { a = "\a", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v", ["\n"] = "" }
ESCAPES["\\"], ESCAPES["'"], ESCAPES['"'] = "\\", "'", '"'

local function coded(digits, count, base)
  local pattern = P(true)
  for _ = 1, count do
    pattern = pattern * digits
  end
  return pattern
    / function(text)
      local code = tonumber(text, base)
      return code <= 0x10ffff and strings.from_code(code) or limits.fail("there is no character %s", text)
    end
end

local hex, octal = R("09", "af", "AF"), R("07")
local escape = "x" * coded(hex, 2, 16)
  + "u" * coded(hex, 4, 16)
  + "U" * coded(hex, 8, 16)
  + coded(octal, 3, 8)
  + coded(octal, 2, 8)
  + coded(octal, 1, 8)
  + S("abfnrtv\n\\'\"") / ESCAPES

local function quoted(mark)
  local piece = "\\" * escape + C("\\") + C((1 - S(mark .. "\\")) ^ 1)
  return mark * piece ^ 0 * expect(symbol(mark), "the end of the string")
end

local function read_number(text)
  local number = tonumber((text:gsub("_", "")))
  return text:find("[.eE]") and values.float(number) or values.integer(number)
end

local digits = digit ^ 1 * ("_" * digit ^ 1) ^ 0
local exponent = S("eE") * S("+-") ^ -1 * digits
local literal = node(
  Ct((quoted('"') + quoted("'")) ^ 1) / table.concat
    + digits * ("." * digits) ^ -1 * exponent ^ -1 / read_number * space
    + (keyword("true") + keyword("True")) * Cc(true)
    + (keyword("false") + keyword("False")) * Cc(false)
    + (keyword("none") + keyword("None")) * Cc(values.none),
  "constant",
  "value"
)

-- Expressions

local PRECEDENCE = { ["or"] = 1, ["and"] = 2, ["+"] = 5, ["-"] = 5, ["~"] = 6, ["**"] = 8 }
local NOT, COMPARISON = 3, 4
for operator in ("* / // %"):gmatch("%S+") do
  PRECEDENCE[operator] = 7
end

---Makes a tree of a flat list of operands, operators and "not"s.
local function by_precedence(parts)
  local at = 0
  local function climb(lowest)
    limits.enter()
    at = at + 1
    local left = parts[at] == "not" and { type = "not", operand = climb(NOT) } or parts[at]
    local chain
    while parts[at + 1] and (PRECEDENCE[parts[at + 1]] or COMPARISON) >= lowest do
      at = at + 1
      local operator = parts[at]
      local right = climb((PRECEDENCE[operator] or COMPARISON) + 1)
      if PRECEDENCE[operator] then
        local kind = PRECEDENCE[operator] < NOT and operator or operator == "+" and "add" or "binary"
        left, chain = { type = kind, operator = operator, left = left, right = right }, nil
      else
        chain = chain or { type = "compare", first = left }
        left, chain[#chain + 1] = chain, { operator = operator, operand = right }
      end
    end
    return limits.leave(left)
  end
  return climb(1)
end

---Gives each suffix the expression before it as its subject.
local function attach(subject, suffixes)
  for _, suffix in ipairs(suffixes) do
    subject, suffix.subject = suffix, subject
  end
  return subject
end

local function tuple_or_single(items, comma)
  return (#items ~= 1 or comma) and { type = "tuple", items = items } or items[1]
end

local function tuple_of(item)
  return build(Ct(item * (symbol(",") * item) ^ 0) * optional(C(symbol(","))), tuple_or_single)
end

local name = C(identifier) * space
local variable = -one_of("and or not in is if else", keyword) * name
local expression = expect(V("expression"), "an expression")
local operator = one_of("or and in", keyword)
  + keyword("not") * keyword("in") * Cc("not in")
  + -tag_end * one_of("== != <= >= < > + - ~ ** * // / %", symbol)
local equals = "=" * -P("=") * space
local sign = -tag_end * one_of("- +", symbol)
local no_arguments = Cc({})

local rules = {
  "tag",
  expression = build(V("chain") * Ct(V("condition") ^ 0), attach),
  condition = node(
    keyword("if") * expect(V("chain"), "a condition") * optional(keyword("else") * expression),
    "condition",
    "test",
    "otherwise"
  ),
  chain = build(Ct(V("operand") * (operator * expect(V("operand"), "an expression")) ^ 0), by_precedence),
  operand = (keyword("not") * Cc("not")) ^ 0
    * build(V("signed") * Ct((symbol("|") * V("filter") + V("test") + V("call")) ^ 0), attach),
  signed = node(sign * expect(V("signed"), "an expression"), "unary", "operator", "operand") + V("suffixed"),
  suffixed = build(V("primary") * Ct((V("attribute") + V("subscript") + V("call")) ^ 0), attach),
  primary = literal
    + node(variable, "name", "name")
    + symbol("(") * (tuple_of(V("expression")) + Cc({ type = "tuple", items = {} })) * closing(")")
    + node(symbol("[") * list_of(V("expression")) * closing("]"), "list", "items")
    + node(symbol("{") * list_of(V("expression") * closing(":") * expression) * closing("}"), "dict", "items"),
  attribute = symbol(".") * expect(
    node(name, "attribute", "name")
      + node(node(digits / read_number * space, "constant", "value"), "item", "key"),
    "a name"
  ),
  subscript = symbol("[") * build(
    optional(V("expression"))
      * optional(symbol(":") * Ct(optional(V("expression")) * (symbol(":") * V("expression") ^ -1) ^ -1)),
    function(first, rest)
      return rest and { type = "slice", start = first, stop = rest[1], step = rest[2] }
        or { type = "item", key = first or limits.fail('expected an index before "]"') }
    end
  ) * closing("]"),
  arguments = symbol("(") * list_of(
    Ct(
      Cg(name * equals, "name") * expression
        + Cg(one_of("** *", symbol), "spread") * expression
        + V("expression")
    )
  ) * closing(")"),
  call = node(V("arguments"), "call", "arguments"),
  filter = node(expect(name, "a filter") * (V("arguments") + no_arguments), "filter", "name", "arguments"),
  test = node(
    keyword("is")
      * optional(C(keyword("not")))
      * expect(name, "a test")
      * (V("arguments") + Ct(Ct(V("suffixed"))) + no_arguments),
    "test",
    "negated",
    "name",
    "arguments"
  ),
}

-- Tags

local expressions = expect(tuple_of(V("expression")), "an expression")
local filters = Ct((symbol("|") * V("filter")) ^ 0)
local parameters = symbol("(")
  * list_of(Ct(Cg(name, "name") * Cg(equals * expression, "default") ^ -1))
  * closing(")")
local target = expect(V("target"), "a name")

rules.target = tuple_of(
  node(variable * symbol(".") * name, "attribute", "owner", "name")
    + node(variable, "name", "name")
    + symbol("(") * target * closing(")")
)

local statement = P(false)
for word, parts in pairs({
  ["if"] = { expressions, "test" },
  elif = { expressions, "test" },
  ["for"] = {
    target * expect(keyword("in"), '"in"') * expect(tuple_of(V("chain")), "an expression") * optional(
      keyword("if") * expression
    ),
    "target",
    "source",
    "test",
  },
  set = { target * (equals * expressions + Cc(false) * filters), "target", "value", "filters" },
  with = { list_of(Ct(V("target") * expect(equals, '"="') * expression)), "bindings" },
  macro = { expect(name * parameters, "a name and parameters"), "name", "parameters" },
  call = { (parameters + no_arguments) * expression, "parameters", "call" },
  filter = { Ct(V("filter") * (symbol("|") * V("filter")) ^ 0), "filters" },
}) do
  statement = statement + node(keyword(word) * parts[1], word, unpack(parts, 2))
end
local PLAIN =
  "else endif endfor endset endwith endmacro endcall endfilter generation endgeneration break continue raw"
for word in PLAIN:gmatch("%S+") do
  statement = statement + node(keyword(word), word)
end

local function unknown_tag(word)
  limits.fail('the tag "%s" is not supported', word:sub(1, 60))
end

local control = C(S("-+") ^ -1)
local comment_end = S("-+") ^ -1 * "#}"
rules.tag = "{{"
    * control
    * space
    * node(expressions, "print", "value")
    * expect(C(P("-") ^ -1) * "}}", '"}}"')
  + "{%" * control * space * expect(statement + build(name, unknown_tag), "a tag") * expect(
    control * "%}",
    '"%}"'
  )
  + "{#" * control * (1 - comment_end) ^ 0 * Cc({ type = "comment" }) * expect(control * "#}", '"#}"')

local raw_end = "{%" * control * space * node(keyword("endraw"), "comment") * control * "%}"

return {
  ---Gives the position of the next tag, or of the end.
  text = (1 - "{" * S("{%#")) ^ 0 * Cp(),
  raw_text = (1 - raw_end) ^ 0 * Cp(),
  ---Gives the sign for white space before a tag, its node, the sign after it, and the position that follows.
  tag = P(rules) * Cp(),
  raw_end = raw_end * Cp(),
}
