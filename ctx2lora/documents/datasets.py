"""Data sets of documents with questions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.tables import checked_text, read_rows

# The suffixes of the columns that hold lists. Doc-to-LoRA's generated data has two rounds of
# questions.
_LISTS = ("s", "s_level_0", "s_level_1")
_COLUMNS = [f"{kind}{end}" for kind in ("prompt", "response") for end in ("", *_LISTS)]


class Document(NamedTuple):
    place: str
    context: str
    prompts: list[str]
    responses: list[str]  # one for each prompt, or none


def read_documents(path: Path, *, need_responses: bool) -> Iterator[Document]:
    """Rows of a `context`, with `prompt` and `response` or their plurals."""
    is_empty = True
    for place, row in read_rows(path, ["context"], _COLUMNS):
        with prefixed(place):
            context = checked_text(row.get("context"), "context")
            prompts, responses = _texts(row, "prompt"), _texts(row, "response")
            if not prompts:
                raise Ctx2LoraError('there is no "prompt" or "prompts"')
            if (responses or need_responses) and len(responses) != len(prompts):
                raise Ctx2LoraError(f"{len(prompts)} prompts, but {len(responses)} responses")
        is_empty = False
        yield Document(place, context, prompts, responses)
    if is_empty:
        raise Ctx2LoraError(f"{path} holds no documents")


def _texts(row: dict[str, Any], kind: str) -> list[str]:
    texts = [] if row.get(kind) is None else [row[kind]]
    for column in (kind + end for end in _LISTS):
        if not isinstance(listed := row.get(column), list | None):
            raise Ctx2LoraError(f"{column} must be a list of texts; for one, name it {kind}")
        texts += listed or []
    return [checked_text(text, kind) for text in texts]
