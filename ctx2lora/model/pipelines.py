"""Giving `adapter_names` to transformers' pipelines.

Most pipelines drop a keyword that they do not know, or hand it to the tokenizer, so the model never
learns of it. We take it out first, and give the pipeline a model that has the names already.
"""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

from transformers.pipelines.base import Pipeline


def let_pipelines_take_names(with_names: Callable[[Any, Any], Any]) -> None:
    """`with_names(model, names)` gives such a model, or None if the model is not one of ours."""
    stock_init, stock_call = Pipeline.__init__, Pipeline.__call__

    def named(model: Any, kwargs: dict[str, Any]) -> Any:
        if "adapter_names" not in kwargs:
            return None
        if (bound := with_names(model, kwargs["adapter_names"])) is not None:
            del kwargs["adapter_names"]
        return bound

    @wraps(stock_init)
    def init(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        bound = named(model, kwargs)
        stock_init(self, model if bound is None else bound, *args, **kwargs)

    @wraps(stock_call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (bound := named(self.model, kwargs)) is not None:
            # A copy, because other threads use the pipeline, and its results may be read lazily.
            self = copy.copy(self)
            self.model = bound
        return stock_call(self, *args, **kwargs)

    Pipeline.__init__, Pipeline.__call__ = init, call
