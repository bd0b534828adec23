"""The model without the document: its loss on a teacher's answers, each row on its own adapter.

A row holds several answers, which share the start of their turns and see nothing else of each
other. So a system turn is computed once, and little is padding.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import pad_sequence

from ctx2lora.adapters.pool import Pinned
from ctx2lora.documents.stacks import Stack
from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.model.patch.registry import ensure_patched
from ctx2lora.model.rows.probe import text_layout
from ctx2lora_kernels import LoraPool, LoraWeights

ROW_TOKENS = 512  # attention within a row is quadratic
_PROBES = ([3, 4, 5, 6, 7], [3, 9, 8, 7, 6], [3, 8, 9, 4])
Weights = Mapping[str, LoraWeights]  # by module path


class Answer(NamedTuple):
    ids: Tensor  # the question without the document, and all but the last token of the answer
    top_ids: Tensor  # [answer tokens, k]
    top_probabilities: Tensor
    state: Tensor  # the input of the first adapted layer; empty if the layers below must run


def shared_start(answers: Sequence[Answer]) -> int:
    """How many first tokens they have in common, before any that the loss reads."""
    return shared_length([answer.ids[: -len(answer.top_ids)].tolist() for answer in answers])


def shared_length(rows: Sequence[Sequence[int]]) -> int:
    columns = zip(*rows, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


class _PackedRow(NamedTuple):
    answers: Sequence[Answer]
    shared: int

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins a tensor for each answer into one for the row, with the shared prefix once."""
        return torch.cat([parts[0], *(part[self.shared :] for part in parts[1:])])

    def positions(self) -> Tensor:
        return self.joined([torch.arange(len(answer.ids)) for answer in self.answers])

    def owners(self) -> Tensor:
        """Each token's answer, counted from 1, or 0 if all share it."""
        numbered = [torch.full(each.ids.shape, n) for n, each in enumerate(self.answers, 1)]
        return self.joined(numbered) * (self.positions() >= self.shared)

    def is_scored(self) -> Tensor:
        return self.joined(
            [torch.arange(len(each.ids), 0, -1) <= len(each.top_ids) for each in self.answers]
        )


