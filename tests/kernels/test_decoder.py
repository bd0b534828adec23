"""The step's op against its reference in float64. tests/model holds both against transformers."""

from itertools import count

import pytest
import torch
from kernel_cases import DTYPES

from ctx2lora.bench.cases import relative_error
from ctx2lora.model.runner.steps import Chunk, blocks_for, new_cache, packed
from ctx2lora_kernels import LoraPool, LoraWeights
from ctx2lora_kernels import decoder_records as records
from ctx2lora_kernels.decoder import StepLora, reference, step_op
from ctx2lora_kernels.pool import storage_of
from ctx2lora_kernels.routing import checked_rule
from ctx2lora_kernels.tuning import TorchLimits

HIDDEN, VOCABULARY = 40, 53
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Problem:
    def __init__(
        self, dtype, heads=4, key_heads=2, head_dim=16, window=0, softcap=0.0, experts=0, layers=2
    ):
        torch.manual_seed(0)
        self.dtype, self.head_dim, self.shapes = dtype, head_dim, []
        rotary = records.Rotary(0.6 ** torch.arange(head_dim // 2), 1.1)
        gelu = records.Activation.GELU_TANH if softcap else records.Activation.SILU

        def layer():
            q, k, v = (self.linear(n * head_dim, HIDDEN) for n in (heads, key_heads, key_heads))
            o, norms = self.linear(HIDDEN, heads * head_dim), [self.norm(head_dim) for _ in "qk"]
            attention = records.Attention(
                q, k, v, o, *norms, rotary, 2 / head_dim**0.5, softcap, window
            )
            parts = self.linear(27, HIDDEN), self.linear(27, HIDDEN), self.linear(HIDDEN, 27)
            mlp, moe = records.Mlp(*parts, gelu, self.linear(1, HIDDEN) if experts else None), None
            if experts:  # all are chosen, since rounding would otherwise flip near-ties
                rule = checked_rule(experts, experts, "softmax", 1, 1, "max", False, 1.0)
                stacks = self.linear(experts, 22, HIDDEN), self.linear(experts, HIDDEN, 11)
                moe = records.Moe(self.linear(experts, HIDDEN), rule, *stacks, gelu)
            first, second, third, fourth = (self.norm(HIDDEN) for _ in range(4))
            return records.Layer(first, attention, second, third, mlp, moe, fourth, 0.5)

        self.decoder = records.Decoder(
            torch.randn(VOCABULARY, HIDDEN).to(dtype), 1.5, [layer() for _ in range(layers)],
            self.norm(HIDDEN), self.linear(VOCABULARY, HIDDEN), 0.7, softcap,
        )  # fmt: skip
        adapters = [[self.factors(rank, *shape) for shape in self.shapes] for rank in (3, 17)]
        self.pool = storage_of(LoraPool.pack(adapters, dtype=dtype))

    def linear(self, *shape):
        self.shapes.append(shape)
        weight, bias = torch.randn(shape) / shape[-1] ** 0.5, 0.1 * torch.randn(shape[:-1])
        return records.Linear(weight.to(self.dtype), bias.to(self.dtype), len(self.shapes) - 1)

    def norm(self, width):
        return records.Norm((0.1 * torch.randn(width)).to(self.dtype), 1.0, 0.01)

    def factors(self, rank, *shape):
        *stack, outputs, inputs = shape
        a, b = torch.randn(*stack, rank, inputs), torch.randn(*stack, outputs, rank)
        return LoraWeights(a, b, 0.5 / (rank * inputs) ** 0.5)

    def arguments(self, spans):
        """For sequences of (cached, new) tokens, on shuffled blocks. Other places hold NaN."""
        sizes = [blocks_for(cached + new) for cached, new in spans]
        tables = [each.tolist() for each in (1 + torch.randperm(sum(sizes))).split(sizes)]
        cache = new_cache(self.decoder, 1 + sum(sizes), self.head_dim).fill_(torch.nan)
        chunks = []
        for (cached, new), table, number in zip(spans, tables, count(), strict=False):
            places = packed([Chunk([0] * cached, 0, table)]).slot_mapping.long()
            stored = cache[places // 16, :, :, :, places % 16]
            cache[places // 16, :, :, :, places % 16] = torch.randn_like(stored)
            chunks.append(
                Chunk(torch.randint(VOCABULARY, (new,)).tolist(), cached, table, number != 1)
            )
        slots = torch.tensor([n % 3 - 1 for n in range(1, 1 + len(spans))], dtype=torch.int32)
        lora = StepLora(self.pool.factors, self.pool.table, slots)
        return cache, records.flatten(self.decoder), packed(chunks), lora

    def check(self, spans, every_token=False, limits=None):
        cache, flat, step, lora = self.arguments(spans)
        if every_token:
            step = step._replace(logit_indices=torch.arange(len(step.token_ids), dtype=torch.int32))
        expected = reference(wide := cache.double(), self.decoder, step, lora)
        logits = step_op("cpp", cache, flat, step, lora, limits)
        assert max(map(relative_error, logits, expected)) <= TOLERANCE[self.dtype]
        assert torch.equal(cache.isnan(), wide.isnan())
        assert relative_error(cache.nan_to_num(), wide.nan_to_num()) <= TOLERANCE[self.dtype]


MIXED = [(0, 1), (5, 70), (37, 1), (16, 2), (0, 17), (90, 5)]
CASES = {
    "mixed": ({}, MIXED),
    "one head each": ({"heads": 3, "key_heads": 3, "head_dim": 64}, MIXED),
    "seven in a group": ({"heads": 7, "key_heads": 1, "head_dim": 26}, MIXED),
    "narrow heads": ({"head_dim": 2}, MIXED),
    "wide heads": ({"heads": 3, "key_heads": 1, "head_dim": 160}, MIXED),
    "a window of one": ({"window": 1}, MIXED),
    "window and soft cap": ({"window": 21, "softcap": 3.0}, [*MIXED, (70, 150)]),
    "long": ({"layers": 1}, [(1500, 1), (0, 3), (511, 2), (700, 250)]),
    "long with a window": ({"layers": 1, "window": 600}, [(1500, 1), (0, 3), (650, 130)]),
    "experts": ({"experts": 3}, MIXED),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cpp_step(case, dtype):
    options, spans = CASES[case]
    problem = Problem(dtype, **options)
    problem.check(spans)
    problem.check(spans, every_token=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_base_products_may_go_to_torch(dtype):
    with torch.profiler.profile() as profiler:
        Problem(dtype, experts=2).check(MIXED, limits=TorchLimits(8, 30))
    inside = [
        e.cpu_parent.name for e in profiler.events() if e.name == "aten::linear" and e.cpu_parent
    ]
    assert inside.count("ctx2lora::decoder_step_") >= 6 + 3  # the last layer keeps 5 tokens


def test_cpp_a_fault_does_not_reach_earlier_tokens():
    problem = Problem(torch.float32)
    cache, flat, step, _ = problem.arguments([(0, 40)])
    step = step._replace(logit_indices=torch.arange(40, dtype=torch.int32))
    step.token_ids.clamp_(min=1)[20] = 0
    problem.decoder.embedding[0] = torch.inf
    logits = step_op("cpp", cache, flat, step, None, None)
    assert logits.isfinite().all(1).tolist() == [True] * 20 + [False] * 20


@pytest.mark.parametrize("value", [-1, 10**6])
@pytest.mark.parametrize(
    "field", ["token_ids", "slot_mapping", "cu_seqlens", "seq_lens", "block_table", "logit_indices"]
)
def test_no_index_leads_out_of_bounds(field, value):
    cache, flat, step, lora = Problem(torch.float32).arguments(MIXED)
    getattr(step, field).view(-1)[1] = value
    with pytest.raises(RuntimeError, match=field):
        step_op("cpp", cache, flat, step, lora, None)


def test_damaged_records_are_refused():
    cache, flat, step, lora = Problem(torch.float32).arguments(MIXED)
    swapped = flat._replace(tensors=flat.tensors[::-1])
    for arguments, cause in [
        ((cache, flat._replace(numbers=flat.numbers[:-1]), step, lora), "too few numbers"),
        ((cache, flat._replace(tensors=flat.tensors[:-1]), step, lora), "too few tensors"),
        ((cache, swapped, step, lora), "must be a matrix"),
        ((cache[:, :1].contiguous(), flat, step, lora), "other layers"),
        ((cache.half(), flat, step, lora), "dtype"),
        ((cache, flat, step, lora._replace(slots=lora.slots + 2)), "slot of the pool"),
        ((cache, flat, step, lora._replace(table=lora.table[:, :3].contiguous())), "no site 3"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            step_op("cpp", *arguments, None)


def test_the_flat_form_loses_nothing_and_passes_opcheck():
    problem = Problem(torch.float32, experts=2)
    cache, *rest = problem.arguments(MIXED[:3])
    assert records.unflatten(rest[0]) == problem.decoder
    expected = step_op("reference", cache.clone(), *rest, None)
    torch.testing.assert_close(step_op("cpp", cache, *rest, None), expected, rtol=1e-4, atol=1e-4)
    torch.library.opcheck(step_op.registered, step_op.flatten(cache.nan_to_num(), *rest, None))
