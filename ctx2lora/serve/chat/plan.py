"""How one request's answers are constrained and read."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ctx2lora.engine.inputs import InputProcessor
from ctx2lora.engine.params import BadOption
from ctx2lora.engine.text.chat_formats import Calls, Tags
from ctx2lora.engine.text.grammar import Constraint, Grammar, GrammarMatcher, parse_grammar
from ctx2lora.engine.text.opening import REASONING_FIELDS, Opening, Stage
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.serve.api.protocol import (
    ApiError,
    ChatBody,
    GenerationBody,
    NamedTool,
)
from ctx2lora.serve.chat import forced
from ctx2lora.serve.chat.calls import CallParser, marker_pattern
from ctx2lora.serve.chat.markup import (
    CALLS_FIELD,
    MarkupReader,
    ReasoningThen,
    leading_block,
)
from ctx2lora.serve.chat.reader import AnswerReader
from ctx2lora.serve.chat.strict import StrictCalls, StrictGuide
from ctx2lora.serve.chat.timed import Budget


class AnswerPlan(NamedTuple):
    new_reader: Callable[[], AnswerReader] = AnswerReader
    matcher: GrammarMatcher | None = None
    guide: Constraint | None = None
    shown_tokens: Collection[int] = ()  # the special tokens that the reader must see
    end_tokens: Collection[int] = ()


def constrained_field(body: GenerationBody) -> str | None:
    """The body's field that gives the grammar, if any does.

    A forced call wins over a format, since it leaves no content for the format to apply to.
    """
    formats = {
        "response_format": body.response_format,
        "structured_outputs": body.structured_outputs,
    }
    if all(formats.values()):
        raise BadOption("response_format", "send response_format or structured_outputs, not both")
    field = next((name for name, value in formats.items() if value), None)
    if not isinstance(body, ChatBody):
        return field
    choice, functions = body.tool_choice, body.functions_by_name()
    if isinstance(choice, NamedTool) and choice.function.name not in functions:
        raise BadOption("tool_choice", "tool_choice names a function that tools lacks")
    if choice == "required" and not functions:
        raise BadOption("tool_choice", "tool_choice is required, but there are no tools")
    if field and functions and choice == "auto":
        raise BadOption(field, f"{field} would rule out every call; set tool_choice")
    return field if choice in ("none", "auto") else "tools"


def constrained_plan(
    body: GenerationBody, processor: InputProcessor, opening: Opening
) -> AnswerPlan:
    """A grammar writes the content, or the calls, after the reasoning."""
    grammar, new_reader = _grammar_and_reader(body)
    matcher, shown_tokens = processor.matcher(grammar, opening)
    if opening.stage is Stage.ANSWERING or not isinstance(body, ChatBody):
        return AnswerPlan(new_reader, matcher, shown_tokens=shown_tokens)
    new_outer = partial(
        MarkupReader,
        leading_block(opening.reasoning),
        _answer_prefix(opening),
        Budget(),
        follows_a_marker=opening.follows_a_marker,
        has_one_block=True,
        keeps_gap=not grammar.allows_gap,
    )
    return AnswerPlan(lambda: ReasoningThen(new_outer(), new_reader()), matcher, None, shown_tokens)


def free_plan(
    body: ChatBody, processor: InputProcessor, opening: Opening, prompt: list[int]
) -> AnswerPlan:
    """The model writes what it likes, in its own markup."""
    block, prefix = leading_block(opening.reasoning), _answer_prefix(opening)
    is_untrusted = opening.response_template is not None and processor.has_adapter_tokenizer
    budget = Budget(processor.rules.tokenizer if is_untrusted else None)
    if (template := opening.response_template) is not None:
        _require_valid(template, processor)
        has_reasoning = any(name in template["fields"] for name in REASONING_FIELDS)
        fields = template["fields"] if has_reasoning else {**block, **template["fields"]}
        prefix = (
            _after_the_anchor(template, processor.decode(prompt, "the prompt"), budget) or prefix
        )
    else:
        fields = (opening.calls and opening.calls.other_fields) or block
    new_reader = partial(
        MarkupReader, fields, prefix, budget, follows_a_marker=opening.follows_a_marker
    )

    is_auto = body.tools and body.tool_choice == "auto"
    if is_auto and (calls := _calls_format(opening, budget)):
        parser, guide = _call_parser(body, calls, opening, processor, budget)
        return AnswerPlan(
            partial(new_reader, calls=parser, is_parallel=body.parallel_tool_calls),
            guide=guide,
            # Whatever is left of a call that cannot be read must reach the content.
            shown_tokens=processor.special_tokens_in(None),
            end_tokens=processor.special_tokens_in(" ".join(calls.end_tokens)),
        )
    if not fields:
        return AnswerPlan()
    markup = json.dumps(fields, ensure_ascii=False).replace("\\", "")
    return AnswerPlan(
        partial(new_reader, has_one_block=fields is block),
        shown_tokens=processor.special_tokens_in(markup),
    )


def _grammar_and_reader(body: GenerationBody) -> tuple[Grammar, Callable[[], AnswerReader]]:
    if isinstance(body, ChatBody) and isinstance(body.tool_choice, NamedTool):
        name = body.tool_choice.function.name
        grammar = forced.arguments_grammar(body.functions_by_name()[name])
        return grammar, partial(forced.NamedCallReader, name)
    if isinstance(body, ChatBody) and body.tool_choice == "required":
        functions = list(body.functions_by_name().values())
        return forced.calls_grammar(functions, body.parallel_tool_calls), forced.ForcedCallsReader
    if body.response_format is None:
        return parse_grammar(body.structured_outputs), AnswerReader
    if body.response_format.type == "json_object":
        return parse_grammar({"json_object": True}), AnswerReader
    if (described := body.response_format.json_schema) is None or described.schema_ is None:
        raise Ctx2LoraError("json_schema.schema is missing")
    return parse_grammar({"json": described.schema_}), AnswerReader


def _answer_prefix(opening: Opening) -> str:
    """The part of the answer that the prompt holds, without a block that the template closed."""
    if opening.reasoning and opening.stage is Stage.THINKING and opening.written:
        return opening.reasoning.open + opening.continued
    return opening.continued


def _require_valid(response_template: Mapping[str, Any], processor: InputProcessor) -> None:
    try:
        processor.rules.tokenizer.get_response_parser(response_template, prefix="")
    except Exception as error:  # a faulty template fails in many ways
        raise Ctx2LoraError(f"the response template: {first_line(error)}") from None


def _after_the_anchor(template: Mapping[str, Any], prompt: str, budget: Budget) -> str:
    """The prompt after the template's last anchor. Before it come the users' messages."""
    anchors = budget.compile(marker_pattern(template, "start_anchor") or "").matches(prompt)
    return prompt[anchors[-1].end() :] if anchors else ""


def _calls_format(opening: Opening, budget: Budget) -> Calls | None:
    """A response template says how to read calls. What else we know of the family still helps."""
    known, template = opening.calls, opening.response_template
    if template is None and known is None:
        raise ApiError(
            400,
            "tool_choice auto, the default, cannot work: the chat template shows no format that "
            "we know, and the tokenizer has no response template; use required, or name a function",
            "tool_choice",
            "unsupported_parameter",
        )
    if template is None or (field := template["fields"].get(CALLS_FIELD)) is None:
        return known
    if known is None or known.field.get("content") != field.get("content"):
        return Calls(marks=(), field=field)
    if known.tags and _reads_tags(field, known.tags, budget):
        # Published patterns strip a value's indentation, or read the text "1.10" as a number.
        field = {**field, "content_args": known.field["content_args"]}
    return replace(known, field=field, is_unmarked=False)


def _reads_tags(field: Mapping[str, Any], tags: Tags, budget: Budget) -> bool:
    options = field.get("content_args", {})
    if "tag_pattern" not in options or options.get("merge_duplicates"):
        return False
    found = budget.compile(options["tag_pattern"]).match(tags.text.format(key="k", value="v"))
    return found is not None and found.groupdict().get("key") == "k"


def _call_parser(
    body: ChatBody, calls: Calls, opening: Opening, processor: InputProcessor, budget: Budget
) -> tuple[CallParser, Constraint | None]:
    functions = body.functions_by_name()
    if not (strict := {name: each for name, each in functions.items() if each["strict"]}):
        return CallParser(calls, functions, budget), None
    checks = StrictCalls(strict, calls, processor, budget)
    guide = StrictGuide(checks, opening, processor)
    return CallParser(calls, functions, budget, checks.fits), guide
