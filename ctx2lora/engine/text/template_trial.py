"""Rendering an adapter's own chat template in another process.

A template is a program. Jinja's sandbox keeps it from files, but not from an endless loop.
"""

import json
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ctx2lora.checkpoints.generation_config import CHATS_BEGIN_WITH_BOS, templated
from ctx2lora.engine.text.fair_share import FairSemaphore
from ctx2lora.engine.text.trials import Trials, answer_jobs
from ctx2lora.errors import Ctx2LoraError, first_line

# A template may add this many characters to a multiple of what it was given.
MAX_ADDED_CHARACTERS, MAX_GROWTH = 1 << 18, 4


class TemplateProcess:
    """Renders templates in processes that start on first use."""

    def __init__(self) -> None:
        self._trials, self._semaphore = Trials(__name__), FairSemaphore(total=3, each=1)

    def render(
        self,
        tokenizer: Any,
        messages: Any,
        template: Any,
        options: Mapping[str, Any] | None,
        owner: Hashable,
    ) -> str:
        """Does what `templated` does. The template sees only the tokenizer's special tokens."""
        settings = {CHATS_BEGIN_WITH_BOS: tokenizer.init_kwargs.get(CHATS_BEGIN_WITH_BOS)}
        job = settings | tokenizer.special_tokens_map, messages, template, options
        with self._semaphore.acquire(owner):
            text, error = self._trials.run(job)
        if error is not None:
            raise Ctx2LoraError(error)
        return str(text)


def _set_up(_: None) -> Callable[[Any], object]:
    sys.modules["torch"] = None  # type: ignore[assignment]  # so transformers starts in a second
    from transformers import PreTrainedTokenizerBase

    def render(job: Any) -> tuple[str | None, str | None]:
        settings, *chat = job
        try:
            text = templated(PreTrainedTokenizerBase(**settings), *chat)
        except MemoryError:
            raise
        except Exception as error:  # a template refuses a conversation by raising what it likes
            return None, first_line(error)[:1000]
        if len(text) > (limit := MAX_ADDED_CHARACTERS + MAX_GROWTH * len(json.dumps(chat))):
            return None, f"it writes over {limit:,} characters"
        return text, None

    render(({}, [{"role": "user", "content": ""}], "warm", None))  # imports must not count as a job
    return render


if __name__ == "__main__":
    answer_jobs(_set_up)
