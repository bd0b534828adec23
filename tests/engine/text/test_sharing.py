"""What keeps one adapter's slow work, or a parent's threads, from holding up others."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny_models import byte_tokenizer, tiny_model

from ctx2lora import Ctx2LoraError
from ctx2lora.engine.text import grammar
from ctx2lora.engine.text.fair_share import FairSemaphore
from ctx2lora.engine.text.memo import Memo


def test_an_owners_backlog_is_not_ahead_of_another_owner():
    turns, started, may_end = FairSemaphore(total=2, each=1), [], threading.Event()

    def work(owner):
        with turns.acquire(owner):
            started.append(owner)
            assert owner == "quiet" or may_end.wait(60)

    with ThreadPoolExecutor(6) as threads:
        backlog = [threads.submit(work, "busy") for _ in range(5)]
        threads.submit(work, "quiet").result(60)
        assert started.count("busy") <= 1
        may_end.set()
    assert [each.result() for each in backlog] == [None] * 5


def test_a_memo_keeps_refusals_and_stays_within_its_bytes():
    memo, made = Memo(3, 10, len), []

    def get(key):
        def make():
            made.append(key)
            if not key:
                raise Ctx2LoraError("it is empty")
            return key

        return memo.get(key, make)

    for _ in range(2):
        with pytest.raises(Ctx2LoraError, match="it is empty"):
            get("")
    for key in ("sixsix", "four", "sixsix", "three", "sixsix"):
        assert get(key) == key
    assert made == ["", "sixsix", "four", "three", "sixsix"]


def test_large_grammars_in_use_have_a_limit_and_small_ones_none(monkeypatch):
    compiler = grammar.GrammarCompiler(byte_tokenizer(), [2])
    first, second = (grammar.Grammar("regex", f"a{{{n}}}") for n in (40_000, 40_001))
    held = compiler.matcher(first)
    monkeypatch.setattr(grammar, "MAX_LARGE_BYTES_IN_USE", held._compiled.nbytes * 3 // 2)
    assert compiler.matcher(first).copy().error is None
    assert compiler.matcher(grammar.Grammar("regex", "a")).error is None
    with pytest.raises(grammar.GrammarsBusy):
        compiler.matcher(second)
    del held
    assert compiler.matcher(second).error is None


FORKING = """
import os, signal, sys, torch, ctx2lora
torch.set_num_threads(2)
engine = ctx2lora.Engine(ctx2lora.MultiLoraModel.from_pretrained(sys.argv[1]), cache_tokens=256)
def answer():
    wish = {"regex": "[a-z]{4}"}
    return engine.generate([[5] * 40], max_new_tokens=4, structured_outputs=wish)[0].token_ids
expected = answer()
if (worker := os.fork()) == 0:
    signal.alarm(60)
    os._exit(answer() != expected)
sys.exit(os.waitpid(worker, 0)[1] != 0 or answer() != expected)
"""


@pytest.mark.slow
def test_a_worker_that_is_forked_from_a_used_engine_answers(tmp_path):
    tiny_model("llama", vocab_size=272).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert subprocess.run([sys.executable, "-c", FORKING, tmp_path]).returncode == 0
