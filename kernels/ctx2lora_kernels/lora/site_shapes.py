"""The shape of the weight at each site of a pool.

The table holds only ranks and offsets, so the kernels take a site's shape from the call. Factors of
another shape would be misread, and this is where they are refused.
"""

import operator
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch

from ctx2lora_kernels.lora.entries import LoraWeights

Shape = tuple[int, ...]


class SiteShapes:
    """Shapes that are fixed when a pool is packed. A site that no adapter had stays empty."""

    def __init__(self, shapes: Sequence[Shape | None]) -> None:
        self.by_site = list(shapes)

    def problem_with_call(self, site: int, shapes: Sequence[Sequence[int]]) -> str:
        """Why the sites from `site` on cannot adapt weights of `shapes`, or an empty text."""
        if not 0 <= site <= len(self.by_site) - len(shapes):
            return f"the pool has {len(self.by_site)} sites, too few for {len(shapes)} from {site}"
        for index, shape in enumerate(shapes, site):
            if (known := self.by_site[index]) not in (None, tuple(shape)):
                return f"site {index} is for a weight of {known}, not {tuple(shape)}"
        self.learn(shapes, site)
        return ""

    def check_adapter(self, sites: Sequence[LoraWeights | None]) -> None:
        if len(sites) != len(self.by_site):
            raise ValueError(
                f"got {len(sites)} sites for a pool of {len(self.by_site)}; use None to skip one"
            )
        for site, (weights, known) in enumerate(zip(sites, self.by_site, strict=True)):
            if weights is None or weights.shape == known:
                continue
            if known is not None:
                raise ValueError(f"site {site} is for a weight of {known}, not {weights.shape}")
            if not isinstance(self, OpenShapes):
                raise ValueError(
                    f"no adapter had site {site} when the pool was packed; reserve one"
                )

    def learn(self, shapes: Sequence[Sequence[int] | None], first_site: int = 0) -> None:
        """Takes shapes that have been checked. Only `OpenShapes` has any left to learn."""


class OpenShapes(SiteShapes):
    """A reserved pool's shapes, each of which is fixed by the first adapter or call at its site.

    Calls count because a graph may be compiled or captured before the adapters come, and its
    replays check nothing. For the same reason the compiler must not see the list: it would compile
    again whenever a shape is learnt. It sees only a key, which leads to the list.
    """

    by_key: ClassVar["WeakValueDictionary[str, OpenShapes]"] = WeakValueDictionary()

    def __init__(self, shapes: Sequence[Shape | None]) -> None:
        super().__init__(shapes)
        self.key = uuid.uuid4().hex
        self.by_key[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenShapes, (self.by_site,)  # a copy needs a key of its own

    def problem_with_call(self, site: int, shapes: Sequence[Sequence[int]]) -> str:
        if not torch.compiler.is_dynamo_compiling():
            return super().problem_with_call(site, shapes)
        from ctx2lora_kernels.core.traced import at_trace_time

        sizes = [[operator.index(size) for size in shape] for shape in shapes]
        problem: str = at_trace_time(_problem_by_key, self.key, operator.index(site), sizes)
        return problem

    def learn(self, shapes: Sequence[Sequence[int] | None], first_site: int = 0) -> None:
        for site, shape in enumerate(shapes, first_site):
            if shape is not None and self.by_site[site] is None:
                self.by_site[site] = tuple(map(int, shape))


def _problem_by_key(key: str, site: int, shapes: Sequence[Sequence[int]]) -> str:
    return SiteShapes.problem_with_call(OpenShapes.by_key[key], site, shapes)
