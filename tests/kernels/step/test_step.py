"""Each lowering of a program against its unfused reference in float64.

tests/runner holds programs against transformers.
"""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from candidates import forcing
from kernel_cases import DTYPES, TRITON, device_for

from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.step import cpu, lower, program as ops
from ctx2lora_kernels.step.cpu import CpuProgram, step_op
from ctx2lora_kernels.step.program import Program, Unsupported
from ctx2lora_kernels.step.reference import reference_step
from ctx2lora_kernels.testing.cases import relative_error
from ctx2lora_kernels.testing.step_cases import STEP_TOLERANCE, StepCase, StepProblem

# These are all that a back end must list. Every other op then runs alone.
FEWEST_PATTERNS = lower.embed_with_norm, lower.grouped_projections, lower.rope_with_store


class Problem(StepProblem):
    def __init__(self, dtype, device="cpu", **options):
        super().__init__(StepCase(**options), dtype, device)

    def check(self, spans, every_token=False, run=None):
        cache, step, lora = self.arguments(spans)
        if every_token:
            step = step._replace(logit_indices=torch.arange(len(step.token_ids), dtype=torch.int32))
        wide = [each.double() for each in cache]
        expected = reference_step(self.program, wide, step, lora)
        logits = (run or CpuProgram(self.program).run)(cache, step, lora)
        assert len(logits) == len(expected)
        assert max(map(relative_error, logits, expected)) <= STEP_TOLERANCE[self.dtype]
        for ours, exact in zip(cache, wide, strict=True):
            assert torch.equal(ours.isnan(), exact.isnan())
            error = relative_error(ours.nan_to_num(), exact.nan_to_num())
            assert error <= STEP_TOLERANCE[self.dtype]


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
    "fused weights and a partial rotary": ({"is_fused": True, "rotated": 6}, MIXED),
    "packed": ({"experts": 3, "schemes": ["GPTQ", "Q4_0", "NF4", "block FP8", "Q5_1"]}, MIXED),
    "gpt-oss": ({"is_gpt_oss": True, "experts": 3, "window": 21}, [*MIXED, (1100, 1)]),
    "gpt-oss, packed": ({"is_gpt_oss": True, "experts": 3, "schemes": ["MXFP4"]}, MIXED),
    "post-norm": ({"is_post_norm": True}, MIXED),
    "special tokens": ({"has_special_tokens": True, "rotated": 12}, MIXED),
    "an odd number of pairs": ({"has_special_tokens": True, "rotated": 6}, MIXED),
    "a delta rule": ({"delta": (2, 4, 32, 96), "layers": 3}, [*MIXED, (32, 1), (3, 13)]),
    "an odd delta rule": ({"delta": (2, 6, 5, 67), "is_fused": True}, [*MIXED, (32, 1), (15, 2)]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cpp_step(case, dtype):
    options, spans = CASES[case]
    problem = Problem(dtype, **options)
    problem.check(spans)
    problem.check(spans, every_token=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("softcap", [0.0, 3.0])
def test_cpp_ops_that_no_pattern_fuses(dtype, softcap, monkeypatch):
    monkeypatch.setattr(cpu, "CAPABILITIES", cpu.CAPABILITIES._replace(patterns=FEWEST_PATTERNS))
    Problem(dtype, experts=3, is_fused=True, softcap=softcap).check(MIXED)


SHORT, DECODE = [(0, 1), (5, 37), (16, 2)], [(0, 1), (37, 1), (16, 1)]
ONE_LAYER = {"layers": 1, "heads": 2, "key_heads": 1}
DELTA = {"heads": 2, "key_heads": 1, "delta": (1, 2, 16, 16)}
FUSED = {"is_fused": True, "rotated": 6}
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
    "fused weights and a partial rotary": (torch.float32, ONE_LAYER | FUSED, SHORT),
    "a partial rotary": (torch.float32, ONE_LAYER | {"rotated": 4}, DECODE),
    "gpt-oss": (torch.float32, ONE_LAYER | {"is_gpt_oss": True, "experts": 2, "width": 0}, SHORT),
    "sinks in splits": (torch.float32, ONE_LAYER | {"is_gpt_oss": True}, [(700, 1), (3, 1)]),
    "post-norm": (torch.float32, ONE_LAYER | {"is_post_norm": True}, SHORT),
    "special tokens": (
        torch.float32,
        ONE_LAYER | {"has_special_tokens": True, "rotated": 12},
        SHORT,
    ),
    "a delta rule": (torch.float32, DELTA, [(16, 1), (5, 37), (0, 2), (1, 2), (0, 1), (32, 9)]),
    "an odd delta rule": (torch.float32, DELTA | {"delta": (2, 4, 5, 35), "is_fused": True}, SHORT),
    "a delta rule in decode": (torch.bfloat16, DELTA, [(32, 1), (16, 1), (0, 1), (5, 1)]),
    "two groups": (torch.float32, {"heads": 2, "key_heads": 1, "window": 3}, DECODE),
    "experts": (torch.float32, ONE_LAYER | {"experts": 3}, SHORT),
    "packed": (torch.float32, ONE_LAYER | {"experts": 2, "schemes": ["Q4_0", "GPTQ"]}, DECODE),
    "packed in bf16": (
        torch.bfloat16,
        ONE_LAYER | {"hidden": 48, "width": 32, "schemes": ["Q4_0", "GPTQ", "NF4"]},
        DECODE,
    ),
    "experts alone": (
        torch.bfloat16,
        ONE_LAYER | {"experts": 2, "width": 0, "softcap": 3.0},
        DECODE,
    ),
}


WITH_CANDIDATES = ["decode", "fused weights and a partial rotary", "packed"]


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize(
    ("case", "candidates"),
    [
        *((case, ()) for case in TRITON_CASES),
        *((case, ("one launch", "dependent launch")) for case in WITH_CANDIDATES),
        ("plain", ("dependent launch",)),
        ("a delta rule in decode", ("one launch", "dependent launch")),
        ("packed in bf16", ("decoding in registers", "one launch", "dependent launch")),
    ],
    ids=str,
)
def test_triton_step(case, candidates, backend):
    from ctx2lora_kernels.step import gpu

    dtype, options, spans = TRITON_CASES[case]
    problem, is_decode = (
        Problem(dtype, device_for(backend), **options),
        {n for _, n in spans} == {1},
    )

    def run(cache, step, lora):
        # As after a capture: the pool is found through its address, and the rank was not known.
        location = lora.table.new_tensor([len(lora.factors), lora.factors.data_ptr()])
        moved = lora._replace(factors=torch.zeros_like(lora.factors[:16]))
        options = gpu.Options(is_decode, pool_location=location)
        return gpu.GpuProgram(problem.program).run(cache, step, moved, options)

    with forcing(*candidates):
        problem.check(spans, run=run)


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("candidates", [(), ("one launch",)], ids=str)
def test_triton_finishes_the_planes_that_no_fused_launch_reads(backend, candidates, monkeypatch):
    from ctx2lora_kernels.step import gpu

    monkeypatch.setattr(gpu, "CAPABILITIES", gpu.CAPABILITIES._replace(patterns=FEWEST_PATTERNS))
    problem = Problem(torch.float32, device_for(backend), **ONE_LAYER)
    program = gpu.GpuProgram(problem.program)
    with forcing(*candidates):
        problem.check(DECODE, run=lambda *arguments: program.run(*arguments, gpu.Options()))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"head_dim": 514}, "514 features"),
        ({"delta": (1, 1, 257, 4)}, "257 features"),
        ({"heads": 65, "key_heads": 1}, "65 heads share 1"),
        ({"hidden": 16_385, "width": 1}, "16385 wide"),
    ],
)
def test_what_the_gpu_cannot_take_is_named(options, cause):
    gpu = pytest.importorskip("ctx2lora_kernels.step.gpu")
    with pytest.raises(Unsupported, match=cause):
        gpu.GpuProgram(Problem(torch.float32, "meta", **options).program)


