"""How well a model answers from a document's adapter, beside controls."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from ctx2lora.engine.text import TextGenerator
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.hypernet.documents import Document
from ctx2lora.hypernet.hypernetwork import Hypernetwork, chunk_count
from ctx2lora.io.prompts import BASE_NAME, Prompt

CONDITIONS = ("own adapter", "no adapter", "another adapter")


def evaluate(
    hyper: Hypernetwork,
    generator: TextGenerator,
    documents: Sequence[Document],
    *,
    batch_size: int,
    max_new_tokens: int,
    chunk_tokens: int | None,
    progress: Callable[[Sequence[int]], Iterable[int]],
) -> list[dict[str, Any]]:
    """A row for each number of chunks, and one for all documents."""
    chunks = []
    for document in documents:
        with prefixed(document.place):
            chunks.append(chunk_count(hyper, document.context, chunk_tokens))
    if len({document.context for document in documents}) < 2:
        raise Ctx2LoraError("the control with another document's adapter needs two documents")
    scores: dict[object, dict[str, list[tuple[bool, float]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    bare: dict[str, str] = {}
    for start in progress(range(0, len(documents), batch_size)):
        numbers = range(start, min(start + batch_size, len(documents)))
        pairs = {n: (documents[n].context, _other_context(documents, n)) for n in numbers}
        texts = list(dict.fromkeys(text for pair in pairs.values() for text in pair))
        names = {text: str(index) for index, text in enumerate(texts)}
        for text, adapter in zip(
            texts, hyper.adapters(texts, chunk_tokens=chunk_tokens), strict=True
        ):
            generator.model.load_adapter(adapter, names[text])
        questions = [(n, *qa) for n in numbers for qa in zip(*documents[n][2:], strict=True)]

        def answers(prompts: list[Prompt]) -> list[str]:
            return generator.answer(prompts, max_new_tokens=max_new_tokens)

        unasked = list({prompt: None for _, prompt, _ in questions if prompt not in bare})
        bare |= zip(unasked, answers([Prompt(text, BASE_NAME) for text in unasked]), strict=True)
        own, other = (
            answers([Prompt(prompt, names[pairs[n][side]]) for n, prompt, _ in questions])
            for side in (0, 1)
        )
        for (n, prompt, expected), mine, theirs in zip(questions, own, other, strict=True):
            for condition, answer in zip(CONDITIONS, (mine, bare[prompt], theirs), strict=True):
                score = _words(answer) == _words(expected), rouge_l(answer, expected)
                scores[chunks[n]][condition].append(score)
                scores["all"][condition].append(score)
    return [
        {"chunks": group, "questions": len(scores[group][CONDITIONS[0]])}
        | {
            condition: {"exact": fmean(e for e, _ in each), "rouge_l": fmean(r for _, r in each)}
            for condition, each in scores[group].items()
        }
        for group in [*sorted(set(chunks)), "all"]
    ]


def _other_context(documents: Sequence[Document], number: int) -> str:
    following = (documents[(number + n) % len(documents)] for n in range(1, len(documents)))
    return next(each.context for each in following if each.context != documents[number].context)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def rouge_l(answer: str, expected: str) -> float:
    """The F-measure of the longest common subsequence of words."""
    first, second = _words(answer), _words(expected)
    lengths = [0] * (len(second) + 1)
    for word in first:
        before = lengths.copy()
        for n, other in enumerate(second):
            lengths[n + 1] = before[n] + 1 if word == other else max(before[n + 1], lengths[n])
    return 2 * lengths[-1] / max(len(first) + len(second), 1)
