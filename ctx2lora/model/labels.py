"""Classifiers' adapters whose saved heads have another number of labels than the model's."""

import copy
from typing import Any

from torch import nn

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.patch.overrides import shallow_copy
from ctx2lora.model.using import Held


def label_count(head: str, model: nn.Module, held: Held) -> int:
    """The number of labels that all rows have. Logits of several widths fit no one tensor."""
    own = model.get_submodule(head).get_parameter("weight")
    by_count = {}
    for name, slot in dict(zip(held.names, held.ids, strict=True)).items():
        saved = held.pinned.residents[slot].extras.get(head, {}) if slot >= 0 else {}
        by_count[saved.get("weight", own).shape[0]] = "the base model" if slot < 0 else repr(name)
    if len(by_count) > 1:
        sizes = " and ".join(f"{name} has {count}" for count, name in by_count.items())
        raise Ctx2LoraError(
            f"a batch cannot mix numbers of labels, but {sizes}; make a call for each number"
        )
    return next(iter(by_count), len(own))


def with_label_count(model: Any, count: int) -> Any:
    """A view of the model, whose loss and config are for that many labels, named LABEL_0 and on."""
    if count == model.config.num_labels:
        return model
    config = copy.copy(model.config)
    # transformers sets the kind of loss from the first labels that it sees, and then keeps it.
    config.num_labels, config.problem_type = count, None
    return shallow_copy(model, config=config, num_labels=count)
