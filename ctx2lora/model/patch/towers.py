"""Images and sound in a batch with several adapters.

A *tower* is the network that encodes them. A row has any number of images, and each model packs
them in its own way, so we cannot tell which row owns one. Instead, all that comes before the text
model runs once for each adapter that changes it, and each row keeps the result of its adapter's
run.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.checkpoints.modules import token_tables
from ctx2lora.model.batch import AdaptedBatch, Batch, CurrentBatch, Relay
from ctx2lora.model.layout import RowsLost
from ctx2lora.model.patch.entry_points import Method
from ctx2lora.model.patch.watch import OptionalHook
from ctx2lora.model.sites import Site

_PLACEHOLDERS = [f"{k}_token_{end}" for k in ("image", "video", "audio") for end in ("id", "index")]
Arguments = dict[int | str, Any]  # of the text model, by position or keyword


def tower_prefixes(model: Any) -> tuple[str, ...]:
    """The path of each tower, widened to the largest module around it that holds no token table."""
    if getattr(model, "main_input_name", None) != "input_ids":
        return ()
    if not hasattr(model, "generate") and not any(map(placeholder_ids, model.modules())):
        return ()  # as in CLIP, where the n-th image belongs to the n-th row
    texts, prefixes = token_tables(model), []
    for path in (path for path, module in model.named_modules() if _is_tower(module)):
        names = path.split(".")
        around = (".".join(names[:count]) + "." for count in range(1, len(names)))
        textless = (p for p in around if texts and not any(t.startswith(p) for t in texts))
        prefixes.append(next(textless, f"{path}."))
    return tuple(prefixes)


def _is_tower(module: nn.Module) -> bool:
    return getattr(module, "main_input_name", "input_ids") != "input_ids"


def _has_tower(module: nn.Module) -> bool:
    return any(map(_is_tower, module.modules()))


def placeholder_ids(module: nn.Module) -> list[int]:
    """The tokens that the features of images or sound replace."""
    config = getattr(module, "config", None)
    return [token for name in _PLACEHOLDERS if (token := getattr(config, name, None)) is not None]


class Towers(OptionalHook):
    """A hook on the text model, which merges its inputs from the runs of the towers."""

    def __init__(self, text: nn.Module, paths: Sequence[str], current: CurrentBatch) -> None:
        """`paths` are the text model's, and then those of other parts that keep the rows."""
        self.module, self._current = text, current
        self._text, self._by_row = f"{paths[0]}.", tuple(f"{path}." for path in paths)

    @classmethod
    def of(cls, model: Any, current: CurrentBatch) -> "Towers | None":
        owner: Any = next(filter(placeholder_ids, model.modules()), None)
        if not hasattr(owner, "get_decoder") or _is_tower(model):
            return None
        decoder = text = owner.get_decoder()
        if owner.config.is_encoder_decoder and _has_tower(text := owner.get_encoder()):
            text = text.get_decoder()
        if text is owner or text is owner.base_model or _has_tower(text):
            return None
        paths = {module: path for path, module in model.named_modules()}
        parts = (text, decoder, owner.get_output_embeddings())
        return cls(text, [paths[part] for part in parts if part in paths], current)

    def may_hold(self, path: str) -> bool:
        """Whether the module lies outside those parts, and so may belong to a tower."""
        return not f"{path}.".startswith(self._by_row)

    def are_joined_by(self, method: Method) -> bool:
        """Whether the method runs the text model after the towers, and is not one of the parts."""
        module = method.module
        return method.is_forward and module is not self.module and self.module in module.modules()

    def register(self) -> Any:
        return self.module.register_forward_pre_hook(self.hook, prepend=True, with_kwargs=True)

    def hook(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(batch := self._current.batch, _Pass) or batch.has_reached_text:
            return None
        merged = batch.at_text(dict(chain(enumerate(args), kwargs.items())))
        batch.has_reached_text = True
        return tuple(merged[n] for n in range(len(args))), {name: merged[name] for name in kwargs}

    def slots_by_row(self, batch: AdaptedBatch, sites: Sequence[Site]) -> list[int]:
        """Each row's slot, or -1 if it has no adapter or one that leaves the towers alone."""
        outside = [site.index for site in sites if self.may_hold(site.path)]
        changing = {
            slot
            for slot, resident in enumerate(batch.pinned.residents)
            if batch.adapts(slot, outside) or any(map(self.may_hold, resident.extras))
        }
        return [slot if slot in changing else -1 for slot in batch.ids]

    def run(self, batch: AdaptedBatch, slots: list[int], call: Callable[[bool], Any]) -> Any:
        """`call(is_rehearsal)` runs the model. A rehearsal ends where the text model begins."""
        first, *others = dict.fromkeys(slots)

        def merge(ours: Arguments) -> Arguments:
            for slot in others if real.has_run_towers else ():
                rehearsal = _Pass(batch, slot, self._text, _stop)
                with suppress(_Reached), self._current.set(rehearsal):
                    call(True)
                is_theirs = torch.tensor(slots, device="cpu") == slot
                ours = _with_rows(ours, rehearsal.arguments, is_theirs)
            return ours

        real = _Pass(batch, first, self._text, merge)
        with self._current.set(real):
            result = call(False)
        if real.has_run_towers and not real.has_reached_text:
            raise _lost_rows("their features")
        return result


class _Reached(BaseException):
    """Ends a rehearsal. It is not an `Exception`, so that the model does not catch it."""


def _stop(_: Arguments) -> Arguments:
    raise _Reached


class _Pass(Relay):
    """A batch in which one adapter serves every layer that runs before the text model."""

    def __init__(
        self, whole: AdaptedBatch, slot: int, text: str, then: Callable[[Arguments], Arguments]
    ) -> None:
        super().__init__(whole)
        self._alone, self._text, self._then = whole.regrouped([slot], 1), text, then
        self.has_run_towers = self.has_reached_text = False
        self.arguments: Arguments = {}

    def at_text(self, arguments: Arguments) -> Arguments:
        self.arguments = arguments
        return self._then(arguments)

    def batch_for(self, path: str, x: Tensor | None) -> Batch:
        if self.has_reached_text or path.startswith(self._text):
            return self.whole
        self.has_run_towers = True
        return self._alone

    def for_recomputation(self) -> Batch:
        return copy.copy(self)  # this one will have reached the text model by then


def _with_rows(ours: Arguments, theirs: Arguments, is_theirs: Tensor) -> Arguments:
    """The text model's arguments, with the rows that `is_theirs` marks taken from another run."""

    def of_rows(count: int) -> Tensor:  # `generate` may have made copies of each
        return is_theirs.repeat_interleave(count // len(is_theirs))

    def mixed(name: int | str, value: Any, other: Any) -> Any:
        if isinstance(value, list):
            return [mixed(name, *pair) for pair in zip(value, other, strict=True)]
        if not isinstance(value, Tensor) or value.equal(other):
            return value
        if name == "deepstack_visual_embeds":  # a row of it for each placeholder
            is_placeholder = ours["visual_pos_masks"].cpu()
            chosen = of_rows(len(is_placeholder))[is_placeholder.nonzero()[:, 0]]
        elif name in ("inputs_embeds", "per_layer_inputs", "cross_attention_states"):
            chosen = of_rows(len(value))
        else:
            raise _lost_rows(str(name))
        return torch.where(chosen.to(value.device).view(-1, *[1] * (value.dim() - 1)), other, value)

    return {name: mixed(name, value, theirs[name]) for name, value in ours.items()}


def _lost_rows(what: str) -> RowsLost:
    return RowsLost(
        f"the adapters change images or sound, and this model does not show which row {what} "
        "belong to"
    )
