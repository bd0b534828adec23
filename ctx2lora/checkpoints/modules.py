"""Recognising the parts of a transformers model, which both loading and patching need."""

from contextlib import suppress
from typing import Any

from torch import nn

# A layer that shares an earlier layer's keys and values never runs these modules.
KV_MODULES = ("k_proj", "v_proj", "k_norm", "v_norm")


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether it uses transformers' experts interface."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def token_tables(model: Any) -> dict[str, Any]:
    """The embedding, the head, and what is tied to them, by path. Empty if there are no tokens."""
    ends = []
    with suppress(AttributeError, NotImplementedError):
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if not ends or not isinstance(ends[0], nn.Embedding):
        return {}
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.Linear)
        and (module in ends or getattr(module, "weight", None) is ends[0].weight)
    }


def label_head(model: Any) -> str | None:
    """The path of a classifier's last layer, which has an output for each label."""
    if not any(kind.__name__.endswith("Classification") for kind in type(model).__mro__):
        return None
    linears = [(path, each) for path, each in model.named_modules() if isinstance(each, nn.Linear)]
    labels = getattr(getattr(model, "config", None), "num_labels", None)
    return linears[-1][0] if linears and linears[-1][1].out_features == labels else None


def token_count(table: Any) -> int:
    return int(table.num_embeddings if isinstance(table, nn.Embedding) else table.out_features)