def launch_kinds(program):
    launches = lower.lower(program, cpu.CAPABILITIES).launches
    return [type(getattr(each, "op", each)).__name__ for each in launches]


@pytest.mark.parametrize("options", [{"is_plain": True}, {}, {"is_fused": True, "rotated": 4}])
def test_a_dense_layer_takes_nine_launches_and_no_buffers_of_its_own(options):
    two, four = (Problem(torch.float32, "meta", layers=n, **options).program for n in (2, 4))
    assert launch_kinds(two)[1:10] == [
        *("GroupedLinear", "RopeStore", "Attention", "GroupedLinear", "AddNorm"),
        *("GroupedLinear", "GatedActivation", "GroupedLinear", "AddNorm"),
    ]
    assert launch_kinds(two)[11:14] == ["RopeStore", "DropTokens", "Attention"]
    assert len(launch_kinds(four)) - len(launch_kinds(two)) == 18
    assert lower.lower(two, cpu.CAPABILITIES).buffers == lower.lower(four, cpu.CAPABILITIES).buffers


def test_a_value_with_a_second_reader_is_not_fused_away():
    problem = Problem(torch.float32, layers=1)
    *body, final_norm, head, _ = problem.program.ops
    first_sum = next(op for op in body if isinstance(op, ops.Add))
    branch_norm = first_sum.y.source.x.source
    assert isinstance(branch_norm, ops.Norm)
    again = ops.Add(final_norm.out, branch_norm.out)
    problem.program = Program([*body, final_norm, again, replace(head, x=again.out)])
    assert "Norm" in launch_kinds(problem.program)
    problem.check(MIXED)


