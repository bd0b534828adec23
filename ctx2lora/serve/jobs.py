"""From the checked body of an HTTP request to the engine's requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ctx2lora.adapters.pool import UnknownAdapter
from ctx2lora.engine.inputs import AnswerOptions, InputProcessor, TooLong, is_continued
from ctx2lora.engine.params import RANGES, BadOption, LogprobsMode, SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.engine.text.grammar import GrammarsBusy
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.serve.api.protocol import ApiError, ChatBody, CompletionBody, GenerationBody
from ctx2lora.serve.chat.history import options_for, turns_for
from ctx2lora.serve.chat.plan import AnswerPlan, constrained_field, constrained_plan, free_plan
from ctx2lora.serve.chat.reader import AnswerReader

COMPLETION_TOKENS = 16  # OpenAI's default
MAX_ECHOED_LOGPROBS, MAX_GENERATED_LOGPROBS = 1 << 19, 1 << 20  # in one request
_SAMPLING_FIELDS = (*RANGES, "top_k", "min_tokens")  # the same in a body and in `SamplingParams`


class Job(NamedTuple):
    """All the answers that one HTTP request asks for."""

    requests: list[Request]  # in the order of the choices
    processor: InputProcessor
    echoes: list[str]  # for each prompt, the text that its choices start with
    new_reader: Callable[[], AnswerReader]


def job_for(body: GenerationBody, processor: InputProcessor, logprobs_mode: LogprobsMode) -> Job:
    field = "messages" if isinstance(body, ChatBody) else "prompt"
    with as_api_errors(field):
        if isinstance(body, ChatBody):
            prompts: list[Any] = [turns_for(body.messages, processor, bool(body.tools))]
            options = options_for(body, processor)
        else:
            prompts, options = body.prompts(), None
        subjects = [f"prompt {n}" for n in range(len(prompts))] if prompts[1:] else ["the prompt"]
        rows = [
            processor.token_ids(prompt, subject, options, body.add_special_tokens)
            for prompt, subject in zip(prompts, subjects, strict=True)
        ]
        is_forced = isinstance(body, ChatBody) and body.tool_choice not in ("none", "auto")
        params, requests = _params(body, processor, rows, logprobs_mode), []
        for prompt, ids, subject in zip(prompts, rows, subjects, strict=True):
            plan = _plan(body, processor, prompt, ids, options)
            ends = [*params.end_tokens, *(() if body.ignore_eos else plan.end_tokens)]
            asked = AnswerOptions(
                replace(params, end_tokens=ends) if plan.end_tokens else params,
                body.n,
                [] if is_forced else [body.stop] if isinstance(body.stop, str) else body.stop,
                plan.matcher,
                body.cache_salt,
                continues_prompt=is_continued(prompt, options),
                shown_tokens=plan.shown_tokens,
                guide=plan.guide,
            )
            asked = processor.with_adapter_defaults(asked, body.ignore_eos)
            requests += processor.requests(
                ids, asked, subject, None if body.seed == -1 else body.seed
            )
    echoes = [""] * len(prompts)
    if isinstance(body, CompletionBody) and body.echo:
        echoes = [p if isinstance(p, str) else processor.decode(p, "the prompt") for p in prompts]
    return Job(requests, processor, echoes, plan.new_reader)


@contextmanager
def as_api_errors(field: str) -> Iterator[None]:
    """Turns the engine's refusals into API errors that blame this field of the body."""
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


def _params(
    body: GenerationBody,
    processor: InputProcessor,
    rows: list[list[int]],
    logprobs_mode: LogprobsMode,
) -> SamplingParams:
    if isinstance(body, ChatBody):
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise BadOption("max_tokens", "max_tokens and max_completion_tokens differ")
        if body.top_logprobs and not body.logprobs:
            raise BadOption("top_logprobs", "top_logprobs needs logprobs: true")
        max_tokens = body.max_completion_tokens or body.max_tokens
        logprobs, echoed = body.top_logprobs if body.logprobs else None, None
    else:
        max_tokens = COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
        logprobs, echoed = body.logprobs, body.logprobs if body.echo else None
    affordable = processor.max_length
    if logprobs is not None:
        affordable = MAX_GENERATED_LOGPROBS // (len(rows) * body.n * (logprobs + 1))
        if max_tokens is not None and max_tokens > affordable:
            raise BadOption(
                "max_tokens",
                f"the answers could have over {MAX_GENERATED_LOGPROBS:,} logprobs; lower "
                f"max_tokens to {affordable}, or ask for fewer answers or logprobs",
            )
    if max_tokens is None:
        max_tokens = max(min(processor.max_length - len(rows[0]), affordable), 1)
    if not max_tokens and not (isinstance(body, CompletionBody) and body.echo):
        raise BadOption("max_tokens", "max_tokens must be 1 or more, except with echo")
    if echoed is not None and sum(map(len, rows)) * body.n * (echoed + 1) > MAX_ECHOED_LOGPROBS:
        raise BadOption("logprobs", f"echo would give over {MAX_ECHOED_LOGPROBS:,} logprobs")
    return SamplingParams(
        max_tokens,
        end_tokens=body.stop_token_ids,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        logprobs=logprobs,
        prompt_logprobs=echoed,
        logprobs_mode=logprobs_mode,
        **{name: getattr(body, name) for name in _SAMPLING_FIELDS},
    )


def _plan(
    body: GenerationBody,
    processor: InputProcessor,
    prompt: Any,
    ids: list[int],
    options: Any,
) -> AnswerPlan:
    if (field := constrained_field(body)) is not None:
        with as_api_errors(field), prefixed(field):
            return constrained_plan(body, processor, processor.opening(prompt, ids, options))
    if not isinstance(body, ChatBody):
        return AnswerPlan()
    with as_api_errors("tools" if body.tools else "model"):
        return free_plan(body, processor, processor.opening(prompt, ids, options), ids)
