"""One call of the model: in one pass where the rows can be followed, and otherwise in several."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.model.compiled import CompiledModel
from ctx2lora.model.labels import with_label_count
from ctx2lora.model.layout import RowsLost
from ctx2lora.model.patch.entry_points import Method
from ctx2lora.model.patch.long_rope import recomputing_by_row
from ctx2lora.model.patch.overrides import shallow_copy
from ctx2lora.model.patch.whisper import drops_rows, following_rows
from ctx2lora.model.rows.inputs import is_cache
from ctx2lora.model.rows.passes import Passes, copied_caches
from ctx2lora.model.rows.probe import unfollowed_paths
from ctx2lora.model.runtime import LoraRuntime

# A faster `generate` for a model and its batch. It returns None if it cannot take the call.
FastGenerate = Callable[[Any, AdaptedBatch], Any]


class Call:
    """A call of `method` or of `generate`. The caller has made `batch` this thread's batch.

    `labels` is the size of the rows' heads, if the method runs a classifier's.
    """

    def __init__(
        self,
        runtime: LoraRuntime,
        method: Method,
        batch: AdaptedBatch,
        main_input: Tensor | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        compiled: CompiledModel | None,
        labels: int | None,
    ) -> None:
        self._batch, self._compiled, self._args, self._kwargs = batch, compiled, args, kwargs
        self._patch, self._model = runtime.patch, method.module
        self._method = method
        towers = self._patch.towers if batch.is_mixed else None
        towers = towers if towers and towers.are_joined_by(method) else None
        self._tower_slots = towers.slots_by_row(batch, runtime.sites) if towers else [-1]
        self._towers = towers if set(self._tower_slots) != {-1} else None
        unfollowed = unfollowed_paths(batch.layout, self._patch, batch.pinned)
        # The probe lost the rows in these layers, or did not reach them. This call may never reach
        # the latter either, so they do not rule out one pass.
        self._unfollowed = [
            path
            for path in (unfollowed if batch.is_mixed else ())
            if self._towers is None or not self._towers.may_hold(path)
        ]
        if routers := self._patch.unfused_routers:
            slots = range(len(batch.pinned.residents))
            batch.adapts_router = any(batch.adapts(slot, routers) for slot in slots)
        self._is_plain = not (
            batch.paths_with_extras or batch.adapts_router or self._towers or self._unfollowed
        )
        if compiled is not None and not self._is_plain:
            warnings.warn(
                "a batch with LoRA on embeddings or on an unfused router, saved modules, trainable "
                "tokens, or rows that cannot be followed runs without compilation",
                stacklevel=1,
            )
        if labels is not None:
            self._model = with_label_count(self._model, labels)
        if batch.vocabulary:
            by_slot = [each.vocabulary or runtime.vocabulary for each in batch.pinned.residents]
            sizes = [runtime.vocabulary if slot < 0 else by_slot[slot] for slot in batch.ids]
            _check_tokens(sizes, main_input, kwargs.get("attention_mask"))
            _check_tokens(sizes, *map(kwargs.get, ("decoder_input_ids", "decoder_attention_mask")))
            if method.module is runtime.model:
                width = max(batch.vocabulary, runtime.vocabulary)
                self._model = _with_vocabularies(self._model, sizes, width)

    def forward(self) -> Any:
        args, kwargs = self._args, self._kwargs

        def in_one_pass() -> Any:
            if self._compiled is not None and self._is_plain:
                return self._compiled.forward(args, kwargs)
            return self._with_towers(lambda _: self._method.on(self._model)(*args, **kwargs))

        return self._run(in_one_pass, lambda passes: passes.forward(self._method, args, kwargs))

    def generate(self, setting: Callable[[str], Any], fast: FastGenerate) -> Any:
        """`setting` looks an option up in the keywords and then in the generation configs."""
        if self._patch.long_ropes:
            self._model = recomputing_by_row(self._model)
        return self._run(
            lambda: self._generate_in_one_pass(setting, fast),
            lambda passes: passes.generate(self._args, self._kwargs, setting),
        )

    def _run(self, in_one_pass: Callable[[], Any], in_passes: Callable[[Passes], Any]) -> Any:
        """Tries one pass for the whole batch, and falls back to a pass for each adapter."""
        kwargs = self._kwargs
        if (cause := self._known_row_loss()) is None:
            caches = copied_caches(kwargs) if self._unfollowed else {}
            try:
                return in_one_pass()
            except RowsLost as error:
                cause = str(error)
                # The pass that stopped has written to the caller's cache in its first layers.
                for name in (name for name, value in kwargs.items() if is_cache(name, value)):
                    if not hasattr(caches.get(name), "__dict__"):
                        raise RowsLost(f"{cause}; leave out {name}, which is spoilt") from error
                    vars(kwargs[name]).update(vars(caches[name]))
        return in_passes(Passes(self._model, self._patch, self._batch, cause))

    def _known_row_loss(self) -> str | None:
        """Why one pass will not do, if the probe has shown that."""
        layout = self._batch.layout
        if self._unfollowed and layout.failure is not None:
            return f"the probe for the order of the rows failed ({layout.failure})"
        path = next((path for path in self._unfollowed if path in layout.lost), None)
        return None if path is None else f"{path} does not get the batch's rows in order"

    def _generate_in_one_pass(self, setting: Callable[[str], Any], fast: FastGenerate) -> Any:
        model, batch, args, kwargs = self._model, self._batch, self._args, self._kwargs
        if self._is_plain and not (batch.is_mixed and drops_rows(model)):
            if (result := fast(model, batch)) is not None:
                return result
            if self._compiled is not None:
                return self._compiled.generate(model, args, kwargs)
            return model.generate(*args, **kwargs)
        kwargs = kwargs | {"disable_compile": True}
        if drops_rows(model):
            samples = setting("num_return_sequences") or 1
            model = following_rows(model, batch, self._patch.current, samples)
        if self._towers is not None:  # the first forward pass must be the only one with images
            kwargs |= {"use_cache": True, "prefill_chunk_size": None}
        unseen = kwargs | {"streamer": None}
        return self._with_towers(
            lambda rehearses: model.generate(*args, **unseen if rehearses else kwargs)
        )

    def _with_towers(self, call: Callable[[bool], Any]) -> Any:
        if self._towers is None:
            return call(False)
        return self._towers.run(self._batch, self._tower_slots, call)


def _check_tokens(sizes: list[int], ids: Tensor | None, mask: Tensor | None) -> None:
    """Checks each row's ids against its adapter's vocabulary, as the embedding no longer can.

    Padding is exempt, since it may be another adapter's token.
    """
    if ids is None or ids.dim() != 2 or ids.is_floating_point():
        return
    is_lacking = ids >= torch.tensor(sizes, device=ids.device)[:, None]
    if isinstance(mask, Tensor) and mask.dim() == 2:
        is_lacking &= mask[:, -ids.shape[1] :].to(ids.device) != 0
    if is_lacking.any():
        row, position = is_lacking.nonzero()[0].tolist()
        raise Ctx2LoraError(
            f"row {row} has the token id {int(ids[row, position])}, but with its adapter "
            f"token ids must be between 0 and {sizes[row] - 1}"
        )


def _with_vocabularies(model: Any, sizes: list[int], width: int) -> Any:
    """A view of the model with logits of that width, for rows whose vocabularies have `sizes`."""
    twin = shallow_copy(model, config=copy.deepcopy(model.config))
    config, stock = twin.config.get_text_config(), shallow_copy(twin).forward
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
