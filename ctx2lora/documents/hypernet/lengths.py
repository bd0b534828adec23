"""The lengths of a data set's responses and contexts."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ctx2lora.documents.chunking import token_ids
from ctx2lora.documents.datasets import Document
from ctx2lora.io.writing import replacing

MEASURES = ("response_characters", "context_tokens")
EXCERPT = 200


class Length(NamedTuple):
    length: int
    place: str
    text: str  # its beginning


def measure_lengths(documents: Iterable[Document], tokenizer: Any) -> dict[str, list[Length]]:
    responses, contexts = [], []
    for place, context, _, answers in documents:
        responses += [Length(len(answer), place, answer[:EXCERPT]) for answer in answers]
        contexts.append(Length(len(token_ids(tokenizer, context)), place, context[:EXCERPT]))
    return dict(zip(MEASURES, (responses, contexts), strict=True))


def summarise(lengths: list[Length], below: int | None, above: int | None) -> dict[str, Any]:
    values = [each.length for each in lengths]
    return {
        "count": len(values),
        "mean": statistics.fmean(values),
        "deviation": statistics.pstdev(values),
        "minimum": min(values),
        "maximum": max(values),
        "below": [each._asdict() for each in lengths if below is not None and each.length < below],
        "above": [each._asdict() for each in lengths if above is not None and each.length > above],
    }


def draw_histogram(lengths: list[Length], name: str, path: Path) -> None:
    from matplotlib.figure import Figure

    values = [each.length for each in lengths]
    width = (max(values) - min(values)) // 50 + 1
    figure = Figure((7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.hist(values, [edge - 0.5 for edge in range(min(values), max(values) + width + 1, width)])
    axes.set(xlabel=name.replace("_", " "), ylabel="samples")
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=120)
