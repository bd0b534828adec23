"""How one request's answers are constrained and read."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import regex

from ctx2lora.engine.chat_formats import Calls
from ctx2lora.engine.grammar import Constraint, Grammar, Matcher, grammar_of
from ctx2lora.engine.inputs import Inputs
from ctx2lora.engine.opening import Opening, Stage
from ctx2lora.engine.params import BadOption
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.serve.chat import forced
from ctx2lora.serve.chat.calls import CallParser
from ctx2lora.serve.chat.markup import CALLS_FIELD, MarkupReader, ReasoningThen, leading_block
from ctx2lora.serve.chat.reader import Reader
from ctx2lora.serve.chat.strict import StrictCalls, StrictGuide
from ctx2lora.serve.protocol import ApiError, Chat, Completion, NamedTool


class Plan(NamedTuple):
    new_reader: Callable[[], Reader] = Reader
    matcher: Matcher | None = None
    guide: Constraint | None = None
    shown_tokens: Collection[int] = ()  # the special ones that the reader must see
    end_tokens: Collection[int] = ()


def constrained_field(body: Completion | Chat) -> str | None:
    """The one that gives the grammar. A forced call leaves no content for a format to apply to."""
    wishes = {
        "response_format": body.response_format,
        "structured_outputs": body.structured_outputs,
    }
    if all(wishes.values()):
        raise BadOption("response_format", "send response_format or structured_outputs, not both")
    field = next((name for name, wish in wishes.items() if wish), None)
    if not isinstance(body, Chat):
        return field
    choice, functions = body.tool_choice, body.functions_by_name()
    if isinstance(choice, NamedTool) and choice.function.name not in functions:
        raise BadOption("tool_choice", "tool_choice names a function that tools lacks")
    if choice == "required" and not functions:
        raise BadOption("tool_choice", "tool_choice is required, but there are no tools")
    if field and functions and choice == "auto":
        raise BadOption(field, f"{field} would rule out every call; set tool_choice")
    return field if choice in ("none", "auto") else "tools"


def constrained_plan(body: Completion | Chat, inputs: Inputs, opening: Opening) -> Plan:
    """A grammar writes the content, or the calls, after the reasoning."""
    grammar, new_reader = _grammar_and_reader(body)
    matcher, shown_tokens = inputs.matcher(grammar, opening)
    if opening.stage is Stage.ANSWERING or not isinstance(body, Chat):
        return Plan(new_reader, matcher, shown_tokens=shown_tokens)
    new_outer = _reader_of_our_markup(opening, has_one_block=True, keeps_gap=not grammar.allows_gap)
    return Plan(lambda: ReasoningThen(new_outer(), new_reader()), matcher, None, shown_tokens)


def free_plan(body: Chat, inputs: Inputs, opening: Opening, prompt: list[int]) -> Plan:
    """The model writes what it likes, in its own markup."""
    has_calls = bool(body.tools) and body.tool_choice == "auto"
    own = opening.response_template
    if own is None and not has_calls and opening.reasoning is None:
        return Plan()
    if own is None and has_calls and opening.calls is None:
        raise ApiError(
            400,
            "tool_choice auto needs to find the calls, but the chat template shows no format that "
            "we know, and the tokenizer has no response template; use required, or name a function",
            "tool_choice",
            "unsupported_parameter",
        )
    try:
        if own is not None:
            inputs.rules.tokenizer.get_response_parser(own, prefix="")  # which checks it
    except Exception as error:  # a faulty template fails in many ways
        raise Ctx2LoraError(f"the response template: {first_line(error)}") from None

    calls = _calls_format(opening) if has_calls else None
    parser, guide = _call_parser(body, calls, opening, inputs) if calls else (None, None)
    options: dict[str, Any] = {"calls": parser, "is_parallel": body.parallel_tool_calls}
    fields = own["fields"] if own else opening.calls and opening.calls.other_fields
    if own is not None:
        prefix = _after_the_anchor(own, inputs.decode(prompt, "the prompt"))
        new_reader: Callable[[], Reader] = partial(MarkupReader, own["fields"], prefix, **options)
    else:
        is_simple = not fields and not has_calls
        new_reader = _reader_of_our_markup(opening, fields, has_one_block=is_simple, **options)
    if has_calls:  # whatever is left of a call that cannot be read must reach the content
        shown_tokens = inputs.special_tokens_in(None)
    else:
        markup = json.dumps(fields or leading_block(opening.reasoning), ensure_ascii=False)
        shown_tokens = inputs.special_tokens_in(markup.replace("\\", ""))
    ends = inputs.special_tokens_in(" ".join(calls.end_tokens)) if calls else ()
    return Plan(new_reader, None, guide, shown_tokens, ends)


def _grammar_and_reader(body: Completion | Chat) -> tuple[Grammar, Callable[[], Reader]]:
    if isinstance(body, Chat) and isinstance(body.tool_choice, NamedTool):
        name = body.tool_choice.function.name
        grammar = forced.arguments_grammar(body.functions_by_name()[name])
        return grammar, partial(forced.NamedCallReader, name)
    if isinstance(body, Chat) and body.tool_choice == "required":
        functions = list(body.functions_by_name().values())
        return forced.calls_grammar(functions, body.parallel_tool_calls), forced.ForcedCallsReader
    if body.response_format is None:
        return grammar_of(body.structured_outputs), Reader
    if body.response_format.type == "json_object":
        return grammar_of({"json_object": True}), Reader
    if (described := body.response_format.json_schema) is None or described.schema_ is None:
        raise Ctx2LoraError("json_schema.schema is missing")
    return grammar_of({"json": described.schema_}), Reader


def _reader_of_our_markup(
    opening: Opening, fields: Any = None, **options: Any
) -> Callable[[], Reader]:
    prefix = opening.continued
    if opening.reasoning and opening.stage is Stage.THINKING and opening.written:
        prefix = opening.reasoning.open + prefix
    # Where the template has not put a newline after its marker, the model will.
    follows_a_marker = not opening.continued and opening.written.endswith((">", "]"))
    fields = fields or leading_block(opening.reasoning)
    return partial(MarkupReader, fields, prefix, follows_a_marker=follows_a_marker, **options)


def _after_the_anchor(template: Any, prompt: str) -> str:
    """Without its anchor, the parser would read the users' messages as the model's."""
    anchors = template.get("start_anchor")
    pattern = template.get("start_anchor_pattern") or "|".join(
        map(regex.escape, [anchors] if isinstance(anchors, str) else anchors)
    )
    ends = [found.end() for found in regex.finditer(pattern, prompt, regex.DOTALL)]
    return prompt[ends[-1] :] if ends else ""


def _calls_format(opening: Opening) -> Calls | None:
    """A response template says how to read calls. What else we know of the family still helps."""
    own = opening.response_template
    if own is None or (field := own["fields"].get(CALLS_FIELD)) is None:
        return opening.calls
    known = opening.calls
    if known is None or known.field.get("content") != field.get("content"):
        return Calls(marks=(), field=field)
    return replace(known, field=field, is_unmarked=False)


def _call_parser(
    body: Chat, calls: Calls, opening: Opening, inputs: Inputs
) -> tuple[CallParser, Constraint | None]:
    functions = body.functions_by_name()
    if not (strict := {name: each for name, each in functions.items() if each["strict"]}):
        return CallParser(calls, functions), None
    checks = StrictCalls(strict, calls, inputs)
    return CallParser(calls, functions, checks.fits), StrictGuide(checks, opening, inputs)
