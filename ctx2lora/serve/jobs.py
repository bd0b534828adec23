"""From a checked body to requests of the engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ctx2lora.adapters.pool import UnknownAdapter
from ctx2lora.engine import tools
from ctx2lora.engine.grammar import Grammar, GrammarsBusy, Matcher, grammar_of
from ctx2lora.engine.inputs import Answering, Inputs, TooLong, is_continued
from ctx2lora.engine.params import BadOption, SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.errors import Ctx2LoraError, first_line, prefixed
from ctx2lora.serve.protocol import ApiError, Chat, Completion, NamedTool

COMPLETION_TOKENS = 16  # OpenAI's default
MAX_ECHOED_LOGPROBS, MAX_GENERATED_LOGPROBS = 1 << 19, 1 << 20  # in one request


class Job(NamedTuple):
    requests: list[Request]  # in the order of the choices
    inputs: Inputs
    echoes: list[str]  # for each prompt, the text that its choices start with
    new_reader: Callable[[], tools.Reader]


def job_for(body: Completion | Chat, inputs: Inputs, config: Any) -> Job:
    field, prompts = ("messages" if isinstance(body, Chat) else "prompt"), body.prompts()
    subjects = [f"prompt {n}" for n in range(len(prompts))] if prompts[1:] else ["the prompt"]
    with about(field):
        options = body.template_options() if isinstance(body, Chat) else None
        rows = [
            inputs.token_ids(prompt, subject, options, body.add_special_tokens)
            for prompt, subject in zip(prompts, subjects, strict=True)
        ]
    new_reader, parses = _reader_for(body, inputs, config, rows[0])
    is_forced = isinstance(body, Chat) and body.tool_choice not in ("none", "auto")
    with about(field):
        asked = Answering(
            _params(body, inputs, rows),
            body.n,
            [] if is_forced else [body.stop] if isinstance(body.stop, str) else body.stop,
            _matcher(body, inputs),
            body.cache_salt,
            continues_prompt=is_continued(prompts[0], options),
            skips_special=not parses,
        )
        answering, requests = inputs.completed(asked, body.ignore_eos), []
        seed = None if body.seed == -1 else body.seed
        for ids, subject in zip(rows, subjects, strict=True):
            requests += inputs.requests(ids, answering, subject, seed)
    echoes = [""] * len(prompts)
    if isinstance(body, Completion) and body.echo:
        echoes = [p if isinstance(p, str) else inputs.decode(p, "the prompt") for p in prompts]
    return Job(requests, inputs, echoes, new_reader)


@contextmanager
def about(field: str) -> Iterator[None]:
    """Makes the engine's refusals the API's."""
    try:
        yield
    except UnknownAdapter:
        raise
    except GrammarsBusy as error:
        raise ApiError(429, str(error), field, "queue_full") from None
    except Ctx2LoraError as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        param = error.option if isinstance(error, BadOption) else field
        raise ApiError(400, str(error), param, code) from None


def _params(body: Completion | Chat, inputs: Inputs, rows: list[list[int]]) -> SamplingParams:
    if isinstance(body, Chat):
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise BadOption("max_tokens", "max_tokens and max_completion_tokens differ")
        if body.top_logprobs and not body.logprobs:
            raise BadOption("top_logprobs", "top_logprobs needs logprobs: true")
        max_tokens = body.max_completion_tokens or body.max_tokens
        logprobs, echoed = body.top_logprobs if body.logprobs else None, None
    else:
        max_tokens = COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
        logprobs, echoed = body.logprobs, body.logprobs if body.echo else None
    affordable = inputs.max_length
    if logprobs is not None:
        affordable = MAX_GENERATED_LOGPROBS // (len(rows) * body.n * (logprobs + 1))
        if max_tokens is not None and max_tokens > affordable:
            raise BadOption(
                "max_tokens",
                f"the answers could have over {MAX_GENERATED_LOGPROBS:,} logprobs; lower "
                f"max_tokens to {affordable}, or ask for fewer answers or logprobs",
            )
    if max_tokens is None:
        max_tokens = max(min(inputs.max_length - len(rows[0]), affordable), 1)
    if not max_tokens and not (isinstance(body, Completion) and body.echo):
        raise BadOption("max_tokens", "max_tokens must be 1 or more, except with echo")
    if echoed is not None and sum(map(len, rows)) * body.n * (echoed + 1) > MAX_ECHOED_LOGPROBS:
        raise BadOption("logprobs", f"echo would give over {MAX_ECHOED_LOGPROBS:,} logprobs")
    return SamplingParams(
        max_tokens,
        end_tokens=body.stop_token_ids,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        min_tokens=body.min_tokens,
        logprobs=logprobs,
        prompt_logprobs=echoed,
    )


def _matcher(body: Completion | Chat, inputs: Inputs) -> Matcher | None:
    """A forced call leaves no content for a format to apply to."""
    wishes = {
        "response_format": body.response_format,
        "structured_outputs": body.structured_outputs,
    }
    if all(wishes.values()):
        raise BadOption("response_format", "send response_format or structured_outputs, not both")
    field = next((name for name, wish in wishes.items() if wish), None)
    choice = body.tool_choice if isinstance(body, Chat) and body.tools else "none"
    if field and choice == "auto":
        raise BadOption(field, f"{field} would rule out every call; set tool_choice")
    if (field := field if choice in ("none", "auto") else "tools") is None:
        return None
    with about(field), prefixed(field):
        return inputs.rules.grammars.matcher(_grammar(body, field), inputs.owner)


def _grammar(body: Completion | Chat, field: str) -> Grammar:
    if isinstance(body, Chat) and field == "tools":
        functions = body.functions_by_name()
        if isinstance(body.tool_choice, NamedTool):
            return tools.arguments_grammar(functions[body.tool_choice.function.name])
        return tools.calls_grammar(list(functions.values()), body.parallel_tool_calls)
    if body.response_format is None:
        return grammar_of(body.structured_outputs)
    if body.response_format.type == "json_object":
        return grammar_of({"json_object": True})
    if (described := body.response_format.json_schema) is None or described.schema_ is None:
        raise Ctx2LoraError("json_schema.schema is missing")
    return grammar_of({"json": described.schema_})


def _reader_for(
    body: Completion | Chat, inputs: Inputs, config: Any, prompt: list[int]
) -> tuple[Callable[[], tools.Reader], bool]:
    """And whether it reads the model's own markup."""
    if not isinstance(body, Chat):
        return tools.Reader, False
    choice, functions = body.tool_choice, body.functions_by_name()
    if isinstance(choice, NamedTool):
        if choice.function.name not in functions:
            raise ApiError(400, "tool_choice names a function that tools lacks", "tool_choice")
        return partial(tools.NamedCallReader, choice.function.name), False
    if choice == "required":
        if not functions:
            raise ApiError(400, "tool_choice is required, but there are no tools", "tool_choice")
        return tools.ForcedCallsReader, False
    if choice == "none" or not functions:
        return tools.Reader, False
    tokenizer = inputs.rules.tokenizer
    if (template := tools.response_template(tokenizer, config)) is None:
        raise ApiError(
            400,
            "tool_choice auto needs a response template to find the calls, and this model's "
            "tokenizer has none; use required, or name a function",
            "tool_choice",
            "unsupported_parameter",
        )
    options = {"prefix": inputs.decode(prompt, "the prompt"), "tools": body.tools_as_sent()}
    new_parser = partial(tokenizer.get_response_parser, template, **options)
    try:
        new_parser()
    except Exception as error:  # a faulty template fails in many ways
        raise ApiError(400, f"the response template: {first_line(error)}", "tool_choice") from None
    return lambda: tools.ParsingReader(new_parser(), body.parallel_tool_calls), True
