import pytest
import torch
from kernel_cases import DTYPES

from ctx2lora.bench.cases import TOLERANCE, relative_error
from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, decoder
from ctx2lora_kernels.native import ops
from ctx2lora_kernels.rows import checked_lora_args

WIDTH, DEPTH, HEADS, KEY_HEADS, HIDDEN, LAYERS = 37, 10, 6, 2, 51, 2
Q, K = HEADS * DEPTH, KEY_HEADS * DEPTH
SHAPES = [(Q, WIDTH), (K, WIDTH), (K, WIDTH), (WIDTH, Q), *2 * [(HIDDEN, WIDTH)], (WIDTH, HIDDEN)]


def problem(dtype, ids, tokens, past):
    """The arguments of `decoder_layers` but the mask. Layer 1 has biases and head norms."""
    torch.manual_seed(0)

    def random(*shape, scale=1.0):
        return (scale * torch.randn(shape)).to(dtype)

    weights = [random(*shape, scale=shape[1] ** -0.5) for shape in LAYERS * SHAPES]
    weights[3] = weights[3].T.contiguous().T
    biases = [None] * 7 + [random(out, scale=0.3) for out, _ in SHAPES]
    norms = [random(WIDTH), random(WIDTH), None, None, *random(2, WIDTH), *random(2, DEPTH)]
    adapters = [
        [
            LoraWeights(random(rank, n, scale=n**-0.5), random(out, rank, scale=0.2), 1.5)
            for out, n in LAYERS * SHAPES
        ]
        for rank in (3, 8)
    ]
    pool, x = LoraPool.pack(adapters), random(len(ids), tokens, WIDTH)
    lora = checked_lora_args(x, LAYERS * SHAPES, pool, RowTable.from_ids(ids, pool), 0)
    turns = 9 * torch.randn(len(ids), tokens, DEPTH)
    cache = list(random(2 * LAYERS, len(ids), past, KEY_HEADS, DEPTH).transpose(2, 3))
    layers = decoder.Layers(weights, biases, norms, 0.01, 0.2)
    return x, layers, (turns.cos().to(dtype), turns.sin().to(dtype)), lora, cache


def in_float64(index, x, layers, cos_sin, lora, cache, mask):
    def wide(tensors, count):
        return [t if t is None else t.double() for t in tensors[index * count :][:count]]

    layer = decoder.Layers(*map(wide, layers[:3], (7, 7, 4)), *layers[3:])
    lora = lora and lora._replace(site=7 * index)
    return decoder.reference(x.double(), layer, cos_sin, lora, wide(cache, 2), mask)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("ids", "tokens", "past"), [([0], 1, 5), ([1, -1, 0], 7, 0), ([0, 1] * 13, 2, 70)]
)
@pytest.mark.parametrize("variant", ["causal", "masked", "bare"])
def test_layers_match_float64(dtype, ids, tokens, past, variant):
    x, layers, cos_sin, lora, cache = problem(dtype, ids, tokens, past)
    lora = None if variant == "bare" else lora
    mask = torch.ones(1, 1, tokens, past + tokens, dtype=torch.bool).tril(past)
    if variant == "masked":
        mask = torch.rand(len(ids), 1, tokens, past + tokens) < 0.6
    outs, grown = decoder.decoder_layers(
        x, layers, cos_sin, lora, cache, mask if variant == "masked" else None
    )
    for index, before in enumerate([x, *outs[:-1]]):
        out, own = in_float64(index, before, layers, cos_sin, lora, cache, mask)
        pairs = zip([outs[index], *grown[2 * index :]], [out, *own], strict=False)
        # A layer rounds about ten times on the way.
        assert max(relative_error(*pair) for pair in pairs) < 3 * TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_paged_cache_gives_the_bits_of_a_growing_one(dtype):
    x, layers, cos_sin, lora, cache = problem(dtype, [1], 3, 9)
    expected, grown = decoder.decoder_layers(x, layers, cos_sin, lora, cache, None)
    reads = torch.randperm(40)[:14]
    pages = list(torch.full((4, 1, 40, KEY_HEADS, DEPTH), torch.nan, dtype=dtype).transpose(2, 3))
    for page, past in zip(pages, cache, strict=True):
        page[:, :, reads[2:11]] = past
    spans = torch.tensor([[2, 12], [2, 13], [2, 14]], dtype=torch.int32)
    outs = decoder.paged_decoder_layers_(x, layers, cos_sin, lora, pages, reads[11:], reads, spans)
    assert all(map(torch.equal, outs, expected))
    assert all(map(torch.equal, (page[:, :, reads[2:]] for page in pages), grown))
    for writes, bad in (reads[11:] + 40, reads), (reads[11:], reads - 40):
        with pytest.raises(RuntimeError, match="outside the cache"):
            decoder.paged_decoder_layers_(x, layers, cos_sin, lora, pages, writes, bad, spans)


def test_every_tensor_is_checked():
    x, layers, cos_sin, lora, cache = problem(torch.float32, [0, 1], 2, 3)
    for tensors in (*layers[:3], cache):
        for index, tensor in enumerate(list(tensors)):
            for axis in range(0 if tensor is None else tensor.dim()):
                tensors[index] = tensor.narrow(axis, 0, tensor.shape[axis] - 1)
                with pytest.raises(RuntimeError):
                    decoder.decoder_layers(x, layers, cos_sin, lora, cache, None)
            tensors[index] = tensor
    with pytest.raises(RuntimeError, match="too few"):
        decoder.decoder_layers(x, layers, cos_sin, lora._replace(site=1), cache, None)
    with pytest.raises(RuntimeError, match="the mask must be"):
        decoder.decoder_layers(x, layers, cos_sin, lora, cache, torch.ones(2, 1, 2, 4).bool())


def test_opcheck():
    *arguments, cache = problem(torch.float32, [0], 2, 3)
    shared = decoder._shared(*arguments)
    torch.library.opcheck(ops.decoder_layers.default, (*shared, cache, None))
    places = torch.tensor([2, 0]), torch.tensor([1, 2, 0]), torch.tensor([[0, 2], [0, 3]]).int()
    pages = [each.clone() for each in cache]
    torch.library.opcheck(ops.paged_decoder_layers_.default, (*shared, pages, *places))
