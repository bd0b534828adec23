# ruff: noqa: RUF001
"""Reasoning and tool calls in each family's markup. tests/clients has the real templates."""

import json

import openai
import pytest
from reciter import Reciter, answer, model_for, reciting_server, reciting_tokenizer

from ctx2lora import Engine, MultiLoraModel
from ctx2lora.serve.api.protocol import ApiError
from ctx2lora.serve.chat import timed
from ctx2lora.serve.chat.forced import ForcedCallsReader
from ctx2lora.serve.chat.markup import MarkupReader

HI = [{"role": "user", "content": "Why <think>"}]
CODE = "  if a < b:\n    say('é </tool_call> </parameter> None')\n"
ARGUMENTS = {"code": CODE, "line": 7, "version": "1.10", "tags": ["a b"], "note": None}
PROPERTIES = {
    "code": {"type": "string"},
    "line": {"type": "integer", "maximum": 9},
    "version": {"$ref": "#/$defs/Version"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["code", "line"]}
SCHEMA |= {"additionalProperties": False, "$defs": {"Version": {"enum": ["1.10", "2"]}}}
TOOLS = [{"type": "function", "function": {"name": "edit-file", "parameters": SCHEMA}}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


def js(value):
    return json.dumps(value, ensure_ascii=False)


def tags(form, arguments):
    def tag(key, value):
        is_text = isinstance(value, str)
        return form.format(key=key, value=value if is_text else js(value), is_text=js(is_text))

    return "".join(tag(*each) for each in arguments.items())


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(each)}" for key, each in sorted(value.items())) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else str(value)


def deepseek(*names):
    return "".join(f"<｜tool▁{name}｜>" for name in names)


def in_deepseek(call):
    return deepseek("calls▁begin", "call▁begin") + call + deepseek("call▁end", "calls▁end")


def in_dsml(call):
    return f"<｜DSML｜tool_calls>\n<｜DSML｜{call}</｜DSML｜invoke>\n</｜DSML｜tool_calls>"


DSML = '<｜DSML｜parameter name="{key}" string="{is_text}">{value}</｜DSML｜parameter>\n'
QWEN = "<parameter={key}>\n{value}\n</parameter>\n"
GLM = "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
THOUGHT = "<think>\nHm.\n</think>\n\n"
# For each family: how it thinks "Hm.", and how it writes a call.
FAMILIES = {
    "hermes": (
        THOUGHT,
        lambda a: f"<tool_call>\n{js({'name': 'edit-file', 'arguments': a})}\n</tool_call>\n",
    ),
    "qwen": (
        THOUGHT,
        lambda a: f"<tool_call>\n<function=edit-file>\n{tags(QWEN, a)}</function>\n</tool_call>\n",
    ),
    "glm": (f"\n{THOUGHT}", lambda a: f"<tool_call>edit-file\n{tags(GLM, a)}</tool_call>"),
    "gemma": (
        "<|channel>thought\nHm.\n<channel|>",
        lambda a: f"<|tool_call>call:edit-file{gemma(a)}<tool_call|>",
    ),
    "llama": ("", lambda a: f"<|python_tag|>{js({'name': 'edit-file', 'parameters': a})}"),
    "nemo": ("", lambda a: f"[TOOL_CALLS]{js([{'name': 'edit-file', 'arguments': a}])}"),
    "mistral": ("[THINK]Hm.[/THINK]", lambda a: f"[TOOL_CALLS]edit-file[ARGS]{js(a)}"),
    "r1": (
        THOUGHT,
        lambda a: in_deepseek(f"function{deepseek('sep')}edit-file\n```json\n{js(a)}\n```"),
    ),
    "v3.1": (THOUGHT, lambda a: in_deepseek(f"edit-file{deepseek('sep')}{js(a)}")),
    "dsml": (THOUGHT, lambda a: in_dsml(f'invoke name="edit-file">\n{tags(DSML, a)}')),
    "gpt-oss": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        lambda a: (
            f"<|channel|>commentary to=functions.edit-file <|constrain|>json<|message|>{js(a)}"
        ),
    ),
}
MARKERS = """
<think> </think> <tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <|channel> <channel|>
<|tool_call> <tool_call|> <|"|> <|python_tag|> [TOOL_CALLS] [ARGS] [THINK] [/THINK] ｜DSML｜
<|channel|> <|message|> <|end|> <|start|> <|constrain|> <|call|> <unused>
"""
SPECIAL = [
    *MARKERS.split(),
    *map(deepseek, ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")),
]
FINAL = "<|channel|>final<|message|>"


def template(family):
    """It only has to show the family's markup. `opens` ends the prompt with that text."""
    thought, call = FAMILIES[family]
    return "{# " + thought + call({"a": 1}) + " #}{{ messages[-1].content }}:{{ opens }}"


@pytest.fixture(scope="module", params=["special", pytest.param("text", marks=pytest.mark.slow)])
def reciter(request, tmp_path_factory):
    tokenizer = reciting_tokenizer(SPECIAL if request.param == "special" else [])
    templates = {family: template(family) for family in FAMILIES}
    with reciting_server(tokenizer, templates, tmp_path_factory.mktemp("adapter")) as made:
        yield made


def parts(reciter, family, *texts, opens="", messages=HI, **options):
    reciter.will_say(*texts)
    options["extra_body"] = {"chat_template_kwargs": {"opens": opens}} | options.get(
        "extra_body", {}
    )
    message = answer(reciter, family, messages, **options).choices[0].message
    calls = [json.loads(call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content, calls


@pytest.mark.parametrize("family", FAMILIES)
def test_reasoning_and_calls_come_back_unaltered(reciter, family):
    thought, call = FAMILIES[family]
    second = {"code": "7", "line": 0}
    expected = [ARGUMENTS] if family == "gpt-oss" else [ARGUMENTS, second]  # it stops after one
    said = thought + "".join(map(call, expected))
    assert parts(reciter, family, said, tools=TOOLS) == ("Hm." if thought else None, None, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_short_stays_whole_in_the_content(reciter, family):
    cut = FAMILIES[family][1]({"code": "abc", "line": 1}).partition("line")[0]
    said = f"Well,\n\n{cut}" if family != "gpt-oss" else cut
    assert parts(reciter, family, said, tools=TOOLS) == (None, said, [])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_strict_call_fits_its_schema(reciter, family):
    thought, call = FAMILIES[family]
    wrong = [ARGUMENTS | {"line": "six"}, ARGUMENTS | {"line": 70}, ARGUMENTS | {"version": "3"}]
    good = ARGUMENTS | {"code": "  x\n"}
    texts = [thought + call(each | {"code": good["code"]}) for each in (*wrong, good)]
    assert parts(reciter, family, *texts, tools=STRICT)[1:] == (None, [good])


def test_what_the_grammar_cannot_hold_between_tags_is_checked_afterwards(reciter):
    said = FAMILIES["qwen"][1]({"line": 1, "code": "x", "note": "too long"})
    assert parts(reciter, "qwen", said, tools=STRICT) == (None, said, [])


CALL = FAMILIES["hermes"][1]({"line": 1}).strip()
STRAY = "<tool_call>\n<function=edit-file>\nstray\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("family", "said", "content", "calls"),
    [
        ("hermes", "\n  Just <think>words</think> <unused>\n", None, 0),
        (
            "hermes",
            f"Ok<tool_call>oops</tool_call>\n{CALL}\nDone.",
            "Ok<tool_call>oops</tool_call>\nDone.",
            1,
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}, "why": "so"}</tool_call>', None, 0),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>', None, 0),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>', None, 0),
        ("hermes", f"One{CALL}\nTwo\n\n{CALL}\n", "One\nTwo", 2),
        ("gpt-oss", "<|channel|>final <|constrain|>JSON<|message|>{}", "{}", 0),
        ("hermes", "<tool_call>" * 70, None, 0),
        ("qwen", STRAY, None, 0),
        ("llama", '{"name": "Bob", "parameters": {}}', None, 0),
        ("llama", '{"name": "edit-file", "parameters": {}}; ' * 2, "; ", 2),
        ("gpt-oss", f"{FINAL}Yes.", "Yes.", 0),
    ],
    ids=lambda value: "",
)
def test_nothing_is_lost(reciter, family, said, content, calls):
    _, found, made = parts(reciter, family, said, tools=TOOLS)
    assert (found, len(made)) == (content or said, calls)


def test_calls_beyond_the_one_that_was_allowed_stay_in_the_content(reciter):
    found = parts(reciter, "hermes", CALL * 2, tools=TOOLS, parallel_tool_calls=False)
    assert found[1:] == (CALL, [{"line": 1}])


@pytest.mark.parametrize("family", ["qwen", "glm"])
def test_a_strict_call_may_print_values_as_python_does(reciter, family):
    properties = {
        "force": {"type": "boolean"},
        "limit": {"type": ["integer", "null"]},
        "step": {"type": "number", "exclusiveMinimum": 0},
        "then": {"$ref": "#"},
    }
    function = {"name": "edit-file", "parameters": {"properties": properties}, "strict": True}
    written = {"force": "True", "limit": "None", "step": "0.00001", "then": {"force": False}}
    said, tools = FAMILIES[family][1](written), [{"type": "function", "function": function}]
    expected = {"force": True, "limit": None, "step": 1e-5, "then": {"force": False}}
    assert parts(reciter, family, said, tools=tools)[1:] == (None, [expected])


@pytest.mark.parametrize("family", ["glm", "gemma", "mistral", "gpt-oss"])
def test_reasoning_needs_no_tools_and_a_grammar_starts_after_it(reciter, family):
    thought = FAMILIES[family][0] + FINAL * (family == "gpt-oss")
    opener, rest = thought.split("Hm.")
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [{"a": 5}]}}}
    for opens, begun in (("", thought), (opener, f"Hm.{rest}")):
        assert parts(reciter, family, begun + "  Yes\n", opens=opens) == ("Hm.", "  Yes\n", [])
        texts = [begun + "Five", begun + '{"a":5}']
        assert parts(reciter, family, *texts, opens=opens, response_format=schema) == (
            "Hm.",
            '{"a":5}',
            [],
        )
    said = thought + js([{"name": "edit-file", "arguments": ARGUMENTS | {"code": ""}}])
    found = parts(reciter, family, said, tools=TOOLS, tool_choice="required")
    assert found == ("Hm.", None, [ARGUMENTS | {"code": ""}])
    # A block that the template has closed is not opened again.
    choice = {"extra_body": {"structured_outputs": {"choice": ["No"]}}}
    assert parts(reciter, family, thought, opens=opener + rest, **choice) == (None, "No", [])


