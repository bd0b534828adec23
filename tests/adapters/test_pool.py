import inspect
import itertools
import os
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from tiny_models import (
    assert_same_logits,
    expected_logits,
    forward_inputs,
    save_adapter,
    tiny_model,
)

from ctx2lora import Adapter, Ctx2LoraError, MultiLoraModel
from ctx2lora.adapters import pool as pool_module
from ctx2lora.adapters.adapter import StoredAdapter
from ctx2lora.adapters.pool import AdapterPool, Lease, PoolBusy, Registration
from ctx2lora.adapters.residents import Extra, Fitted
from ctx2lora_kernels.lora.entries import Entry, LoraWeights, read_entry

CPU, UNIT, CAPACITY = torch.device("cpu"), 32, 12  # a unit is the elements of one rank
NAMES, RANKS = st.sampled_from("abcdef"), st.integers(1, 6)


class PoolMachine(RuleBasedStateMachine):
    """An adapter is filled with its serial number, and takes one unit more than its rank."""

    def __init__(self):
        super().__init__()
        self.pool = AdapterPool([CPU], torch.float32, 4 * UNIT * CAPACITY)
        self.known, self.fixed, self.by_age, self.calls, self.serial = {}, set(), [], [], 0
        self.leases = []

    def new(self, rank, can_read_again):
        self.serial += 1
        weights = LoraWeights(
            *(torch.full(s, float(self.serial)) for s in ((rank, 16), (16, rank)))
        )
        fitted = Fitted([weights], {"m": Extra(CPU, {"t": torch.full((16,), self.serial)})})
        origin = SimpleNamespace(
            read=lambda: fitted, can_read_again=lambda: can_read_again, text_files=dict
        )
        return Registration(origin), fitted

    def fits(self, names, more=0):
        return more + sum(self.known[name][1] + 1 for name in {*names}) <= CAPACITY

    def touch(self, before, names):
        """Whatever was evicted was older than all that could have been, and was not."""
        now = self.pool.resident_names
        in_use = {serial for _, expected in self.calls for serial, _ in expected}
        idle = [n for n in self.by_age if n in before and n not in {*names, *self.fixed}]
        stayed = [name in now for name in idle if self.known[name][0] not in in_use]
        assert stayed == sorted(stayed)
        self.by_age = [name for name in self.by_age if name not in names] + list(names)

    @rule(name=NAMES, rank=RANKS)
    def register(self, name, rank):
        self.pool.register(name, self.new(rank, True)[0])
        self.known[name] = self.serial, rank
        self.fixed.discard(name)

    @rule(name=NAMES, rank=RANKS, has_files=st.booleans())
    def load(self, name, rank, has_files):
        before, fits = self.pool.resident_names, self.fits(self.fixed - {name}, rank + 1)
        try:
            self.pool.put(name, *self.new(rank, has_files))
        except Ctx2LoraError as error:
            assert isinstance(error, PoolBusy) == fits  # noqa: PT017
            assert self.calls or not fits
            assert self.pool.resident_names == before
            return
        self.known[name] = self.serial, rank
        self.fixed = self.fixed - {name} if has_files else self.fixed | {name}
        self.touch(before, [name])

    @precondition(lambda self: self.known)
    @rule(data=st.data())
    def delete(self, data):
        self.pool.delete(name := data.draw(st.sampled_from(sorted(self.known))))
        del self.known[name]
        self.fixed.discard(name)

    @precondition(lambda self: self.known)
    @rule(data=st.data(), is_short=st.booleans())
    def start_call(self, data, is_short):
        names = data.draw(st.lists(st.sampled_from(sorted(self.known)), unique=True, max_size=4))
        before = self.pool.resident_names
        try:
            self.pool.acquire(names, lease := Lease())
        except Ctx2LoraError:
            assert self.calls or not self.fits({*names, *self.fixed})
            arrived = [n for n in names if n in self.pool.resident_names and n not in before]
            self.by_age = [name for name in self.by_age if name not in arrived] + arrived
            return
        self.touch(before, names)
        self.leases.append(lease)
        self.calls.append((self.pool.view(lease.residents), [self.known[name] for name in names]))
        if is_short:
            self.calls_see_what_they_started_with()
            self.end_call(-1)

    @precondition(lambda self: self.calls)
    @rule(which=st.integers(0, 9))
    def end_call(self, which):
        del self.calls[which % len(self.calls)]
        lease = self.leases.pop(which % len(self.leases))
        for _ in range(1 + which % 2):
            self.pool.release(lease)

    @invariant()
    def calls_see_what_they_started_with(self):
        for pinned, expected in self.calls:
            for slot, (serial, rank) in enumerate(expected):
                entry = Entry(*pinned.table[slot, 0].tolist())
                weights = read_entry(pinned.factors[0], entry, (16, 16))
                extra = pinned.residents[slot].extra("m", pinned.factors)["t"]
                assert weights.rank == rank
                assert all((part == serial).all() for part in (weights.a, weights.b, extra))

    @invariant()
    def the_budget_holds_and_no_space_leaks(self):
        arena = self.pool._arenas[0]
        self.pool._reclaim()
        assert len(arena.factors) == UNIT * CAPACITY
        assert set(self.pool.names) == set(self.known)
        assert self.fixed <= set(self.pool.resident_names)
        live = {self.known[name][0] for name in self.pool.resident_names}
        assert len(arena._blocks) == len(live | {s for _, each in self.calls for s, _ in each})


