"""A call of the model whose adapters need more than the LoRA op on rows that stay in order."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.model.patch.whisper import drops_rows, following_rows
from ctx2lora.model.runtime import LoraRuntime


class Call:
    """The batch is running already. If the call `is_plain`, it needs nothing from here."""

    def __init__(
        self,
        runtime: LoraRuntime,
        batch: AdaptedBatch,
        main_input: Tensor | None,
        kwargs: dict[str, Any],
        is_compiled: bool,
    ) -> None:
        self._patch, self._model, self._batch = runtime.patch, runtime.model, batch
        towers = self._patch.towers if batch.is_mixed else None
        self._tower_slots = towers.slots_by_row(batch, runtime.sites) if towers else [-1]
        self._towers = towers if set(self._tower_slots) != {-1} else None
        self.is_plain = not batch.paths_with_extras and self._towers is None
        if is_compiled and not self.is_plain:
            warnings.warn(
                "a batch with LoRA on embeddings, saved modules, trainable tokens or several "
                "adapters on a tower runs without compilation",
                stacklevel=1,
            )
        if batch.vocabulary:
            own = [each.vocabulary or runtime.vocabulary for each in batch.pinned.residents]
            sizes = [runtime.vocabulary if slot < 0 else own[slot] for slot in batch.ids]
            _check_tokens(sizes, main_input, kwargs.get("attention_mask"))
            _check_tokens(sizes, *map(kwargs.get, ("decoder_input_ids", "decoder_attention_mask")))
            width = max(batch.vocabulary, runtime.vocabulary)
            self._model = _with_vocabularies(self._model, sizes, width)

    def forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._run(lambda _: self._model(*args, **kwargs))

    def generate(self, args: Sequence[Any], kwargs: dict[str, Any], samples: int) -> Any:
        model, kwargs = self._model, kwargs | {"disable_compile": True}
        if drops_rows(model):
            model = following_rows(model, self._batch, self._patch.current, samples)
        if self._towers is not None:  # the first forward pass must be the only one with images
            kwargs |= {"use_cache": True, "prefill_chunk_size": None}
        unseen = kwargs | {"streamer": None}
        return self._run(lambda rehearses: model.generate(*args, **unseen if rehearses else kwargs))

    def _run(self, call: Callable[[bool], Any]) -> Any:
        if self._towers is None:
            return call(False)
        return self._towers.run(self._batch, self._tower_slots, call)


def _check_tokens(sizes: list[int], ids: Tensor | None, mask: Tensor | None) -> None:
    """The embedding no longer does. Padding may be any adapter's token."""
    if ids is None or ids.dim() != 2 or ids.is_floating_point():
        return
    is_lacking = ids >= torch.tensor(sizes, device=ids.device)[:, None]
    if isinstance(mask, Tensor) and mask.dim() == 2:
        is_lacking &= mask[:, -ids.shape[1] :].to(ids.device) != 0
    for row, place in is_lacking.nonzero()[:1].tolist():
        raise Ctx2LoraError(
            f"row {row} has the token id {int(ids[row, place])}, but with its adapter "
            f"token ids must be between 0 and {sizes[row] - 1}"
        )


def _with_vocabularies(model: Any, sizes: list[int], width: int) -> Any:
    twin = copy.copy(model)  # other threads go on using the model itself
    twin.config = copy.deepcopy(model.config)
    config, stock = twin.config.get_text_config(), copy.copy(twin).forward
    config.vocab_size = width  # beam search and the loss take the width of the logits from it

    @wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        if (logits := getattr(output, "logits", None)) is not None:
            for rows, size in zip(logits.chunk(len(sizes)), sizes, strict=True):
                rows[..., size:] = -torch.inf
        return output

    if getattr(config, "final_logit_softcapping", None):  # which makes -inf a number again
        twin.forward = forward
    return twin