class _CrossEntropy(torch.autograd.Function):
    """Cross entropy against the top-k targets.

    It has its own backward, because autograd's would allocate three tensors as large as the logits.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_ids: Tensor, targets: Tensor) -> Tensor:
        logs = logits.log_softmax(1, dtype=torch.float32)
        ctx.save_for_backward(logs, top_ids, targets)
        return -(targets * logs.gather(1, top_ids)).sum(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logs, top_ids, targets = ctx.saved_tensors
        weights = grad[:, None] * targets
        pushed = logs.exp_().mul_(weights.sum(1, keepdim=True))
        return pushed.scatter_add_(1, top_ids, -weights), None, None


def _probes() -> list[Answer]:
    return [Answer(torch.tensor(ids), *map(torch.empty, (2, 0, 0))) for ids in _PROBES]


class Student:
    def __init__(self, model: Any, first_layer: int) -> None:
        """No adapter touches a layer below `first_layer`."""
        self._stack, self._patch = Stack(model), ensure_patched(model)
        self._first_layer = first_layer
        self._layout = text_layout(model, self._patch)
        self._device, self._dtype = model.device, model.dtype
        config = model.config.get_text_config()
        names = ("sliding_window", "attention_chunk_size", "window_size")
        windows = (getattr(config, name, None) for name in names)
        self._window = min([ROW_TOKENS, *(size for size in windows if isinstance(size, int))])

    def losses(
        self, adapters: Sequence[Weights], answers: Sequence[Sequence[Answer]]
    ) -> list[Tensor]:
        """For each adapter, the mean over the tokens of each of its answers."""
        slots, rows = zip(
            *((slot, row) for slot, each in enumerate(answers) for row in self._rows(each)),
            strict=True,
        )
        flat = [answer for each in answers for answer in each]
        skipped = self._skipped_layers if all(len(answer.state) for answer in flat) else 0
        with self._patch.running(self._batch(adapters, list(slots))):
            logits = self._logits(rows, skipped)
        top_ids = self._padded([row for answer in flat for row in answer.top_ids])
        targets = self._padded([row for answer in flat for row in answer.top_probabilities])
        by_token = _CrossEntropy.apply(logits, top_ids, targets)
        means = [each.mean() for each in by_token.split([len(a.top_ids) for a in flat])]
        return list(torch.stack(means).split([len(each) for each in answers]))

    def with_states(self, answers: Sequence[Answer]) -> list[Answer]:
        """Runs the layers below the adapters once, and stores their output in each answer."""
        if not answers or not self._skipped_layers:
            return list(answers)
        return [answer for row in self._rows(answers) for answer in self._compute_states(row)]

    @torch.no_grad()
    def _compute_states(self, row: _PackedRow) -> list[Answer]:
        layer, owners = self._first_layer, row.owners()
        state = self._stack.states(layer + 1, [layer], **self._inputs([row]))[0][0].cpu()
        return [
            answer._replace(state=state[(owners == 0) | (owners == number)])
            for number, answer in enumerate(row.answers, 1)
        ]

    def _rows(self, answers: Sequence[Answer]) -> Iterator[_PackedRow]:
        shared, start, length = shared_start(answers), 0, 0
        # Our mask replaces the model's, so it would undo a sliding window.
        may_share = self._can_pack and all(len(answer.ids) <= self._window for answer in answers)
        for number, answer in enumerate(answers):
            length += len(answer.ids) - shared
            if number > start and (not may_share or shared + length > ROW_TOKENS):
                yield _PackedRow(answers[start:number], shared)
                start, length = number, len(answer.ids) - shared
        yield _PackedRow(answers[start:], shared)

    @cached_property
    @torch.no_grad()
    def _can_pack(self) -> bool:
        """Whether answers can share a row.

        State-space layers, convolutions and ALiBi ignore our mask.
        """
        first, other, last = _probes()
        rows = [_PackedRow([first, last], 1), _PackedRow([other, last], 1)]
        try:
            packed = self._logits(rows, 0).float()
        except Exception:  # it takes no such mask
            return False
        is_blind = (packed[2:4] - packed[6:]).norm() <= 1e-5 * packed[6:].norm()
        return bool(is_blind) and self._agrees(packed[2:4], [_PackedRow([last], 0)])

    @cached_property
    @torch.no_grad()
    def _skipped_layers(self) -> int:
        """How many lower layers need not run again.

        It is 0 if they pass on more than the hidden state, such as shared keys.
        """
        if not self._first_layer:
            return 0
        try:
            rows = [
                _PackedRow(self._compute_states(_PackedRow([answer], 0)), 0) for answer in _probes()
            ]
            logits = self._logits(rows, self._first_layer)
        except Exception:  # its blocks return more than a tensor
            return 0
        return self._first_layer * self._agrees(logits, rows)

    def _agrees(self, logits: Tensor, rows: Sequence[_PackedRow]) -> bool:
        plain = self._logits(rows, 0).float()
        rounding = max(4 * torch.finfo(self._dtype).eps, 1e-4) * plain.norm()
        return logits.shape == plain.shape and bool((logits - plain).norm() <= rounding)

    def _inputs(self, rows: Sequence[_PackedRow]) -> dict[str, Tensor]:
        """The model's inputs for these rows. Padding comes last, where no token sees it."""
        ids = self._padded([row.joined([answer.ids for answer in row.answers]) for row in rows])
        if all(len(row.answers) == 1 for row in rows):
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        owners = self._padded([row.owners() for row in rows])
        sees = ((owners[:, :, None] == owners[:, None]) | (owners[:, None] == 0)).tril()
        mask = torch.where(sees, 0, torch.finfo(self._dtype).min).to(self._dtype)[:, None]
        positions = self._padded([row.positions() for row in rows])
        return {"input_ids": ids, "attention_mask": mask, "position_ids": positions}

    def _logits(self, rows: Sequence[_PackedRow], skipped: int) -> Tensor:
        """The logits of the answers' tokens, [tokens, vocabulary]."""
        states = [row.joined([answer.state for answer in row.answers]) for row in rows]
        is_scored = self._padded([row.is_scored() for row in rows])
        model = self._stack.from_layer(skipped, self._padded(states), is_scored)
        logits: Tensor = model(**self._inputs(rows)).logits.squeeze(0)
        return logits

    def _batch(self, adapters: Sequence[Weights], slots: list[int]) -> AdaptedBatch:
        """The factors may be a hypernetwork's outputs, so they are packed for this one pass."""
        paths = [site.path for site in self._patch.sites]
        pool = LoraPool.pack([[each.get(path) for path in paths] for each in adapters])
        ranks = [tuple(each[p].rank if p in each else 0 for p in paths) for each in adapters]
        pinned = Pinned(
            [], pool.table.cpu(), [pool.factors], [0] * len(paths), pool.max_rank, ranks
        )
        trainable_at = pool.trainable.get if pool.trainable else None
        return AdaptedBatch(pinned, slots, 1, False, self._layout, trainable_at)

    def _padded(self, rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True).to(self._device)
