import pytest
import torch
from kernel_cases import BACKENDS, device_for

from ctx2lora_kernels.core.checksum import WINDOW, checksums, checksums_op, step_for
from ctx2lora_kernels.core.native import ops


def checksum_in_python(data, step):
    windows = [data[start : start + WINDOW] for start in range(0, len(data), step)]
    return sum(
        number * byte * pow(7919, place, 32749)
        for number, window in enumerate(windows, 1)
        for place, byte in enumerate(window, 1)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_matches_the_definition(backend):
    torch.manual_seed(0)
    tensors = [torch.randn(size) for size in (0, (), 16, 17, (9, 100))]
    tensors += [torch.randn(3, 7, 77).bfloat16()[1:], torch.randn(66_000).half()]
    steps = [64, 64, 64, 64, 336, 90, 64]
    data = [bytes(each.flatten().view(torch.uint8).tolist()) for each in tensors]
    found = checksums_op(backend, [each.to(device_for(backend)) for each in tensors], steps)
    assert found.tolist() == list(map(checksum_in_python, data, steps))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((300, 150), torch.bfloat16), ((3, 50, 130), torch.float32), ((60, 900), torch.float32)],
)
def test_a_sample_shows_a_change_of_any_row_or_column(shape, dtype, transposed):
    stored = torch.randn(shape).to(dtype)
    assert step_for(stored.shape, stored.itemsize) > WINDOW
    tensor, matrix = stored.mT if transposed else stored, stored.flatten(0, -2)
    for line in (*matrix, *matrix.T):
        before = checksums([tensor])
        line.neg_()
        assert checksums([tensor]) != before
    before = checksums([tensor])
    matrix[[3, 7]] = matrix[[7, 3]]
    assert checksums([tensor]) != before


def test_small_tensors_and_vectors_are_read_whole():
    for shape in (128, 128), (200_000,), (8, 8192):
        assert step_for(torch.Size(shape), 4) == WINDOW


def test_opcheck():
    torch.library.opcheck(ops.checksums.default, ([torch.randn(5), torch.randn(9, 40)], [64, 96]))
