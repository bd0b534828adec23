# ruff: noqa: RUF001
"""Round trips through the families' real chat templates, which llama.cpp's sources collect.

A template writes the model's turn, and a scripted model recites that in random pieces. The client
sends the answer back, and the next prompt must be what the template makes of the original turn.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from reciter import answer, reciting_server, reciting_tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = Path(__file__).parents[2] / "build" / "llama-cpp-source" / "models" / "templates"
DEEPSEEK_END = "<｜end▁of▁sentence｜>"


class Family(NamedTuple):
    end: str  # the token at which the model stops
    thinks: bool = False  # whether the template shows a turn's reasoning
    calls: int = 2  # in a turn
    speaks: bool = True  # whether it shows content before the calls


FAMILIES = {
    "meta-llama-Llama-3.1-8B-Instruct": Family("<|eot_id|>", calls=1, speaks=False),
    "meta-llama-Llama-3.2-3B-Instruct": Family("<|eot_id|>", calls=1, speaks=False),
    "mistralai-Mistral-Nemo-Instruct-2407": Family("</s>", speaks=False),
    "Mistral-Small-3.2-24B-Instruct-2506": Family("</s>", speaks=False),
    "mistralai-Ministral-3-14B-Reasoning-2512": Family("</s>", thinks=True),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": Family("<|im_end|>", speaks=False),
    "Qwen-Qwen2.5-7B-Instruct": Family("<|im_end|>"),
    "Qwen-Qwen3-0.6B": Family("<|im_end|>", thinks=True),
    "Qwen3-Coder": Family("<|im_end|>"),
    "Qwen3.5-4B": Family("<|im_end|>", thinks=True),
    "google-gemma-4-31B-it": Family("<|tool_response>", thinks=True, speaks=False),
    "GLM-4.6": Family("<|observation|>", thinks=True),
    "GLM-4.7-Flash": Family("<|observation|>", thinks=True),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": Family(DEEPSEEK_END, speaks=False),
    "deepseek-ai-DeepSeek-V3.1": Family(DEEPSEEK_END),
    "deepseek-ai-DeepSeek-V3.2": Family(DEEPSEEK_END, thinks=True),
    "deepseek-ai-DeepSeek-V4": Family(DEEPSEEK_END, thinks=True),
    "openai-gpt-oss-120b": Family("<|call|>", thinks=True, calls=1, speaks=False),
}
PROPERTIES = {
    "code": {"type": "string", "description": "The new text."},
    "line": {"type": "integer", "description": "Where."},
    "options": {"type": "object", "description": "How."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["code"]}
FUNCTION = {"name": "edit_file", "description": "Edits.", "parameters": PARAMETERS}
ARGUMENTS = [
    {
        "code": '  if a < b:\n    say("é\\n")\n',
        "line": 7,
        "options": {"at": [1.5, True, None, "x"]},
    },
    {"code": "007"},
]
ASK = [{"role": "user", "content": "Mend it."}]


def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture(scope="module", params=["special", "text"])
def reciter(request, tmp_path_factory):
    templates = {name: source(name) for name in FAMILIES}
    shapes = (
        r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_\w+)>|｜DSML｜"
    )
    markers = sorted(set(re.findall(shapes, " ".join(templates.values()))))
    tokenizer = reciting_tokenizer(markers if request.param == "special" else ())
    with reciting_server(tokenizer, templates, tmp_path_factory.mktemp("adapter")) as made:
        yield made


def options_for(name):
    return {"enable_thinking": FAMILIES[name].thinks, "date_string": "1 May 2026"}


def rendered(name, messages, tools):
    variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    options = {"chat_template": source(name), "tools": tools} | variables | options_for(name)
    return render_jinja_template([messages], **options)[0][0]


def turn_and_results(name, ids, thinks):
    """As that family's own documentation passes them to its template."""
    family, is_r1 = FAMILIES[name], "R1" in name
    functions = (
        {"name": "edit_file", "arguments": json.dumps(each, ensure_ascii=False) if is_r1 else each}
        for each in ARGUMENTS
    )
    calls = [
        {"id": id, "type": "function", "function": f} for id, f in zip(ids, functions, strict=False)
    ]
    turn = {
        "role": "assistant",
        "content": None if is_r1 else "On it." * family.speaks,
        "tool_calls": calls,
    }
    if thinks and "Ministral" in name:
        turn["content"] = [
            {"type": "thinking", "thinking": "Hm."},
            {"type": "text", "text": "On it."},
        ]
    elif thinks:
        turn |= {"reasoning_content": "Hm.", "thinking": "Hm."}
    return [
        turn,
        *(
            {"role": "tool", "tool_call_id": id, "content": f"Done {n}."}
            for n, id in enumerate(ids)
        ),
    ]