def test_a_continued_message_goes_on_where_it_stood(reciter):
    messages = [*HI, {"role": "assistant", "content": "<think>So"}]
    options = {"messages": messages, "extra_body": {"continue_final_message": True}}
    assert parts(reciter, "hermes", " far.</think>Yes", **options) == (" far.", "Yes", [])


def test_usage_counts_the_reasoning_with_its_markers(reciter):
    reciter.will_say("<think>HHHH</think>YYY")
    usage = answer(reciter, "hermes", HI).usage
    assert (
        usage.completion_tokens - usage.completion_tokens_details.reasoning_tokens == len("YYY") + 1
    )


def test_auto_is_refused_where_no_format_is_known(reciter):
    with pytest.raises(openai.BadRequestError, match="no format that we know"):
        parts(reciter, "base", "", tools=TOOLS)


def test_a_marker_in_the_vocabulary_shows_reasoning_where_the_template_does_not(tmp_path):
    with reciting_server(reciting_tokenizer(["<think>", "</think>"]), {}, tmp_path) as reciter:
        messages = [{"role": "user", "content": "Why?"}]
        assert parts(reciter, "base", "<think>a</think>b", messages=messages) == ("a", "b", [])


def test_a_tokenizers_response_template_comes_first(tmp_path):
    fields = {"thinking": {"open": "[[", "close": "]]"}, "content": {"close": "</s>"}}
    fields["tool_calls"] = {"open": "<unused>", "close": "!", "repeats": True, "content": "json"}
    own = {"start_anchor": ":", "fields": fields}
    tokenizer = reciting_tokenizer(["<unused>"], template("hermes"), response_template=own)
    said = '[[Hm.]]Now.<unused>{"name": "edit-file", "parameters": {"code": "", "line": %d}}!'
    with reciting_server(tokenizer, {}, tmp_path) as reciter:
        found = parts(reciter, "base", said % 70, said % 7, tools=STRICT)
        assert found == ("Hm.", "Now.", [{"code": "", "line": 7}])
        assert parts(reciter, "base", "Hm.]]Yes", opens="[[") == ("Hm.", "Yes", [])


