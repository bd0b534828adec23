"""Factors as an engine keeps them, and what they must give in float64."""

from typing import NamedTuple

import torch

from ctx2lora_kernels import SlotTable


class StackedCase(NamedTuple):
    slots: list
    ranks: list
    max_rank: int
    inputs: int
    widths: list
    offset: int = 0
    padding: int = 0  # rows past the planned ones
    experts: int = 0
    shares_a: bool = False


STACKED_CASES = {
    "one element": StackedCase([0], [1], 1, 1, [1]),
    "odd sizes": StackedCase([1, -1, 0, 1, 2], [1, 7, 13], 13, 13, [7], offset=3),
    "qkv": StackedCase([2, 0, -1, 1], [16, 8, 4], 32, 576, [576, 48, 48], padding=3),
    "wide": StackedCase([1, 0], [3, 16], 16, 1700, [1100, 8]),
    "high rank": StackedCase([1, 0, 2, -1], [300, 1, 100], 320, 40, [130]),
    "rank 0": StackedCase([0, 1, 0], [0, 5], 8, 32, [32]),
    "no adapter at all": StackedCase([-1, -1], [4], 8, 32, [32]),
    "ragged prefill": StackedCase([i * 7 % 4 - 1 for i in range(300)], [8, 1, 24], 24, 48, [52, 9]),
    "padded prefill": StackedCase([1] * 270 + [0] * 5, [8, 16], 16, 64, [40], 8, padding=30),
    "experts": StackedCase([1, -1, 0], [4, 9], 16, 24, [20, 20], experts=5, padding=1),
    "experts in prefill": StackedCase([1, 0, -1] * 40, [4, 9], 16, 24, [20], experts=2),
    "experts that share A": StackedCase([1, 0], [4, 8], 8, 16, [16, 16], experts=3, shares_a=True),
}
CHOICES = 2


class StackedProblem:
    """Whatever lies past a slot's rank is NaN."""

    def __init__(self, case, dtype, device="cpu", zero_base=False):
        torch.manual_seed(0)
        self.case, tokens, count = case, len(case.slots) + case.padding, len(case.ranks)
        self.slots = [*case.slots, *[-1] * case.padding]
        self.x = torch.randn(tokens, case.inputs).to(device, dtype)
        self.ids = torch.randint(-1, case.experts + 1, (tokens, CHOICES)).to(device)
        rows, experts = tokens * (CHOICES if case.experts else 1), case.experts or 1
        base = torch.randn(rows, case.offset + sum(case.widths) + 2) * (not zero_base)
        self.base = base.to(device, dtype)
        # As in SGLang, the slices are views of one tensor.
        a_shape = (
            count,
            1 if case.shares_a else experts,
            len(case.widths) * case.max_rank,
            case.inputs,
        )
        a = torch.randn(a_shape) * case.inputs**-0.5
        b = torch.randn(count, experts, sum(case.widths), case.max_rank) * case.max_rank**-0.5
        self.a = a.to(device, dtype).split(case.max_rank, 2)
        self.b = b.to(device, dtype).split(case.widths, 2)
        for slot, rank in enumerate(case.ranks):
            for a, b in zip(self.a, self.b, strict=True):
                a[slot, :, rank:] = b[slot, :, :, rank:] = torch.nan
        self.tokens = SlotTable(len(case.slots) + 1, count, device=device)
        self.tokens.ranks.copy_(torch.tensor(case.ranks))
        self.tokens.scales.copy_(1.5 - torch.arange(count) / 4)
        self.tokens.plan(case.slots)

    @property
    def table(self):
        experts = self.case.experts
        return self.tokens.for_experts(self.ids, experts) if experts else self.tokens

    def expected(self):
        out, case = self.base.double().cpu(), self.case
        for row in range(len(out)):
            token, expert = row, 0
            if case.experts:
                token, expert = row // CHOICES, int(self.ids.flatten()[row])
            if (slot := self.slots[token]) < 0 or not 0 <= expert < (case.experts or 1):
                continue
            rank, x = case.ranks[slot], self.x[token].double()
            deltas = [
                b[slot, expert, :, :rank].double()
                @ a[slot, expert % a.shape[1], :rank].double()
                @ x
                for a, b in zip(self.a, self.b, strict=True)
            ]
            out[row, case.offset : -2] += (1.5 - slot / 4) * torch.cat(deltas).cpu()
        return out.to(self.base.device)