def test_any_sequence_of_operations(monkeypatch):
    monkeypatch.setattr(pool_module, "TIMEOUT_SECONDS", 0)
    PoolMachine.TestCase.settings = settings(
        max_examples=120, stateful_step_count=50, derandomize=True, deadline=None, database=None
    )
    PoolMachine.TestCase().runTest()


INPUTS = forward_inputs("llama", 2)
PLAIN_BYTES = 15_872


def test_weights_are_read_on_first_use_and_again_after_eviction(served, monkeypatch):
    s, reads = served("llama"), []
    read = StoredAdapter.read_with
    monkeypatch.setattr(StoredAdapter, "read_with", lambda *both: reads.append(1) or read(*both))
    model = MultiLoraModel(tiny_model("llama"), pool_bytes=2 * PLAIN_BYTES + 999)
    for number in range(200):
        model.register_adapter(s.folders["plain"], str(number))
    assert (len(model.adapters), model.loaded_adapters, reads) == (200, (), [])
    for names in (["0", "1"], ["0", None], ["2", None], ["0", "2"]):
        logits = model(**INPUTS, adapter_names=names).logits
    assert (model.loaded_adapters, len(reads)) == (("0", "2"), 3)
    assert_same_logits(logits, s.expected(["plain"] * 2, INPUTS))
    with pytest.raises(Ctx2LoraError, match=r"'5', one of the batch's 3: .* pool_bytes"):
        model(**forward_inputs("llama", 3), adapter_names=["3", "4", "5"])


def test_an_adapter_is_never_lost_to_eviction_or_swapped_by_its_files(served, tmp_path):
    s = served("llama")
    first, second = (shutil.copytree(s.folders["plain"], tmp_path / name) for name in "ab")
    model = MultiLoraModel(tiny_model("llama"), pool_bytes=PLAIN_BYTES + 999)
    model.load_adapter(first, "first")
    model.load_adapter(second, "second")
    for folder in (first, second):
        Adapter.load(s.folders["subset"]).save(folder)
    with pytest.raises(Ctx2LoraError, match="cannot be evicted"):
        model.load_adapter(s.folders["plain"], "third")
    expected = s.expected(["plain", None], INPUTS)
    assert_same_logits(model(**INPUTS, adapter_names=["second", None]).logits, expected)
    model.load_adapter(Adapter.load(s.folders["plain"]), "second")  # in the space of the old one
    assert_same_logits(model(**INPUTS, adapter_names=["second", None]).logits, expected)
    with pytest.raises(Ctx2LoraError, match="no such folder"):
        model.register_adapter(tmp_path / "missing", "second")
    model.delete_adapter("second")
    with pytest.raises(Ctx2LoraError, match="files have changed"):
        model(**INPUTS, adapter_names=["first", None])


def test_threads_share_a_pool_that_holds_one_batch(served):
    s = served("llama")
    model = MultiLoraModel(tiny_model("llama"), pool_bytes=48_000)
    expected = {name: s.expected([name] * 2, INPUTS) for name in s.folders}
    for name, folder in s.folders.items():
        model.register_adapter(folder, name)

    def work(seed):
        draw = random.Random(seed)
        for _ in range(25):
            names = draw.sample(sorted(s.folders), 2)
            if seed == 0:
                draw.choice([model.load_adapter, model.register_adapter])(
                    s.folders[names[0]], names[0]
                )
                model.load_adapter(s.folders[names[1]], "passing")
                model.delete_adapter("passing")
            logits = model(**INPUTS, adapter_names=names).logits
            for row, name in enumerate(names):
                assert_same_logits(logits[row], expected[name][row])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert len(model.loaded_adapters) < 4