def test_a_response_template_without_calls_still_splits_a_chat_with_tools(tmp_path):
    own = {"start_anchor": ":", "fields": {"thinking": {"open": "[[", "close": "]]"}}}
    with reciting_server(reciting_tokenizer(response_template=own), {}, tmp_path) as reciter:
        assert parts(reciter, "base", "[[Hm.]]Yes", tools=TOOLS) == ("Hm.", "Yes", [])


def test_a_response_template_of_the_published_kind_alters_nothing(tmp_path):
    calls = {
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[\w-]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"
        },
        "transform": {"name": "{name}", "arguments": "{content}"},
    }
    own = {"start_anchor": ":", "fields": {"tool_calls": calls}}
    tokenizer = reciting_tokenizer([], template("qwen"), response_template=own)
    arguments = {"code": "  x\n", "line": 1}
    with reciting_server(tokenizer, {"mistral": template("mistral")}, tmp_path) as reciter:
        said = "Hm.</think>" + FAMILIES["qwen"][1](arguments)
        assert parts(reciter, "base", said, opens="<think>", tools=TOOLS) == (
            "Hm.",
            None,
            [arguments],
        )
        # The newlines after this block are the prompt's, though they could begin a call.
        assert parts(reciter, "base", "Yes", opens=THOUGHT, tools=TOOLS) == (None, "Yes", [])
        # The model's response template does not describe this adapter.
        said = FAMILIES["mistral"][1](arguments)
        assert parts(reciter, "mistral", said, tools=TOOLS) == (None, None, [arguments])


