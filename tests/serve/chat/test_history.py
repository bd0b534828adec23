"""Earlier calls, results and reasoning reach each kind of template in the form that it reads."""

import pytest
from tiny_models import byte_tokenizer, tiny_model

from ctx2lora import MultiLoraModel
from ctx2lora.engine.inputs import InputProcessors
from ctx2lora.serve.api import protocol
from ctx2lora.serve.routes import tokenization


def call(id, city):
    return {"id": id, "function": {"name": "f", "arguments": f'{{"city": "{city}"}}'}}


CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Q", "cache_control": {}}]},
    {
        "role": "assistant",
        "content": "A",
        "reasoning": "R",
        "tool_calls": [call("call_1", "Oslo"), call("call_2", "Rome")],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": "warm"},
    {"role": "tool", "tool_call_id": "call_1", "content": "cold"},
]
CALLS = "{% for c in m.tool_calls or [] %}"
OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'


def prompt_for(turn, **fields):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}" + turn + "|{% endfor %}"
    runtime = MultiLoraModel(tiny_model("llama")).runtime
    body = protocol.Tokenize.model_validate({"messages": CHAT} | fields)
    return tokenizer.decode(
        tokenization.tokenize(body, InputProcessors(runtime, tokenizer).for_adapter(None))["tokens"]
    )


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (
            CALLS + "{{ c.function.arguments | tojson }}{% endfor %}{{ m.content }}{{ m.name }}",
            f"Q|{OSLO}{ROME}A|coldf|warmf|",
        ),
        (CALLS + "{{ '' + c.function.arguments }}{% endfor %}", f"|{OSLO}{ROME}|||"),
        (
            "{% if m.content is none %}"
            + CALLS
            + "{{ c.function.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}",
            f"Q|A|{OSLO}{ROME}|cold|warm|",
        ),
        (
            "{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments | tojson }}"
            "{% else %}{{ m.content }}{% endif %}",
            f"Q|{OSLO}|cold|{ROME}|warm|",
        ),
        ("{{ m.reasoning }}{{ m.reasoning_content }}{{ m.thinking }}", "|RRR|||"),
        (
            "{% if m.content is string %}{{ m.content }}{% else %}"
            "{% for p in m.content %}{{ p[p.type] }}{% endfor %}{% endif %}",
            "Q|RA|cold|warm|",
        ),
        (
            "{% if m.content and m.thinking %}{{ raise_exception('one') }}{% endif %}"
            "{{ m.thinking }}",
            "|R\nA|||",
        ),
        ("{{ m.tool_call_id }}", "||call_1|call_2|"),
    ],
    ids=["object", "text", "null", "one call", "reasoning", "parts", "either", "ids"],
)
def test_each_template_gets_its_form(turn, expected):
    assert prompt_for(turn) == expected


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ 'f:' + tools[0].function.description }}", "f:|"),
        ("{{ tools[0].function | tojson }}", '{"name": "f"}|'),
    ],
)
def test_a_function_gets_a_description_only_if_the_template_needs_one(turn, expected):
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert prompt_for(turn, messages=CHAT[:1], tools=tools) == expected


def test_ids_are_shortened_for_a_template_that_takes_no_others():
    check = "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
    _, ids, first, second, _ = prompt_for(
        CALLS + check + "{{ c.id }}{% endfor %}{{ m.tool_call_id }}"
    ).split("|")
    assert (ids, first != second, len(ids)) == (first + second, True, 18)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reasoning_effort": "low"}, "low True|"),
        ({"reasoning_effort": "none"}, "none False|"),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            "low False|",
        ),
        ({}, " |"),
    ],
)
def test_the_reasoning_effort_reaches_the_template(fields, expected):
    assert (
        prompt_for("{{ reasoning_effort }} {{ enable_thinking }}", messages=CHAT[:1], **fields)
        == expected
    )
