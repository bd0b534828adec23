import pytest
import torch
import torch.nn.functional as F
from kernel_cases import DTYPES, TRITON, device_for

from ctx2lora_kernels.attention.paged import AttentionRule, Sequences, paged_attention_op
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
def test_against_pytorch(backend, dtype, window, spans):
    arguments, expected = problem(spans, dtype, device_for(backend), window)
    assert relative_error(paged_attention_op(backend, *arguments), expected) <= 2 * TOLERANCE[dtype]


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