class Unusual(Problem):
    """One layer of what a new family might write, and no pattern expects."""

    def _decoder(self):
        emit, hidden = self._emit, self.case.hidden
        x = emit(ops.Embed(self._normal(self.case.vocabulary, hidden)))

        # Attention from one weight, with a norm over all keys, no rotary embedding, and a gate.
        q, k, v, gate = self._project(x, 48).split(16, 8, 8, 16)
        state = ops.PagedState(2, 4)
        emit(ops.Store(self._norm(k).by_head(4), v.by_head(4), state))
        attended = emit(ops.Attention(q.by_head(4), state, 0.5)).flat()
        gated = emit(ops.Multiply(attended, emit(ops.Activate(gate, "sigmoid"))))
        attended = self._project(gated, hidden)

        # Beside it, two sets of experts that share a router, and a second embedding.
        routed = self._experts(x)
        again = emit(replace(routed.source, x=self._norm(x)))
        embedded = emit(ops.Embed(self._normal(self.case.vocabulary, hidden)))
        for branch in routed, self._norm(again), embedded, attended:
            x = emit(ops.Add(x, branch))

        logits = self._project(self._norm(x), self.case.vocabulary)
        emit(ops.Multiply(emit(ops.Activate(logits, "sigmoid")), logits))


@pytest.mark.parametrize("backend", ["cpp", *TRITON])
def test_an_unusual_program(backend):
    problem, run = Unusual(torch.float32, device_for(backend), experts=2, ranks=[3]), None
    if backend != "cpp":
        from ctx2lora_kernels.step import gpu

        run = partial(gpu.GpuProgram(problem.program).run, options=gpu.Options())
    problem.check([(0, 1), (5, 3), (2, 2)], run=run)


