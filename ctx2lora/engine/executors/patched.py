"""Steps through the model's own forward and transformers' cache, for what the runner cannot run."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ctx2lora.checkpoints.loading import cache_keyword
from ctx2lora.engine.executors import padded_caches
from ctx2lora.engine.executors.padded_caches import CacheRow
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.request import Request, SampledToken, Scheduled
from ctx2lora.engine.sampling import sample, score_prompts
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.model.layout import UNKNOWN, RowsLost
from ctx2lora.model.rows.probe import text_layout, unfollowed_paths
from ctx2lora.model.runtime import LoraRuntime


class Mode(Enum):
    """The ways to call a model, from the fastest to the one that asks the least of it."""

    BATCHED = "requests share forward passes"
    SEPARATE = "one request a forward pass"
    UNCACHED = "one request a forward pass, with no cache"


class PatchedExecutor:
    """A request whose cache is missing, as after a failure, is computed again from its start."""

    def __init__(self, runtime: LoraRuntime) -> None:
        self._runtime, self._model = runtime, runtime.model
        self._parameters = inspect.signature(self._model.forward).parameters
        self._keyword = cache_keyword(self._model)
        self._rope_switches = _rope_switches(self._model.config.get_text_config())
        self._rows: dict[Request, CacheRow] = {}
        # Each parent's cache and logits at the end of its prompt, kept for its children.
        self._prompts: WeakKeyDictionary[Request, tuple[CacheRow | None, Tensor]] = (
            WeakKeyDictionary()
        )
        self._mixes_adapters, self.takes_chunks = True, False
        self._choose_mode()

    def keep_only(self, requests: Sequence[Request]) -> None:
        """Drops the caches of all other requests."""
        self._rows = {request: self._rows[request] for request in requests if request in self._rows}

    def run(self, step: Sequence[Scheduled]) -> list[SampledToken]:
        if not (logits := self._logits(step)):
            return []
        # Adapters may differ in their vocabulary.
        padded = pad_sequence(logits, batch_first=True, padding_value=-torch.inf)
        return sample(padded, [each.request for each in step if each.wants_logits])

    def _logits(self, step: Sequence[Scheduled]) -> list[Tensor]:
        """A row of logits for each request that samples. Children reuse their parent's prompt."""
        children = [each for each in step if each.request.parent and not each.request.num_generated]
        logits = self._compute([each for each in step if each not in children])
        for request in (each for each in logits if each.num_children and not each.num_generated):
            row = self._rows.get(request)
            self._prompts[request] = row and padded_caches.copy_row(row), logits[request].clone()
        for request in (each.request for each in children if each.wants_logits):
            logits[request] = self._from_parent(request)
        return [logits[each.request] for each in step if each.wants_logits]

    def _from_parent(self, request: Request) -> Tensor:
        if (parent := request.parent) is None or parent not in self._prompts:
            return self._compute([Scheduled(request, 0, request.length)])[request]
        parent.num_children -= 1
        row, logits = self._prompts[parent] if parent.num_children else self._prompts.pop(parent)
        if row is not None:
            self._rows[request] = copy.deepcopy(row)
        return logits

    def _compute(self, step: Sequence[Scheduled]) -> dict[Request, Tensor]:
        """Runs one forward pass for each group of requests that can share one."""
        groups: dict[Hashable, list[Scheduled]] = defaultdict(list)
        for request, start, end in step:
            if request not in self._rows or self._rows[request].length != start:
                start = 0
            if self._regime(start) != self._regime(end):  # the cached keys have other frequencies
                start = 0
            each = Scheduled(request, start, end)
            if each.wants_logits or self.takes_chunks:
                adapter = None if self._mixes_adapters else request.adapter
                group_key = end - start, start == 0, self._regime(end), adapter
                groups[group_key if self.mode is Mode.BATCHED else request].append(each)
        logits: dict[Request, Tensor] = {}
        for group in groups.values():
            counts = [each.num_scored + each.wants_logits for each in group]
            for each, count, rows in zip(
                group, counts, self._forward(group, max(counts)), strict=True
            ):
                wanted = rows[len(rows) - count :, : self._vocabulary_size(each.request)]
                for row in score_prompts([each], wanted):
                    logits[each.request] = row.float()
        return logits

    def _vocabulary_size(self, request: Request) -> int:
        return (request.adapter and request.adapter.vocabulary) or self._runtime.vocabulary

    def _regime(self, length: int) -> int:
        """Which of LongRoPE's sets of frequencies a sequence of that length gets."""
        return sum(length > switch for switch in self._rope_switches)

    def _forward(self, group: Sequence[Scheduled], wanted: int) -> Tensor:
        """The logits of at least each row's last `wanted` tokens. Rows are padded on the left."""
        requests, starts, ends = zip(*group, strict=True)
        # A forward pass changes its cache in place, so after a failure these must not be found.
        rows = [self._rows.pop(request, None) for request in requests]
        device = self._model.device
        ids = torch.tensor([r.tokens[start:end] for r, start, end in group], device=device)
        width = max(ends)
        positions = (
            torch.arange(width, device=device) + torch.tensor(ends, device=device)[:, None] - width
        )
        options = {
            "attention_mask": (positions >= 0).long(),
            "position_ids": positions[:, -ids.shape[1] :],
            "logits_to_keep": max(wanted, 1),
            "use_cache": self.mode is not Mode.UNCACHED,
        }
        if len(set(ends)) == 1 or not self._has_keys:  # there is no padding to hide
            del options["attention_mask"]
        options = {name: value for name, value in options.items() if name in self._parameters}
        if starts[0]:
            options[self._keyword] = padded_caches.merged([row for row in rows if row])

        pinned, slots = self._runtime.pool.view_by_row([request.lease for request in requests])
        patch, layout = self._runtime.patch, UNKNOWN
        if pinned.residents:
            layout = text_layout(self._model, patch)
            unfollowed_paths(layout, patch, pinned)  # it refuses an adapter that would do nothing
        batch = AdaptedBatch(pinned, slots, 1, may_compile=False, layout=layout)
        batch.prompt_lengths = [request.prompt_length for request in requests]
        try:
            with patch.running(batch):
                output = self._model(input_ids=ids, return_dict=True, **options)
        except RowsLost:
            self._mixes_adapters = False
            raise
        if self.mode is not Mode.UNCACHED:
            for row, (request, end) in enumerate(zip(requests, ends, strict=True)):
                self._rows[request] = CacheRow(output[self._keyword], row, len(group), end)
        logits: Tensor = output.logits
        return logits

    @torch.inference_mode()
    def _choose_mode(self) -> None:
        """Picks the fastest mode that gives two trial requests the same logits as no cache does."""
        self.mode, self._has_keys = Mode.UNCACHED, True
        try:
            expected = self._trial()
        except Exception as error:
            name = type(self._model).__name__
            raise Ctx2LoraError(f"a {name} cannot continue text: {first_line(error)}") from error
        if self._works_in(Mode.SEPARATE, expected):
            cache = next(iter(self._rows.values())).cache
            if padded_caches.can_merge(cache):
                self._has_keys = padded_caches.has_keys(cache)
                # Some recurrent layers take several tokens only at the start.
                self.takes_chunks = (
                    not padded_caches.is_recurrent(cache) and not self._rope_switches
                )
                if "position_ids" in self._parameters or not self._has_keys:
                    self._works_in(Mode.BATCHED, expected)
        self._rows = {}

    def _works_in(self, mode: Mode, expected: Tensor) -> bool:
        """Tries a mode, and stays in it if it gives the expected logits."""
        before, self.mode = self.mode, mode
        tolerance = 1e-3 if self._model.dtype.itemsize >= 4 else 0.1
        with suppress(Exception):
            if (self._trial() - expected).norm() <= tolerance * expected.norm():
                return True
        self.mode = before
        return False

    def _trial(self) -> Tensor:
        self._rows = {}
        requests = [Request(prompt, SamplingParams(2)) for prompt in ([5, 6], [4, 8, 7, 5, 3])]
        self._logits([Scheduled(each, 0, len(each.tokens)) for each in requests])
        for request in requests:
            request.tokens.append(4)
        step = [Scheduled(each, each.prompt_length, len(each.tokens)) for each in requests]
        logits = torch.stack(self._logits(step))
        return logits - logits.mean(1, keepdim=True)


def _rope_switches(config: Any) -> list[int]:
    """The lengths beyond which LongRoPE changes its frequencies, for all the rows of a batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [
        each["original_max_position_embeddings"]
        for each in (rope, *rope.values())
        if isinstance(each, dict) and each.get("rope_type") == "longrope"
    ]
