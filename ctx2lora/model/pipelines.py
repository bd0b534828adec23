"""Giving `adapter_names` to transformers' pipelines.

Most pipelines drop a keyword that they do not know, or hand it to the tokenizer, so the model never
learns of it. We take it out first, and give the pipeline a model that has the names already.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, wraps
from typing import Any

from torch import nn
from transformers.pipelines.base import ChunkPipeline, Pipeline

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.labels import with_label_count
from ctx2lora.model.patch.registry import patch_of


def let_pipelines_take_names(with_names: Callable[[Any, Any], Any]) -> None:
    """Wraps transformers' `Pipeline`. Pipelines of other models pass straight through.

    `with_names(model, names)` gives the model with those names, or None if it is not one of ours.
    """
    stock_init, stock_call = Pipeline.__init__, Pipeline.__call__

    def named(model: Any, kwargs: dict[str, Any]) -> Any:
        if "adapter_names" not in kwargs:
            return None
        if (bound := with_names(model, kwargs["adapter_names"])) is not None:
            del kwargs["adapter_names"]
        return bound

    @wraps(stock_init)
    def init(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        names, bound = kwargs.get("adapter_names"), named(model, kwargs)
        stock_init(self, model if bound is None else bound, *args, **kwargs)
        if bound is not None:
            _keep_inputs_whole(self, names)

    @wraps(stock_call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        names, bound = kwargs.get("adapter_names"), named(self.model, kwargs)
        if bound is not None:
            # A copy, because other threads use the pipeline, and its results may be read lazily.
            self = copy.copy(self)
            self.model = bound
            _keep_inputs_whole(self, names)
        if (classifier := _patched_classifier(self.model)) is not None:
            stock, self = self, copy.copy(self)
            self.postprocess = partial(_labelled, stock, classifier)
        return stock_call(self, *args, **kwargs)

    Pipeline.__init__, Pipeline.__call__ = init, call


def _patched_classifier(model: Any) -> Any:
    """The classifier that the model is or wraps, if adapters may give it other heads."""
    modules = (model, *model.children()) if isinstance(model, nn.Module) else ()
    return next((m for m in modules if (patch := patch_of(m)) and patch.label_head), None)


def _labelled(pipeline: Any, classifier: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Postprocesses with a config that has as many labels as the adapter's head has given."""
    first = outputs[0] if isinstance(outputs, list) else outputs
    if isinstance(first, Mapping) and "logits" in first:
        pipeline = copy.copy(pipeline)
        pipeline.model = with_label_count(classifier, first["logits"].shape[-1])
    return pipeline.postprocess(outputs, *args, **kwargs)


def _keep_inputs_whole(pipeline: Any, names: object) -> None:
    """Refuses mixed names in a pipeline that makes several rows of one input.

    Those rows, one for each label or chunk, would get the names that were meant for other inputs.
    """
    is_mixed = isinstance(names, Sequence) and any(name != names[0] for name in names)
    if is_mixed and isinstance(pipeline, ChunkPipeline):
        pipeline.preprocess = partial(_one_row, pipeline.preprocess)


def _one_row(preprocess: Callable[..., Iterator[Any]], *args: Any, **kwargs: Any) -> Iterator[Any]:
    for row in preprocess(*args, **kwargs):
        if not row["is_last"]:
            raise Ctx2LoraError(
                "this pipeline makes several rows of one input, so adapter_names cannot differ "
                "from row to row; call it once for each adapter"
            )
        yield row