class Mutated(Problem):
    """The usual decoder, in which some values are replaced at random, to upset the patterns."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        options = {name: self._random.choice([0, 1]) for name in ("is_plain", "is_fused")}
        options |= {name: self._random.choice([0, 3]) for name in ("experts", "softcap", "window")}
        super().__init__(torch.float32, hidden=32, width=32, **options)

    def _emit(self, op):
        view = super()._emit(op)
        is_kept = isinstance(op, ops.Store | ops.Route) or self._random.random() > 0.15
        return view if is_kept else self._mutate(view)

    def _mutate(self, x):
        emit, choice, columns = self._emit, self._random.choice, x.source.columns
        alike = [op for op in self._ops if op.columns == columns and not isinstance(op, ops.Route)]
        other = choice(alike).out.by_head(x.width)

        def activated(view):
            return emit(ops.Activate(view, choice(["silu", "sigmoid", "softcap"]), 2.0))

        def every_other_head():
            return self._project(x, 2 * columns).by_head(2 * x.width).split(x.width, x.width)[1]

        mutations = [
            lambda: other,
            lambda: self._norm(emit(ops.Add(other, x))),
            lambda: emit(ops.Multiply(activated(x), x)),
            lambda: emit(ops.Multiply(activated(every_other_head()), other)),
            lambda: emit(ops.Multiply(x, activated(self._project(other, 1)))),
            lambda: emit(ops.Add(x, self._normal(x.width))),
            lambda: self._norm(x.flat()),
            lambda: self._project(x, 3 + columns).split(3, columns)[1],
            lambda: choice([self._project(x, columns) for _ in range(4)]),
        ]
        return choice(mutations)().by_head(x.width)


@pytest.mark.parametrize("seed", range(40))
def test_cpp_random_programs(seed, monkeypatch):
    monkeypatch.setitem(STEP_TOLERANCE, torch.float32, 1e-4)  # they are deeper, and not well scaled
    Mutated(seed).check(SHORT)


def test_a_gpu_refuses_to_rotate_the_tokens_that_it_has_dropped():
    gpu = pytest.importorskip("ctx2lora_kernels.step.gpu")
    program = Problem(torch.float32, "meta").program
    rotated = ops.Rope(program.logits, ops.Rotary(torch.ones(2), 1.0))
    with pytest.raises(Unsupported, match="after the last projection"):
        gpu.GpuProgram(Program([*program.ops, rotated]))


def test_cpp_a_fault_does_not_reach_earlier_tokens():
    problem = Problem(torch.float32)
    cache, step, _ = problem.arguments([(0, 40)])
    step = step._replace(logit_indices=torch.arange(40, dtype=torch.int32))
    step.token_ids.clamp_(min=1)[20] = 0
    problem.program.ops[0].table[0] = torch.inf
    logits = CpuProgram(problem.program).run(cache, step, None)
    assert logits.isfinite().all(1).tolist() == [True] * 20 + [False] * 20


INDICES = ["token_ids", "cache_indices", "cu_seqlens", "seq_lens", "block_tables", "logit_indices"]


@pytest.mark.parametrize("value", [-1, 10**6])
@pytest.mark.parametrize("field", INDICES)
def test_no_index_leads_out_of_bounds(field, value):
    problem = Problem(torch.float32, window=4)
    cache, step, lora = problem.arguments(MIXED)
    getattr(step, field).view(-1)[-2] = value
    with pytest.raises(RuntimeError, match=field.removesuffix("s")):
        CpuProgram(problem.program).run(cache, step, lora)


@pytest.mark.parametrize(("field", "value"), [(0, -1), (0, 19), (1, -1), (1, 19), (2, 19)])
def test_no_place_leads_out_of_bounds(field, value):
    problem = Problem(torch.float32, delta=(1, 1, 4, 4))
    program, (cache, step, lora) = CpuProgram(problem.program), problem.arguments(MIXED)
    step.sequence_info[-1, field] = value
    with pytest.raises(RuntimeError, match="a place that the cache does not have"):
        program.run(cache, step, lora)
    with pytest.raises(RuntimeError, match="needs sequence_info"):
        program.run(cache, step._replace(sequence_info=None), lora)


def test_arguments_that_do_not_fit_are_refused():
    problem = Problem(torch.float32)
    program, (cache, step, lora) = CpuProgram(problem.program), problem.arguments(MIXED)
    for arguments, cause in [
        (([cache[0][:, :1].contiguous()], step, lora), "field layer is out of range"),
        (([cache[0].half()], step, lora), "dtype"),
        ((cache * 2, step, lora), "for each group"),
        ((cache, step, lora._replace(rows=Segments(lora.rows.ids + 2))), "slot of the table"),
        ((cache, step, lora._replace(table=lora.table[:, :3].contiguous())), "field site"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            program.run(*arguments)
    fitting = program.run(cache, step, lora)
    for logits in (fitting[1:], fitting[:, 1:].contiguous(), fitting.half(), fitting[0]):
        with pytest.raises(RuntimeError, match="logits must be"):
            step_op(*program.arguments(logits, cache, step, lora, False))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("fields", lambda fields: fields[:-1], "damaged"),
        ("tensors", lambda tensors: tensors[:-1], "out of range"),
        ("tensors", lambda tensors: tensors[::-1], "do not fit at the embedding"),
        ("words", lambda words: words.replace("epsilon", "eps"), "has no field epsilon"),
        ("words", lambda words: words.replace("key_norm", "other"), "do not know the field other"),
        ("words", lambda words: words.replace("AddNorm", "Other"), "do not know the launch Other"),
    ],
)
def test_fields_cross_into_cpp_by_name_and_none_is_ignored(name, damage, cause):
    problem = Problem(torch.float32)
    program = CpuProgram(problem.program)
    setattr(program, name, damage(getattr(program, name)))
    with pytest.raises(RuntimeError, match=cause):
        program.run(*problem.arguments(MIXED))


def test_the_op_passes_opcheck():
    problem = Problem(torch.float32, experts=2, window=4)
    program, (cache, step, lora) = CpuProgram(problem.program), problem.arguments(MIXED[:3])
    logits, cache = program.run(cache, step, lora), [each.nan_to_num() for each in cache]
    torch.library.opcheck(step_op, program.arguments(logits, cache, step, lora, False))
