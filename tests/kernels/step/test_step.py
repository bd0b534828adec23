"""The step's op against its reference in float64. tests/model holds both against transformers."""

import pytest
import torch
from kernel_cases import DTYPES, TRITON, device_for

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.step import decoder_records as records
from ctx2lora_kernels.step.decoder import gpu_obstacle, new_logits, reference, step_op
from ctx2lora_kernels.testing.cases import relative_error
from ctx2lora_kernels.testing.step_cases import STEP_TOLERANCE, StepCase, StepProblem


class Problem(StepProblem):
    def __init__(self, dtype, device="cpu", **options):
        super().__init__(StepCase(**options), dtype, device)

    def arguments(self, spans):
        cache, step, lora = super().arguments(spans)
        return cache, records.flatten(self.decoder), step, lora

    def logits(self, backend, cache, flat, step, lora):
        logits = new_logits(self.decoder, len(step.logit_indices)).fill_(torch.nan)
        step_op(backend, logits, cache, flat, step, lora, False)
        return logits

    def check(self, spans, every_token=False, run=None):
        cache, flat, step, lora = self.arguments(spans)
        if every_token:
            step = step._replace(logit_indices=torch.arange(len(step.token_ids), dtype=torch.int32))
        expected = reference(wide := cache.double(), self.decoder, step, lora)
        logits = run(cache, step, lora) if run else self.logits("cpp", cache, flat, step, lora)
        assert max(map(relative_error, logits, expected)) <= STEP_TOLERANCE[self.dtype]
        assert torch.equal(cache.isnan(), wide.isnan())
        assert relative_error(cache.nan_to_num(), wide.nan_to_num()) <= STEP_TOLERANCE[self.dtype]


MIXED = [(0, 1), (5, 70), (37, 1), (16, 2), (0, 17), (90, 5)]
CASES = {
    "mixed": ({}, MIXED),
    "one head each": ({"heads": 3, "key_heads": 3, "head_dim": 64}, MIXED),
    "seven in a group": ({"heads": 7, "key_heads": 1, "head_dim": 26}, MIXED),
    "narrow heads": ({"head_dim": 2}, MIXED),
    "wide heads": ({"heads": 3, "key_heads": 1, "head_dim": 160}, MIXED),
    "a head that ends in half a pair": ({"heads": 5, "key_heads": 1, "head_dim": 104}, MIXED),
    "a window of one": ({"window": 1}, MIXED),
    "window and soft cap": ({"window": 21, "softcap": 3.0}, [*MIXED, (70, 150)]),
    "long": ({"layers": 1}, [(1500, 1), (0, 3), (511, 2), (700, 250)]),
    "long with a window": ({"layers": 1, "window": 600}, [(1500, 1), (0, 3), (650, 130)]),
    "experts": ({"experts": 3}, MIXED),
    "packed": ({"experts": 3, "schemes": ["GPTQ", "Q4_0", "NF4", "block FP8", "Q5_1"]}, MIXED),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cpp_step(case, dtype):
    options, spans = CASES[case]
    problem = Problem(dtype, **options)
    problem.check(spans)
    problem.check(spans, every_token=True)


SHORT, DECODE = [(0, 1), (5, 37), (16, 2)], [(0, 1), (37, 1), (16, 1)]
ONE_LAYER = {"layers": 1, "heads": 2, "key_heads": 1}
TRITON_CASES = {  # the interpreter is slow, so each case has one dtype
    "mixed": (torch.float32, {}, SHORT),
    "decode": (torch.bfloat16, {}, DECODE),
    "plain": (torch.float16, {"is_plain": True, "layers": 1}, SHORT),
    "seven in a group": (torch.float32, ONE_LAYER | {"heads": 7, "head_dim": 26}, SHORT),
    "narrow heads": (torch.float32, ONE_LAYER | {"head_dim": 2, "window": 1}, SHORT),
    "wide heads": (torch.bfloat16, ONE_LAYER | {"head_dim": 160}, SHORT),
    "window and soft cap": (torch.float32, ONE_LAYER | {"window": 21, "softcap": 3.0}, [(70, 50)]),
    "split in decode": (torch.float32, {"heads": 2, "key_heads": 1}, [(700, 1), (3, 1), (256, 1)]),
    "split in prefill": (torch.float32, ONE_LAYER | {"window": 1100}, [(2100, 3), (0, 3)]),
    "experts": (torch.float32, ONE_LAYER | {"experts": 3}, SHORT),
    "packed": (torch.float32, ONE_LAYER | {"experts": 2, "schemes": ["Q4_0", "GPTQ"]}, DECODE),
    "experts alone": (
        torch.bfloat16,
        ONE_LAYER | {"experts": 2, "width": 0, "softcap": 3.0},
        DECODE,
    ),
}


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("case", TRITON_CASES)
def test_triton_step(case, backend):
    from ctx2lora_kernels.step import gpu

    dtype, options, spans = TRITON_CASES[case]
    problem, is_decode = (
        Problem(dtype, device_for(backend), **options),
        {n for _, n in spans} == {1},
    )

    def run(cache, step, lora):
        # As after a capture: the pool is found through its address, and the rank was not known.
        location = torch.tensor([len(lora.factors), lora.factors.data_ptr()], device=cache.device)
        moved = lora._replace(factors=torch.zeros_like(lora.factors[:16]))
        options = gpu.Options(is_decode, pool_location=location)
        return gpu.run(cache, problem.decoder, step, moved, options)

    problem.check(spans, run=run)


@pytest.mark.parametrize("backend", TRITON)
def test_triton_step_as_an_op_and_with_a_launch_for_what_the_norm_would_expand(
    backend, monkeypatch
):
    monkeypatch.setattr(tuning, "MAX_RANKS_IN_NORM", 0)
    problem = Problem(torch.float32, device_for(backend), **ONE_LAYER)
    flat = records.flatten(problem.decoder)
    problem.check(SHORT, run=lambda cache, *rest: problem.logits(backend, cache, flat, *rest))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"head_dim": 258}, "258 features"),
        ({"heads": 65, "key_heads": 1}, "65 heads share 1"),
        ({"hidden": 16_385, "width": 1}, "16385 wide"),
    ],
)
def test_what_the_gpu_cannot_take_is_named(options, cause):
    problem = Problem(torch.float32, "meta", **options)
    assert cause in gpu_obstacle(problem.decoder, problem.case.head_dim)
    assert gpu_obstacle(Problem(torch.float32, "meta", experts=2).decoder, 16) is None


