"""Following rows through Whisper's `generate`, which drops those that are done.

It transcribes a window at a time, and tries some rows of a window again at a higher temperature.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ctx2lora.model.batch import AdaptedBatch, Batch, CurrentBatch, Relay
from ctx2lora.model.patch.overrides import shallow_copy


def drops_rows(model: Any) -> bool:
    return hasattr(model, "generate_with_fallback")


def one_window(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """`generate` takes sound of any length, and the forward only a window of it."""
    if (features := inputs.get("input_features")) is None:
        return inputs
    frames = 2 * model.config.max_source_positions
    return {"input_features": F.pad(features, (0, frames - features.shape[-1]))}


def following_rows(model: Any, batch: AdaptedBatch, current: CurrentBatch, samples: int) -> Any:
    """A copy of the model whose `generate` keeps each row's adapter.

    That `generate` begins by making `samples` copies of each row.
    """
    twin = shallow_copy(model)

    def transcribe_window(**inputs: Any) -> Any:
        config = inputs["generation_config"]
        padded = inputs["batch_size"] if config.cache_implementation == "static" else 0
        beams = inputs["kwargs"].get("num_beams") or config.num_beams or 1
        copies = iter([1 if each else beams for each in inputs["temperatures"]])
        trying, again = [batch.ids[row // samples] for row in inputs["batch_idx_map"]], []

        def attempt() -> AdaptedBatch:
            return batch.regrouped(trying + [-1] * (padded - len(trying)), next(copies, 1))

        def need_fallback(sequence: Any, outputs: Any, index: int, *others: Any) -> Any:
            nonlocal trying, again
            verdict = model._need_fallback(sequence, outputs, index, *others)
            again += [trying[index]] if verdict[0] else []
            if index == len(trying) - 1 and again:
                trying, again = again, []
                window.attempt = attempt()
            return verdict

        window, twin._need_fallback = _Window(attempt()), need_fallback
        with current.set(window):
            return type(model).generate_with_fallback(twin, **inputs)

    twin.generate_with_fallback = transcribe_window
    return twin


class _Window(Relay):
    """The batch of one window of sound. `attempt` holds the rows that are being tried now."""

    def __init__(self, whole: AdaptedBatch) -> None:
        super().__init__(whole)
        self.attempt = whole

    def batch_for(self, path: str, x: Tensor | None) -> Batch:
        # In every attempt, the test for silence runs all the window's rows.
        return self.attempt if x is not None and self.attempt.has_rows(len(x)) else self.whole