def test_a_response_templates_patterns_cannot_run_without_end(monkeypatch):
    monkeypatch.setattr(timed, "MAX_SECONDS", 0.02)
    empty = {"thinking": {"open_pattern": "(?=a)", "close_pattern": "(?=a)"}}
    reader = MarkupReader(empty, "", timed.Budget())
    assert "".join(part.text for part in reader.feed("banana", True)) == "banana"
    slow = {"thinking": {"open_pattern": r"\w*\w*\w*\w*[xy]\d"}}
    with pytest.raises(ApiError, match="takes too long"):
        list(MarkupReader(slow, "", timed.Budget()).feed("a" * 20_000, True))


def test_the_engine_starts_a_grammar_where_the_reasoning_ends():
    tokenizer = reciting_tokenizer(["<think>", "</think>"], template("hermes"))
    engine = Engine(MultiLoraModel(model_for(tokenizer)), tokenizer)
    options = {"max_new_tokens": 40, "structured_outputs": {"regex": "\n?[0-9]"}}
    with Reciter(tokenizer).reciting() as reciter:
        reciter.will_say("Not 1.</think>five", "Not 1.</think>\n5", "1")
        done = engine.generate(
            [HI, "Why <think>\n", "Why"], chat_template_kwargs={"opens": "<think>"}, **options
        )
    assert [each.text for each in done] == ["Not 1.</think>\n5"] * 2 + ["1"]


@pytest.mark.parametrize("size", [1, 3, 999])
def test_forced_calls_are_read_from_any_pieces(size):
    calls = [("f", {"a": '}\\"{', "b": {"name": "g", "arguments": {}}}), ('g"é', {})]
    text = json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])
    reader, found = ForcedCallsReader(), []
    for at in range(0, len(text), size):
        for kind, piece in reader.feed(text[at : at + size], False):
            if kind == "name":
                found.append([piece, ""])
            else:
                found[-1][1] += piece
    assert found == [[name, json.dumps(arguments)] for name, arguments in calls]
