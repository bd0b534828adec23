"""A server whose adapters' folders and requests come from people who do not trust each other."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from tiny_models import BYTE_VOCABULARY, byte_tokenizer, oracle, save_adapter, tiny_model

from ctx2lora.bench.serving.server_process import serving
from ctx2lora.bench.serving.soak import greedy
from ctx2lora.serve.chat import timed

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
HI = [{"role": "user", "content": "Hi"}]


def make():
    return tiny_model("llama", vocab_size=BYTE_VOCABULARY, max_position_embeddings=16384)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("our private files")
    make().save_pretrained(root / "model")
    byte_tokenizer().save_pretrained(root / "model")
    expected = {}
    for seed, name in enumerate("ab"):  # a pool of 1 MiB holds three
        folder = save_adapter(make(), root / name, seed, r=80, lora_alpha=160)
        options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
        tokens = oracle(make(), folder).generate(torch.tensor([[30]]), **options)
        expected[name] = tokens[0, 1:].tolist()
    assert expected["a"] != expected["b"]
    (root / "release").mkdir()
    (root / "current").symlink_to("release")
    folders = [f"--adapter-{kind}={root / 'current'}" for kind in ("dir", "root")]
    with serving([root / "model", "--name=base", "--pool-mb=1", *folders]) as server:

        def ask(name):
            status, body = server.call("/v1/completions", greedy(name, [30], 6))
            return body["choices"][0]["token_ids"] if status == 200 else (status, body["error"])

        def add(name, source="a"):
            return shutil.copytree(root / source, root / "current" / name)

        yield SimpleNamespace(server=server, root=root, ask=ask, add=add, **expected)


def load(served, name):
    return served.server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": name})


def test_a_link_may_not_lead_to_a_neighbours_files(served):
    neighbour, thief = served.add("neighbour"), served.add("thief")
    (thief / WEIGHTS).unlink()
    (thief / WEIGHTS).symlink_to(neighbour / WEIGHTS)
    assert (served.ask("thief")[0], load(served, "thief")[0]) == (404, 400)

    inside = served.add("links inside")  # as Kubernetes mounts a volume
    (inside / "..data").mkdir()
    (inside / WEIGHTS).symlink_to((inside / WEIGHTS).rename(inside / "..data" / WEIGHTS))
    snapshot = served.add("models--x/snapshots/1")  # and as the hub's cache keeps a repository
    (blobs := snapshot.parents[1] / "blobs").mkdir()
    (snapshot / WEIGHTS).symlink_to((snapshot / WEIGHTS).rename(blobs / "0"))
    assert load(served, "models--x/snapshots/1")[0] == 200
    assert [served.ask("links inside"), served.ask("models--x/snapshots/1")] == [served.a] * 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "2 seconds",
        ),
        ("{{ 'a' * messages | length * 10**10 }}", "64 MiB"),
        ("{{ 'a' * 10**6 }}", "writes over"),
    ],
    ids=["loop", "memory", "output"],
)
def test_a_template_that_runs_wild_fails_alone(served, template, cause):
    name = f"wild {cause}"
    (served.add(name) / "chat_template.jinja").write_text(template)
    status, body = served.server.call("/tokenize", {"model": name, "messages": HI})
    assert (status, cause in body["error"]["message"]) == (400, True)
    assert served.server.call("/tokenize", {"messages": HI})[0] == 200


def test_an_adapters_template_sees_the_special_tokens_and_the_options(served):
    template = "{{ eos_token }}{{ messages[0].content }}{{ mood }}"
    (served.add("polite") / "chat_template.jinja").write_text(template)
    body = {"model": "polite", "messages": HI, "chat_template_kwargs": {"mood": "é"}}
    assert served.server.call("/tokenize", body)[1]["tokens"] == byte_tokenizer().encode("</s>Hié")


def test_a_tokenizer_that_panics_fails_alone(served):
    folder = served.add("panics")
    byte_tokenizer().save_pretrained(folder)
    described = json.loads((folder / "tokenizer.json").read_text())
    described["decoder"] = {"type": "Strip", "content": "x", "start": 1, "stop": 1}
    (folder / "tokenizer.json").write_text(json.dumps(described))
    body = greedy("panics", [30], 2) | {"logit_bias": {str(byte_tokenizer().encode("x")[0]): 100}}
    status, failure = served.server.call("/v1/completions", body)
    assert (status, "cannot decode" in failure["error"]["message"]) == (500, True)
    assert served.server.call("/health")[0] == 200


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (WEIGHTS, b"xx", "adapter_model.safetensors is damaged"),
        (CONFIG, b"{", "adapter_config.json, line 1"),
        ("tokenizer.json", b"{}", "cannot load its tokenizer"),
        (WEIGHTS, 1 << 36, "over the limit"),
        ("chat_template.jinja", 1 << 36, "over the limit"),
        (
            "generation_config.json",
            json.dumps({"stop_strings": "x" * 9999}).encode(),
            "stop strings",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_cause_and_no_path(served, file, content, cause, request):
    folder = served.add(name := f"broken {request.node.callspec.indices['file']}")
    with (folder / file).open("wb") as opened:
        opened.truncate(content) if isinstance(content, int) else opened.write(content)
    body = {"lora_name": "other", "lora_path": name}
    status, refusal = served.server.call("/v1/load_lora_adapter", body)
    for found, error in (served.ask(name), (status, refusal["error"])):
        assert (found, cause in error["message"]) == (400, True)
        assert not any(part in error["message"] for part in ("private", "release", "/tmp"))


def test_the_last_whole_version_answers_during_a_training(served):
    folder = served.add("policy")
    newer = (served.root / "b" / WEIGHTS).read_bytes()

    def train():
        for _ in range(5):
            (folder / WEIGHTS).unlink()
            time.sleep(0.02)
            (folder / WEIGHTS).write_bytes(newer)
            time.sleep(0.02)

    assert served.ask("policy") == served.a
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(train)
        answers = [served.ask("policy")]
        while not training.done():
            answers.append(served.ask("policy"))
        training.result()
    assert all(answer in (served.a, served.b) for answer in answers)  # the trainer may stall
    assert served.ask("policy") == served.b


def test_versions_whose_files_are_gone_neither_hold_the_pool_nor_get_lost(served):
    names = {f"version {number}": "ab"[number % 2] for number in range(6)}
    for name, source in names.items():
        folder = served.add(f"checkpoints/{name}", source)
        body = {"lora_name": name, "lora_path": f"checkpoints/{name}"}
        assert served.server.call("/v1/load_lora_adapter", body)[0] == 200
        shutil.rmtree(folder)
    served.add("another customer")
    assert served.ask("another customer") == served.a
    assert [served.ask(name) for name in names] == [getattr(served, s) for s in names.values()]


def test_too_many_logprobs_are_refused_and_a_chats_default_length_fits_them(served):
    body = {"model": "base", "messages": HI, "n": 128, "logprobs": True, "top_logprobs": 20}
    status, refusal = served.server.call("/v1/chat/completions", body | {"max_tokens": 400})
    assert (status, "lower max_tokens to 390" in refusal["error"]["message"]) == (400, True)
    assert served.server.call("/v1/chat/completions", body | {"logit_bias": {"2": 100}})[0] == 200


def test_long_bodies_at_once_take_the_memory_of_few(served):
    def peak():
        status = Path(f"/proc/{served.server.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    def send(body):
        return served.server.call("/v1/completions", {"model": "base"} | body)[0]

    long = {"prompt": "a b " * 100_000}
    before = psutil.Process(served.server.process.pid).memory_info().rss
    assert send(long) == 400
    one = peak() - before
    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(send, [long] * 6)) == {400}
    assert send({"prompt": [0.5] * 200_000}) == 400  # each wrong item could be described
    assert send({"prompt": [[]] * 200_000}) == 413
    assert send({"prompt": "[{" * 20_000 + '\\"'}) == 400  # brackets in a text do not count
    assert peak() - before < 2 * one + (50 << 20)


def test_a_moved_link_is_followed_by_the_folder_and_the_route(served):
    served.add("sql")
    assert served.ask("sql") == served.a
    for name in ("sql", "new"):
        shutil.copytree(served.root / "b", served.root / "next release" / name)
    (served.root / "link").symlink_to("next release")
    os.replace(served.root / "link", served.root / "current")
    body = {"lora_name": "loaded", "lora_path": "new"}
    assert served.server.call("/v1/load_lora_adapter", body)[0] == 200
    assert [served.ask(name) for name in ("sql", "new", "loaded")] == [served.b] * 3


def test_a_response_template_that_has_been_too_slow_is_not_tried_again_at_once(monkeypatch):
    stranger, neighbour = byte_tokenizer(), byte_tokenizer()
    with monkeypatch.context() as patch:
        patch.setattr(timed, "MAX_SECONDS", 0.01)
        with pytest.raises(timed.TooSlow):
            timed.Budget(stranger).compile(r"(.|.)*\d{5}").search("a" * 99)
    with pytest.raises(timed.TooSlow):
        timed.Budget(stranger).compile("a").search("a")
    assert timed.Budget(neighbour).compile("a").search("a")
