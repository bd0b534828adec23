"""transformers' `top_p` on a CPU, where its sort of the vocabulary takes longer than a step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper


class FastTopP:
    """Removes the same tokens as the warper that it is given, so a seed gives the same samples.

    NumPy sorts with vector instructions, if it need not tell where each value came from.
    """

    def __init__(self, warper: Any) -> None:
        self._warper = warper

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        warper = self._warper
        if not scores.is_cpu or scores.dtype != torch.float32:
            return warper(input_ids, scores)
        ascending = torch.from_numpy(np.sort(scores.numpy()))
        totals = ascending.softmax(-1).cumsum(-1)[:, : -warper.min_tokens_to_keep]
        num_removed = (totals <= 1 - warper.top_p).sum(-1, keepdim=True)
        least_kept = ascending.gather(-1, num_removed)
        kept = scores.masked_fill(scores < least_kept, warper.filter_value)
        # If the cut falls among equal scores, only transformers' own sort tells which of them go.
        cuts_a_tie = (torch.searchsorted(ascending, least_kept) != num_removed)[:, 0]
        if cuts_a_tie.any():
            kept[cuts_a_tie] = warper(input_ids[cuts_a_tie], scores[cuts_a_tie])
        return kept


def with_fast_top_p(make_processors: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method with which `generate` makes its list of logits processors."""

    def make(*args: Any, **kwargs: Any) -> Any:
        processors = make_processors(*args, **kwargs)
        return type(processors)(
            FastTopP(each) if type(each) is TopPLogitsWarper else each for each in processors
        )

    return make