def script(name, history, tools, ids, thinks):
    """What the model writes after the prompt, by the template's own account."""
    prompt = rendered(name, history, tools)
    whole = rendered(name, history + turn_and_results(name, ids, thinks), tools)
    shared = next((at for at, each in enumerate(prompt) if whole[at] != each), len(prompt))
    said = whole[shared:].partition(FAMILIES[name].end)[0]
    if "R1" in name:  # its prompt opens a block that its history leaves out
        return "Hm.</think><" + said[said.index("｜tool▁calls▁begin") :]
    return said


@pytest.mark.parametrize("is_strict", [False, True], ids=["free", "strict"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_next_prompt_shows_the_turn_as_the_model_wrote_it(reciter, name, is_strict):
    family = FAMILIES[name]
    tools = [{"type": "function", "function": FUNCTION | ({"strict": True} if is_strict else {})}]
    options = {"tools": tools, "extra_body": {"chat_template_kwargs": options_for(name)}}
    ids = ["abcdefgh0", "abcdefgh1"][: family.calls]
    reciter.will_say(script(name, ASK, tools, ids, family.thinks))
    choice = answer(reciter, name, ASK, **options).choices[0]
    calls = choice.message.tool_calls or []
    assert [json.loads(call.function.arguments) for call in calls] == ARGUMENTS[: family.calls]
    assert (choice.finish_reason, reciter.prompts[-1]) == ("tool_calls", rendered(name, ASK, tools))
    if "abcdefgh0" not in reciter.texts[0].decode():  # so the ids are the server's
        ids = [call.id for call in calls]

    _, *results = expected = turn_and_results(name, ids, family.thinks)
    reciter.will_say("")
    answer(reciter, name, [*ASK, choice.message, *results], **options)
    assert reciter.prompts[-1] == rendered(name, ASK + expected, tools)


NAME, TOOLS = "Qwen3.5-4B", [{"type": "function", "function": FUNCTION}]
CALLS = script(NAME, ASK, TOOLS, ["a", "b"], thinks=True)


def test_openais_client_runs_two_turns_of_tools(reciter):
    history, options = list(ASK), {"model": NAME, "tools": TOOLS, "temperature": 0}
    reciter.will_say(CALLS)
    for _ in range(2):
        with reciter.client.chat.completions.stream(messages=history, **options) as stream:
            history.append(message := stream.get_final_completion().choices[0].message)
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        history += [
            {"role": "tool", "tool_call_id": c.id, "content": "Ok"} for c in message.tool_calls
        ]
    reciter.will_say("So.\n</think>\n\nMended.")
    done = reciter.client.chat.completions.create(messages=history, **options).choices[0]
    assert (done.message.reasoning, done.message.content, done.finish_reason) == (
        "So.",
        "Mended.",
        "stop",
    )
    assert reciter.prompts[-1].count(CALLS) == 2


def test_langchain_runs_two_turns_of_tools(reciter):
    chat = ChatOpenAI(base_url=reciter.url, api_key="x", model=NAME, temperature=0).bind_tools(
        TOOLS
    )
    history = [HumanMessage("Mend it.")]
    reciter.will_say(CALLS)
    for ask in (
        chat.invoke,
        lambda history: sum((chunks := [*chat.stream(history)])[1:], chunks[0]),
    ):
        history.append(message := ask(history))
        assert [call["args"] for call in message.tool_calls] == ARGUMENTS
        history += [ToolMessage("Ok", tool_call_id=call["id"]) for call in message.tool_calls]
    reciter.will_say("So.\n</think>\n\nMended.")
    assert chat.invoke(history).content == "Mended."
    assert reciter.prompts[-1].count(CALLS.partition("</think>")[2]) == 2  # it keeps no reasoning
