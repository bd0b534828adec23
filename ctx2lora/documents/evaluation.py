"""Scoring a model's answers with a document's adapter, and under three control conditions."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ctx2lora.adapters.adapter import Adapter
from ctx2lora.documents.datasets import Document
from ctx2lora.documents.teacher import with_document
from ctx2lora.engine.engine import Engine
from ctx2lora.engine.inputs import TooLong
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.prompts import BASE_NAME, Prompt

CONDITIONS = ("own adapter", "no adapter", "another adapter", "in the prompt")


class Asked(NamedTuple):
    document: int
    expected: str
    answers: tuple[str | None, ...]  # by condition; None if the document does not fit a prompt


def ask(
    make_adapters: Callable[[Sequence[str]], Iterable[Adapter]],
    engine: Engine,
    documents: Sequence[Document],
    *,
    batch_size: int,
    max_new_tokens: int,
    template_options: dict[str, Any] | None,
    progress: Callable[[Sequence[int]], Iterable[int]],
) -> Iterator[Asked]:
    if len({document.context for document in documents}) < 2:
        raise Ctx2LoraError(
            "scoring needs two documents that have adapters, so that each can try the other's"
        )

    def answers(prompts: list[Prompt]) -> list[str]:
        return engine.answer(
            prompts, max_new_tokens=max_new_tokens, template_options=template_options
        )

    def in_the_prompt(document: Document) -> Sequence[str | None]:
        texts = [with_document(document.context, prompt) for prompt in document.prompts]
        try:
            return answers([Prompt(text, BASE_NAME) for text in texts])
        except TooLong:
            return [None] * len(texts)

    bare: dict[str, str] = {}
    for start in progress(range(0, len(documents), batch_size)):
        numbers = range(start, min(start + batch_size, len(documents)))
        pairs = {n: (documents[n].context, _other_context(documents, n)) for n in numbers}
        texts = list(dict.fromkeys(text for pair in pairs.values() for text in pair))
        names = {text: str(index) for index, text in enumerate(texts)}
        for text, adapter in zip(texts, make_adapters(texts), strict=True):
            engine.model.load_adapter(adapter, names[text])
        questions = [(n, *qa) for n in numbers for qa in zip(*documents[n][2:], strict=True)]
        unasked = list({prompt: None for _, prompt, _ in questions if prompt not in bare})
        bare |= zip(unasked, answers([Prompt(text, BASE_NAME) for text in unasked]), strict=True)
        adapted, other = (
            answers([Prompt(prompt, names[pairs[n][side]]) for n, prompt, _ in questions])
            for side in (0, 1)
        )
        read = [answer for n in numbers for answer in in_the_prompt(documents[n])]
        rows = zip(questions, adapted, other, read, strict=True)
        for (n, prompt, expected), answer, *controls in rows:
            yield Asked(n, expected, (answer, bare[prompt], *controls))


def summary(asked: Sequence[Asked], chunks: Sequence[int]) -> list[dict[str, Any]]:
    """A row for each number of chunks, and one for all documents."""
    rows = []
    for group in [*sorted(set(chunks)), "all"]:
        members = [each for each in asked if group in (chunks[each.document], "all")]
        expected = [each.expected for each in members]
        row: dict[str, Any] = {"chunks": group, "questions": len(members)}
        for number, condition in enumerate(CONDITIONS):
            answers: list[Any] = [each.answers[number] for each in members]
            row[condition] = None if None in answers else _scores(answers, expected)
        rows.append(row)
    return rows


def _scores(answers: Sequence[str], expected: Sequence[str]) -> dict[str, float]:
    measures = {"exact": _is_exact, "rouge_l": rouge_l, "recall": recall}
    return {name: fmean(map(measure, answers, expected)) for name, measure in measures.items()}


def _other_context(documents: Sequence[Document], number: int) -> str:
    following = (documents[(number + n) % len(documents)] for n in range(1, len(documents)))
    return next(each.context for each in following if each.context != documents[number].context)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _is_exact(answer: str, expected: str) -> bool:
    return _words(answer) == _words(expected)


def recall(answer: str, expected: str) -> float:
    """The fraction of the expected words that the answer has. Further words cost nothing."""
    said, wanted = set(_words(answer)), _words(expected)
    return sum(word in said for word in wanted) / max(len(wanted), 1)


def rouge_l(answer: str, expected: str) -> float:
    """The F-measure of the longest common subsequence of words."""
    first, second = _words(answer), _words(expected)
    lengths = [0] * (len(second) + 1)
    for word in first:
        before = lengths.copy()
        for n, other in enumerate(second):
            lengths[n + 1] = before[n] + 1 if word == other else max(before[n + 1], lengths[n])
    return 2 * lengths[-1] / max(len(first) + len(second), 1)