def test_cpp_a_fault_does_not_reach_earlier_tokens():
    problem = Problem(torch.float32)
    cache, flat, step, _ = problem.arguments([(0, 40)])
    step = step._replace(logit_indices=torch.arange(40, dtype=torch.int32))
    step.token_ids.clamp_(min=1)[20] = 0
    problem.decoder.embedding[0] = torch.inf
    logits = problem.logits("cpp", cache, flat, step, None)
    assert logits.isfinite().all(1).tolist() == [True] * 20 + [False] * 20


@pytest.mark.parametrize("value", [-1, 10**6])
@pytest.mark.parametrize(
    "field", ["token_ids", "slot_mapping", "cu_seqlens", "seq_lens", "block_table", "logit_indices"]
)
def test_no_index_leads_out_of_bounds(field, value):
    problem = Problem(torch.float32)
    cache, flat, step, lora = problem.arguments(MIXED)
    getattr(step, field).view(-1)[1] = value
    with pytest.raises(RuntimeError, match=field):
        problem.logits("cpp", cache, flat, step, lora)


def test_damaged_records_are_refused():
    problem = Problem(torch.float32)
    cache, flat, step, lora = problem.arguments(MIXED)
    swapped = flat._replace(tensors=flat.tensors[::-1])
    for arguments, cause in [
        ((cache, flat._replace(numbers=flat.numbers[:-1]), step, lora), "too few numbers"),
        ((cache, flat._replace(tensors=flat.tensors[:-1]), step, lora), "too few tensors"),
        ((cache, swapped, step, lora), "must be a matrix"),
        ((cache[:, :1].contiguous(), flat, step, lora), "other layers"),
        ((cache.half(), flat, step, lora), "dtype"),
        ((cache, flat, step, lora._replace(rows=Segments(lora.rows.ids + 2))), "slot of the pool"),
        ((cache, flat, step, lora._replace(table=lora.table[:, :3].contiguous())), "no site 3"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            problem.logits("cpp", *arguments)


def test_logits_that_do_not_fit_are_refused():
    problem = Problem(torch.float32)
    cache, flat, step, lora = problem.arguments(MIXED)
    fitting = new_logits(problem.decoder, len(step.logit_indices))
    for logits in (fitting[1:], fitting[:, 1:].contiguous(), fitting.half(), fitting[0]):
        with pytest.raises(RuntimeError, match="logits must be"):
            step_op("cpp", logits, cache, flat, step, lora, False)


def test_the_flat_form_loses_nothing_and_passes_opcheck():
    problem = Problem(torch.float32, experts=2)
    cache, *rest = problem.arguments(MIXED[:3])
    assert records.unflatten(rest[0], torch.float32) == problem.decoder
    expected = problem.logits("reference", cache.clone(), *rest)
    torch.testing.assert_close(problem.logits("cpp", cache, *rest), expected, rtol=1e-4, atol=1e-4)
    torch.library.opcheck(
        step_op.registered, step_op.flatten(expected, cache.nan_to_num(), *rest, False)
    )
