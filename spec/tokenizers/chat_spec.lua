-- luacheck: no max line length
local chat = require("tycho.tokenizers.chat")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")

local tokenizer = {
  chat_template = shell.read("spec/tokenizers/tools_template.jinja"),
  special_tokens_map = { bos_token = "<s>", eos_token = "</s>" },
}
local hello = { { role = "user", content = "Hello" } }

local function fails(messages, options, ...)
  expect.error(function()
    chat.apply(tokenizer, messages, options)
  end, ...)
end

describe("apply_chat_template", function()
  torch.it("gives the prompts of transformers", function()
    local cases = [==[[
      [[{"role": "system", "content": " Be brief. "}, {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "é?"}]}],
       {"add_generation_prompt": true, "enable_thinking": false}],
      [[{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>x</think> b", "thinking": "old"},
        {"role": "user", "content": "c"},
        {"role": "assistant", "content": null, "reasoning": "\nnew\n", "tool_calls": [
          {"function": {"name": "area", "arguments": {"width": 2.0, "unit": "it's", "exact": true, "holes": [], "of": {}}}}]},
        {"role": "tool", "content": "4"}],
       {"tools": [{"function": {"parameters": {"z": [], "a": {}, "m": null}, "name": "area"}}, {"function": {"name": "now"}}]}],
      [[{"role": "user", "content": "a"}, {"role": "assistant", "content": "It is "}], {"continue_final_message": true}],
      [[{"role": "user", "content": [{"type": "text", "text": "cut "}]}], {"continue_final_message": true, "bos_token": "^"}],
      [[{"role": "assistant", "content": "", "thinking": "Hm"}], {"continue_final_message": "thinking"}]
    ]]==]
    local wanted = torch.eval(
      [[
import json, tokenizers, transformers
t = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), bos_token="<s>", eos_token="</s>")
[t.apply_chat_template(messages, chat_template=template, tokenize=False, **options) for messages, options in json.loads(cases)]
]],
      { cases = cases, template = tokenizer.chat_template }
    )
    local got = {}
    for i, case in ipairs(chat.parse_json(cases)) do
      got[i] = chat.apply(tokenizer, case[1], case[2])
    end
    assert.same(wanted, got)
  end)

  it("never evaluates a message, nor changes one", function()
    local text = "{{ 7 * 7 }}{% endfor %}{# %s %1 {0}"
    local messages = { { role = "user", content = text } }
    assert.equal("<s>\n[USER]" .. text, chat.apply(tokenizer, messages, { continue_final_message = true }))
    assert.same({ { role = "user", content = text } }, messages)
  end)

  it("writes a tool from Lua's tables in the usual order, with its empty objects", function()
    local properties = {
      unit = { enum = {}, type = "string" },
      city = { description = "d", type = "string" },
      at = { items = {} },
    }
    local parameters = { required = { "city" }, properties = properties, type = "object" }
    local tools = {
      { ["function"] = { parameters = parameters, description = "d", name = "f" }, type = "function" },
      {
        parameters = { properties = {}, required = {} },
        extra = setmetatable({}, { __jsontype = "object" }),
      },
    }
    assert.equal(
      '[{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object", "properties": '
        .. '{"city": {"type": "string", "description": "d"}, "at": {"items": {}}, "unit": {"type": "string", "enum": []}}, '
        .. '"required": ["city"]}}}, {"parameters": {"properties": {}, "required": []}, "extra": {}}]',
      chat.apply(tokenizer, hello, { tools = tools, chat_template = "{{ tools | tojson }}" })
    )
  end)

  it("chooses among named templates", function()
    local several = { chat_template = { default = "{{ 1 }}", tool_use = "{{ 2 }}", rag = "{{ 3 }}" } }
    assert.equal("1", chat.apply(several, hello))
    assert.equal("2", chat.apply(several, hello, { tools = { { name = "f" } } }))
    assert.equal("3", chat.apply(several, hello, { chat_template = "rag" }))
    expect.error(function()
      chat.apply(several, hello, { chat_template = "rga" })
    end, "default, rag, tool_use")
    expect.error(function()
      chat.apply({}, hello)
    end, "has no chat template")
  end)

  it("takes a long conversation", function()
    local messages = {}
    for i = 1, 5000 do
      messages[i] = { role = i % 2 == 1 and "user" or "assistant", content = ("é "):rep(200) .. i }
    end
    assert.equal("é 5000</s>\n", chat.apply(tokenizer, messages):sub(-12))
  end)

  it("says what is wrong with its arguments", function()
    local cycle = { role = "user" }
    cycle.content = { cycle }
    fails("Hello", nil, "messages must be a list")
    fails(hello[1], nil, "messages must be a list")
    fails({ hello }, nil, "messages[1] must be a table such as")
    fails({}, nil, "no messages")
    fails({ hello[1], nil, hello[1] }, nil, "hole at 2")
    fails({ cycle }, nil, "holds itself")
    fails({ { role = "robot", content = "" } }, nil, "refuses these messages: no such role: robot")
    fails(hello, { tokenize = true }, "tokenize is not an option")
    fails(hello, { add_generation_prompt = true, continue_final_message = true }, "exclude each other")
    fails(hello, { tools = { name = "f" } }, "tools must be a list")
    expect.error(function()
      chat.parse_json('{"a": }')
    end, "is not JSON")
  end)
end)