def test_bytes_tell_whether_a_file_has_changed_and_dates_do_not(served, tmp_path):
    s, model = served("llama"), MultiLoraModel(tiny_model("llama"), pool_bytes=PLAIN_BYTES + 999)
    weights = shutil.copytree(s.folders["plain"], tmp_path / "a") / "adapter_model.safetensors"
    model.load_adapter(weights.parent, "a")
    model.register_adapter(s.folders["plain"], "b")
    for name in "bab":  # each evicts the other
        os.replace(shutil.copy(weights, tmp_path / "new"), weights)
        logits = model(**INPUTS, adapter_names=[name, None]).logits
        assert_same_logits(logits, s.expected(["plain", None], INPUTS))
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Ctx2LoraError, match="files have changed"):
        model(**INPUTS, adapter_names=["a", None])


def is_interrupted(call, step):
    """On entering that function of the pool, or of what hooks a module."""
    entered = itertools.count(1)

    def trace(frame, *_):
        is_ours = frame.f_globals["__name__"].endswith(("pool", "arena", "residents", "registry"))
        is_function = not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and is_function and next(entered) == step:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("how", ["load", "replace", "first use"])
def test_an_interrupt_loses_no_space(how, tmp_path, monkeypatch):
    def make():
        return tiny_model("llama", num_hidden_layers=1)

    def arrive():
        if how == "first use":
            model.register_adapter(tmp_path, "a")
            model(**INPUTS, adapter_names=["a", None])
        else:
            model.load_adapter(tmp_path, "a")

    monkeypatch.setattr(pool_module, "TIMEOUT_SECONDS", 0)
    save_adapter(make(), tmp_path, target_modules=["q_proj", "embed_tokens"])
    expected = expected_logits(make, {"b": tmp_path}, ["b", None], INPUTS)
    model = MultiLoraModel(make(), pool_bytes=4000)  # for one
    for step in itertools.count(1):
        if how == "replace":
            arrive()
        was_interrupted = is_interrupted(arrive, step)
        for name in model.adapters:
            model.delete_adapter(name)
        model.load_adapter(tmp_path, "b")
        assert_same_logits(model(**INPUTS, adapter_names=["b", None]).logits, expected)
        model.delete_adapter("b")
        if not was_interrupted:
            break
    assert step > 20


def test_a_pool_that_cannot_grow_says_what_to_set(tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    model, folder = MultiLoraModel(tiny_model("llama")), save_adapter(tiny_model("llama"), tmp_path)
    monkeypatch.setattr(torch.Tensor, "new_empty", out_of_memory)
    with pytest.raises(Ctx2LoraError, match="set pool_bytes"):
        model.load_adapter(folder, "a")
    monkeypatch.undo()
    model.load_adapter(folder, "a")
    assert list(model.adapters) == ["a"]


@pytest.mark.parametrize("budget", [None, "full"])
def test_a_load_does_the_same_work_beside_ten_adapters_or_a_thousand(budget):
    def calls_of_a_load(count):
        machine, events = PoolMachine(), itertools.count()
        pool = AdapterPool([CPU], torch.float32, budget and 4 * UNIT * 2 * count)
        for number in range(count):
            pool.put(str(number), *machine.new(1, True))
        arriving, before = machine.new(1, True), sys.getprofile()
        sys.setprofile(lambda *_: next(events))
        pool.put("new", *arriving)
        sys.setprofile(before)
        assert len(pool.resident_names) == count + (budget is None)
        return next(events)

    assert calls_of_a_load(1000) < 1.2 * calls_of_a_load(10)


def test_a_spilled_adapter_comes_back_whole(tmp_path):
    def make():
        return tiny_model("llama", tie_word_embeddings=False)

    options = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]}
    folders = {"a": save_adapter(make(), tmp_path / "a", **options)}
    folders["b"] = save_adapter(make(), tmp_path / "b", target_modules=["v_proj"], use_dora=True)
    adapters = {name: Adapter.load(folder) for name, folder in folders.items()}
    sizes = map(MultiLoraModel(make()).runtime.bytes_for, adapters.values())
    model = MultiLoraModel(make(), pool_bytes=max(sizes))
    model.runtime.pool.may_spill = True
    for name, adapter in adapters.items():
        model.load_adapter(adapter, name)
    for name in "aba":
        logits = model(**INPUTS, adapter_names=[name, None]).logits
        assert_same_logits(logits, expected_logits(make, folders, [name, None], INPUTS))
        assert model.loaded_adapters == (name,)
