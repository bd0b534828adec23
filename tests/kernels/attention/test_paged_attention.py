import pytest
import torch
import torch.nn.functional as F
from candidates import forcing
from kernel_cases import DTYPES, TRITON, device_for

from ctx2lora_kernels.attention.paged import AttentionRule, Sequences, paged_attention_op
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.testing.cases import TOLERANCE, relative_error

BLOCK = 16


def problem(spans, dtype, device="cpu", window=0):
    """The arguments for (cached, new) tokens, and PyTorch's answer in float64."""
    torch.manual_seed(0)
    cache = torch.randn(8 * len(spans), 2, 2, BLOCK, 24).to(dtype)
    table = torch.randperm(len(cache)).view(len(spans), -1)
    queries, expected = [torch.randn(new, 6, 24).to(dtype) for _, new in spans], []
    for (cached, new), q, blocks in zip(spans, queries, table, strict=True):
        k, v = torch.cat(list(cache[blocks]), 2)[:, :, : cached + new].double().unbind(1)
        mask = torch.ones(new, cached + new).tril(cached).triu(cached + 1 - (window or 999))
        out = F.scaled_dot_product_attention(
            q.double().transpose(0, 1), k, v, mask.bool(), scale=0.3, enable_gqa=True
        )
        expected.append(out.transpose(0, 1))
    starts = torch.tensor([0, *map(len, queries)]).cumsum(0)
    parts = [each.to(device, torch.int32) for each in (torch.tensor(spans).sum(1), table, starts)]
    sequences = Sequences(*parts[:2], None if starts[-1] == len(spans) else parts[2])
    tensors = torch.cat(queries).to(device), cache.to(device)
    return [*tensors, sequences, AttentionRule(0.3, window=window)], torch.cat(expected)


@pytest.mark.parametrize("backend", ["reference", "cpp", *TRITON])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize("spans", [[(0, 1), (100, 1)], [(5, 70), (37, 1), (0, 17)]], ids=str)
def test_against_pytorch(backend, dtype, window, spans, monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.attention.paged.MAX_QUERIES", 32)  # as in a long prompt
    arguments, expected = problem(spans, dtype, device_for(backend), window)
    assert relative_error(paged_attention_op(backend, *arguments), expected) <= 2 * TOLERANCE[dtype]


def run_padded(arguments, tokens=5, is_chained=False):
    """As a graph does: empty sequences follow, and then one of `tokens` that has no keys."""
    from ctx2lora_kernels.attention.triton_paged import PagedAttention

    q, cache, (seq_lens, table, cu_seqlens), rule = arguments
    unused = torch.ones(cache.shape[0], BLOCK, dtype=torch.bool, device=q.device)
    for blocks, length in zip(table, seq_lens.tolist(), strict=True):
        positions = torch.arange(length, device=q.device)
        unused[blocks[positions // BLOCK], positions % BLOCK] = False
    cache.movedim(3, 1)[unused] = torch.nan
    cu_seqlens = torch.cat([cu_seqlens, cu_seqlens.new_tensor([len(q), len(q) + tokens])])
    sequences = Sequences(F.pad(seq_lens, (0, 2)), F.pad(table, (0, 0, 0, 2)), cu_seqlens)
    q = F.pad(q, (0, 0, 0, 0, 0, tokens), value=1)
    out = PagedAttention(cache, sequences, len(q), q.shape[1], rule, is_chained).run(q, cache)
    assert not out[-tokens:].any()
    return out[:-tokens]


@pytest.fixture
def short_splits(monkeypatch):
    """Contexts are split from 32 keys on, and there are fewer programs than tiles of prompts."""
    tile = tuning.attention_tile
    shorter = {"block_n": 16, "split_keys": 16}
    monkeypatch.setattr(tuning, "attention_tile", lambda *sizes: tile(*sizes)._replace(**shorter))
    monkeypatch.setattr(tuning, "USUAL_PROMPTS", 0)
    monkeypatch.setattr(tuning, "target_programs", lambda: 12)


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("window", [0, 40])
@pytest.mark.parametrize(
    "spans",
    [[(100, 1), (3, 1), (120, 2)], [(0, 2)] * 7 + [(40, 1), (90, 22)]],
    ids=["long", "many"],
)
def test_a_padded_batch_with_splits(backend, window, spans, short_splits):
    arguments, expected = problem(spans, torch.float32, device_for(backend), window)
    assert relative_error(run_padded(arguments), expected) <= 2 * TOLERANCE[torch.float32]


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize(
    ("spans", "window", "dtype"),
    [
        ([(37, 1), (0, 40), (21, 19), (9, 3), (0, 2)], 0, torch.float16),
        ([(70, 30), (4, 1), (0, 2)], 21, torch.float16),
        ([(9, 1), (120, 3)], 0, torch.bfloat16),
        ([(5, 3)], 1, torch.float16),
    ],
    ids=["more prompts than it takes", "a window", "splits and padding", "a window of one"],
)
def test_flash_attention(backend, spans, window, dtype, short_splits):
    arguments, expected = problem(spans, dtype, device_for(backend), window)
    with forcing("flash attention", "dependent launch"):
        out = run_padded(arguments, is_chained=tuning.is_chained("attention", 1, dtype, None))
    assert relative_error(out, expected) <= 2 * TOLERANCE[dtype]


@pytest.mark.parametrize("backend", TRITON)
def test_flash_attention_declines_a_soft_cap_and_fp32(backend, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", None)
    for dtype, softcap in [(torch.float16, 2.0), (torch.float32, 0.0)]:
        (*tensors, rule), _ = problem([(3, 4)], dtype, device_for(backend))
        arguments = *tensors, rule._replace(softcap=softcap)
        with forcing("flash attention"):
            assert tuning.uses_flash(4, 6, 2, 24, torch.float16)
            out = paged_attention_op(backend, *arguments)
        expected = paged_attention_op("reference", *arguments)
        assert relative_error(out, expected) <= 2 * TOLERANCE[dtype]


@pytest.mark.parametrize("spans", [[(3, 1)], [(3, 4)]], ids=str)
def test_opcheck(spans):
    arguments, _ = problem(spans, torch.float32)
    torch.library.opcheck(paged_attention_op.registered, paged_attention_op.flatten(*arguments))


@pytest.mark.parametrize(
    ("place", "change", "cause"),
    [
        (0, lambda q: q[:, :5].contiguous(), "the query must be"),
        (0, lambda q: q.half(), "the query must be"),
        (0, lambda q: q.repeat(2, 1, 1), "cover the tokens"),
        (1, lambda cache: cache[:2], "block_table"),
        (1, lambda cache: cache[0], "the cache must be"),
        (2, lambda s: s._replace(seq_lens=s.seq_lens + 200), "seq_lens"),
        (2, lambda s: s._replace(seq_lens=s.seq_lens * 0), "by at most seq_lens"),
    ],
)
def test_bad_arguments_are_refused(place, change, cause):
    arguments, _ = problem([(3, 1)], torch.float32)
    arguments[place] = change(arguments[place])
    with pytest.raises(RuntimeError, match=cause):
        paged_attention_op("cpp", *arguments)
