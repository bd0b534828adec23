"""A request's messages in the form that the chat template reads.

Templates differ in what they expect of earlier calls and reasoning, and many leave out in silence
what they do not expect. So each is tried once on a short conversation.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any

from ctx2lora.checkpoints.generation_config import template_for
from ctx2lora.engine.inputs import InputProcessor, TemplateRefusal
from ctx2lora.engine.text.memo import Memo
from ctx2lora.engine.text.opening import REASONING_FIELDS
from ctx2lora.serve.api.protocol import FunctionCall, Message, Templated, ToolCall

ID_LENGTH = 9  # Mistral's templates take no other
Turn = dict[str, Any]


@dataclass(frozen=True)
class _HistoryForm:
    """How one template wants earlier calls and reasoning to be written."""

    has_text_arguments: bool = False
    has_null_content: bool = False  # it shows calls only if the content beside them is null
    has_short_ids: bool = False
    has_one_call: bool = False  # it shows only one call of a turn
    has_reasoning_parts: bool = False  # it takes reasoning as an item in a list of contents
    joins_content_to_reasoning: bool = False  # beside calls, it takes only one of the two


_forms = Memo[tuple[str, bool], _HistoryForm](64)
_takes_bare_tools = Memo[str, bool](64)
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


def options_for(body: Templated, processor: InputProcessor) -> dict[str, Any]:
    """The template's options. Functions get default fields if the template fails without them."""
    options, template = body.template_options(), template_for(processor.rules.chat_template, True)
    functions = [tool["function"] for tool in body.tools_as_sent()]
    if not template or all(_TOOL_DEFAULTS.keys() <= each.keys() for each in functions):
        return options
    if not _takes_bare_tools.get(template, lambda: _renders_a_bare_tool(processor)):
        options["tools"] = [
            _tool({"name": each["name"]} | _TOOL_DEFAULTS | each) for each in functions
        ]
    return options


def _renders_a_bare_tool(processor: InputProcessor) -> bool:
    chat = [{"role": "user", "content": "Go."}]
    return _try_render(processor, chat, {"tools": [_tool({"name": "probe"})]}) is not None


def _try_render(processor: InputProcessor, chat: list[Turn], options: dict[str, Any]) -> str | None:
    try:
        return processor.render(chat, "the probe", options)
    except TemplateRefusal:
        return None


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def turns_for(
    messages: Sequence[Message], processor: InputProcessor, has_tools: bool
) -> list[Turn]:
    form, template = _HistoryForm(), template_for(processor.rules.chat_template, has_tools)
    if template and any(each.tool_calls or each.thoughts for each in messages):
        form = _forms.get((template, has_tools), lambda: _probe_form(processor, has_tools))
    return _turns(messages, form)


def _turns(messages: Sequence[Message], form: _HistoryForm) -> list[Turn]:
    names = {call.id: call.function.name for each in messages for call in each.tool_calls}
    turns: list[Turn] = []
    for message in _arranged(messages, form):
        names |= {call.id: call.function.name for call in message.tool_calls}  # ids may repeat
        turns.append(_turn(message, form, names.get(message.tool_call_id, "")))
    return turns


def _arranged(messages: Sequence[Message], form: _HistoryForm) -> Iterator[Message]:
    """Most templates show no ids, so results must follow in the order of their calls."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if not (calls := message.tool_calls):
            yield message
            continue
        following = (messages[index] for index in range(at, len(messages)))
        results = list(takewhile(lambda each: each.role == "tool", following))
        at += len(results)
        positions = {call.id: position for position, call in enumerate(calls)}
        results.sort(key=lambda each: positions.get(each.tool_call_id, len(calls)))
        if form.has_null_content and message.text:
            yield message.model_copy(update={"tool_calls": []})
            message = Message(role="assistant", tool_calls=calls)
        if not form.has_one_call:
            yield from (message, *results)
            continue
        for position, call in enumerate(calls):
            first = message.model_copy(update={"tool_calls": [call]})
            yield Message(role="assistant", tool_calls=[call]) if position else first
            yield from results[position : position + 1]
        yield from results[len(calls) :]


def _turn(message: Message, form: _HistoryForm, function_name: str) -> Turn:
    content: Any = message.text
    thoughts = message.thoughts
    if message.tool_calls and thoughts and content and form.joins_content_to_reasoning:
        content, thoughts = "", f"{thoughts}\n{content}"
    if thoughts and form.has_reasoning_parts:
        content = [{"type": "thinking", "thinking": thoughts}, {"type": "text", "text": content}]
    elif message.tool_calls and form.has_null_content:
        content = None
    others = {
        "name": message.name or (function_name if message.role == "tool" else ""),
        "tool_calls": [_call(call, form) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id and _id(message.tool_call_id, form),
        **dict.fromkeys(REASONING_FIELDS, thoughts),
    }
    turn = {"role": message.role.replace("developer", "system"), "content": content}
    return turn | {name: value for name, value in others.items() if value}


def _call(call: ToolCall, form: _HistoryForm) -> dict[str, Any]:
    arguments: Any = call.function.arguments or "{}"
    if not form.has_text_arguments:
        with suppress(ValueError, RecursionError):  # those of a cut-off call stay a text
            arguments = json.loads(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _id(call.id, form), "type": "function", "function": function}


def _id(given: str, form: _HistoryForm) -> str:
    if not form.has_short_ids or (len(given) == ID_LENGTH and given.isalnum()):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:ID_LENGTH]


def _probe_form(processor: InputProcessor, has_tools: bool) -> _HistoryForm:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A."}}}
    function = {"name": "probe", "description": "A probe.", "parameters": parameters}
    options = {"tools": [_tool(function)] if has_tools else None}

    def render(form: _HistoryForm, calls: int = 1, **said: Any) -> str:
        """The prompt after that many calls, or "" if the template refuses it."""
        made = [
            ToolCall(
                id=f"call_{n}",
                function=FunctionCall(name="probe", arguments=f'{{"key": "VALUE{n}"}}'),
            )
            for n in range(calls)
        ]
        messages = [
            Message(role="user", content="Go."),
            Message(role="assistant", tool_calls=made, **said),
        ]
        messages += [Message(role="tool", content="Done.", tool_call_id=call.id) for call in made]
        return _try_render(processor, _turns(messages, form), options) or ""

    def shows_the_call(form: _HistoryForm) -> bool:
        """The arguments must appear, and neither as a Python object nor as a text inside JSON."""
        text = render(form)
        return "VALUE0" in text and "'VALUE0'" not in text and '\\"VALUE0' not in text

    forms = [_HistoryForm(text, null, True) for text, null in product((False, True), repeat=2)]
    form = next(filter(shows_the_call, forms), forms[0])
    if render(any_ids := replace(form, has_short_ids=False)) or not render(form):
        form = any_ids
    if "VALUE0" in render(form) and "VALUE1" not in render(form, calls=2):
        form = replace(form, has_one_call=True)
    if "THOUGHT" not in (thinking := render(form, reasoning="THOUGHT")):
        text = render(in_parts := replace(form, has_reasoning_parts=True), reasoning="THOUGHT")
        if "THOUGHT" in text and "'THOUGHT'" not in text and '"THOUGHT"' not in text:
            form = in_parts
    elif thinking and not render(form, reasoning="THOUGHT", content="Words."):
        form = replace(form, joins_content_to_reasoning=True)
    return form
