"""Every public function answers a bad argument with a ValueError."""

import numpy as np
import pytest
import torch
from kernel_cases import BACKENDS, device_for
from torch.utils._python_dispatch import TorchDispatchMode

import ctx2lora_kernels as kernels
from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, SlotTable

ones = torch.ones
ONE = LoraWeights(ones(2, 8), ones(6, 2))


def good_calls():
    """A function and its arguments, with every optional one given."""
    pool, table, ids = LoraPool.pack([[ONE]]), SlotTable(4, 2), torch.tensor([[0], [1], [0]])
    table.plan([0, 1, -1])
    lora = {"pool": pool, "rows": RowTable.from_ids([0, -1, 0], pool), "site": 0, "backend": "cpp"}
    x, a, b = {"x": ones(3, 8)}, {"a": ones(2, 4, 8)}, {"b": ones(2, 6, 4), "offset": 0}
    out, shrunk = {"out": ones(3, 6)}, {"shrunk": ones(1, 3, 4)}
    slots = {"table": table, "backend": "cpp"}
    moe = {"ids": ids, "weights": ones(3, 1), "up": ones(2, 6, 8), "down": ones(2, 8, 3)}
    moe |= {"up_bias": ones(2, 6), "down_bias": ones(2, 8), "activation": "swiglu"}
    moe |= {"pool": LoraPool.pack([[LoraWeights(ones(2, 1, 8), ones(2, 6, 1)), None]])}
    moe |= {"expert_map": torch.tensor([1, 0]), "after_down": None}
    moe |= {"after_up": lambda y, x: None}
    rule = {"k": 2, "scoring": "sigmoid", "bias": ones(8), "groups": 2, "top_groups": 1}
    rule |= {"group_score": "max", "renormalize": True, "scale": 2.0, "backend": "cpp"}
    vectors = {"scale": 2.0, "gain": ones(6), "bias": ones(6)}
    return {
        "LoraWeights": (LoraWeights, {"a": ones(2, 8), "b": ones(6, 2)} | vectors),
        "LoraPool": (LoraPool.pack, {"adapters": [[ONE]], "dtype": torch.half, "device": "cpu"}),
        "RowTable": (RowTable.from_ids, {"ids": [0, -1], "pool": pool}),
        "SlotTable": (SlotTable, {"max_tokens": 4, "num_slots": 2, "device": "cpu"}),
        "plan": (table.plan, {"slots": [0, 1]}),
        "for_experts": (table.for_experts, {"ids": ids, "num_experts": 2, "expert_map": ids[:, 0]}),
        "batched_lora": (kernels.batched_lora, x | lora | {"weight": ones(6, 8), "bias": ones(6)}),
        "with lists": (kernels.batched_lora, x | lora | {"weight": [ones(6, 8)], "bias": [None]}),
        "batched_lora_": (kernels.batched_lora_, out | x | lora),
        "stacked_lora_": (kernels.stacked_lora_, out | x | a | b | slots),
        "lora_shrink_": (kernels.lora_shrink_, shrunk | x | a | slots),
        "lora_expand_": (kernels.lora_expand_, out | shrunk | b | slots),
        "route": (kernels.route, {"logits": ones(3, 8)} | rule),
        "sort_by_expert": (kernels.sort_by_expert, {"ids": ids, "num_experts": 2, "backend": None}),
        "experts": (kernels.experts, x | lora | moe),
    }


# No argument takes any of these.
NEVER_RIGHT = [object(), "text", 1j, {"name": ONE}, {0}, [object()], ones(5, 5, 5, 5, 5)]
NEVER_RIGHT += [np.ones((5, 5))]
# Some arguments do take some of these.
ODD = [None, -1, 0, 1.0, 2**70, torch.nan, [], [None], [[]], [0, None], [2**70], ONE, torch.int8]
ODD += [ones(()), ones(0), np.array(1.5), [ONE], [[(ones(2, 8), ones(6, 2))]], lambda *_: None]


def odd_forms(tensor):
    dtypes = torch.bool, torch.int8, torch.int64, torch.float8_e4m3fn, torch.half, torch.cfloat
    yield from (tensor.to(dtype) for dtype in dtypes)
    yield from (tensor.numpy(), tensor.tolist(), tensor.to_sparse(), tensor.to("meta"))
    yield from (tensor[None], tensor[0], tensor[:0], tensor[..., :0], tensor[..., 1:])


def test_the_table_has_every_public_name():
    assert set(kernels.__all__) <= good_calls().keys()


@pytest.mark.filterwarnings("ignore:no such kernel")
@pytest.mark.parametrize("name", good_calls())
def test_a_bad_argument_is_a_value_error(name):
    function, arguments = good_calls()[name]
    function(**arguments)
    faults = []
    for key, good in arguments.items():
        forms = list(odd_forms(good)) if isinstance(good, torch.Tensor) else []
        for index, value in enumerate(NEVER_RIGHT + ODD + forms):
            try:
                function(**arguments | {key: value})
            except ValueError:
                continue
            except Exception as error:
                faults.append(f"{key}={value!r:.60}: {error!r:.100}")
            else:
                faults += [f"{key}={value!r:.60} was accepted"] * (index < len(NEVER_RIGHT))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("part", ["a", "b", "gain", "bias"])
def test_a_pool_refuses_what_its_dtype_cannot_hold(part):
    parts = {"a": ones(2, 8), "b": ones(6, 2), "gain": ones(6), "bias": ones(6)}
    parts[part].view(-1)[-1] = -7e4
    adapters = [[LoraWeights(ones(2, 8).half(), ones(6, 2).half())], [LoraWeights(**parts)]]
    with pytest.raises(ValueError, match=r"overflows torch\.float16"):
        LoraPool.pack(adapters)
    assert LoraPool.pack(adapters, dtype=torch.bfloat16).num_slots == 2


@pytest.mark.parametrize("scale", [torch.nan, -torch.inf, 1e39])
def test_a_scale_must_be_finite(scale):
    with pytest.raises(ValueError, match="scale must be finite"):
        LoraPool.pack([[LoraWeights(ONE.a, ONE.b, scale)]])
    with pytest.raises(ValueError, match="scale must be finite"):
        kernels.route(ones(1, 4), 2, scale=scale)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [0, 1, 40])
@pytest.mark.parametrize("widths", [[0], [0, 6]])
def test_every_back_end_takes_empty_outputs(widths, length, backend):
    device = device_for(backend)
    pool = LoraPool.pack([[LoraWeights(ones(2, 8), ones(n, 2)) for n in widths]], device=device)
    x, weights = ones(1, length, 8).to(device), [ones(n, 8).to(device) for n in widths]
    outs = kernels.batched_lora(x, weights, pool, RowTable.from_ids([0], pool), backend=backend)
    assert [out.tolist() for out in outs] == [[[[8 + 16] * n] * length] for n in widths]


class OnDevice(torch.Tensor):
    """It says that it is not on the CPU."""

    is_cpu = False


class NoReadingBack(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "plan",
    [lambda ids: RowTable.from_ids(ids, LoraPool.pack([[ONE], [ONE]])), SlotTable(4, 2).plan],
    ids=["RowTable", "SlotTable"],
)
def test_an_id_past_the_last_slot_fails_on_the_device_without_being_read_back(plan):
    with NoReadingBack():
        plan(torch.tensor([1, -1, -7]).as_subclass(OnDevice))
        for wrong in (2, 2**32):
            with pytest.raises(RuntimeError, match="past the last slot"):
                plan(torch.tensor([1, wrong]).as_subclass(OnDevice))
