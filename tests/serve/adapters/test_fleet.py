"""A server on a folder of adapters, with keys and a log."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch
from hypernetworks import authors_tensors, save_as_authors, words
from tiny_models import oracle, save_adapter, tiny_model, word_tokenizer

from ctx2lora.bench.serving.server_process import serving
from ctx2lora.bench.serving.soak import greedy

WEIGHTS = "adapter_model.safetensors"


def make():
    return tiny_model("llama", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    make().save_pretrained(root / "model")
    word_tokenizer().save_pretrained(root / "model")
    for seed, name in enumerate("ab"):  # a pool of 1 MiB holds one
        save_adapter(make(), root / name, seed, r=160, lora_alpha=320)
    save_as_authors(root / "hyper.bin", authors_tensors())
    return root


@pytest.fixture(scope="module")
def served(files):
    (folder := files / "adapters").mkdir()
    options = ["--name=base", "--pool-mb=1", "--batch-size=2", f"--adapter-dir={folder}"]
    with serving([files / "model", *options]) as server:
        yield SimpleNamespace(server=server, folder=folder)


def ask(server, name):
    status, body = server.call("/v1/completions", greedy(name, [30], 6))
    return body["choices"][0]["token_ids"] if status == 200 else status


def alone(folder):
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    return oracle(make(), folder).generate(torch.tensor([[30]]), **options)[0, 1:].tolist()


def listed(server):
    return [each["id"] for each in server.call("/v1/models")[1]["data"]]


def test_folders_are_followed_as_they_come_change_and_go(served, files):
    server, folder = served.server, served.folder
    a, b = alone(files / "a"), alone(files / "b")
    assert (a != b, ask(server, "x é")) == (True, 404)
    shutil.copytree(files / "a", folder / "x é")
    assert (listed(server), server.metric("ctx2lora_adapters")) == (["base", "x é"], 0)
    assert [ask(server, "x é"), ask(server, "x é")] == [a, a]
    assert server.metric("ctx2lora_pool_misses_total") == 1
    shutil.copyfile(files / "b" / WEIGHTS, folder / "x é" / WEIGHTS)
    assert ask(server, "x é") == b
    (folder / "x é").rename(folder / "y")  # it must not go on holding the pool
    assert [ask(server, "y"), ask(server, "x é"), listed(server)] == [b, 404, ["base", "y"]]


def test_a_folder_may_be_replaced_while_its_request_waits_for_room(served, files):
    server, folder = served.server, shutil.copytree(files / "a", served.folder / "waits")
    shutil.copytree(files / "a", served.folder / "holds")
    assert ask(server, "waits") == alone(files / "a")
    with ThreadPoolExecutor(1) as thread:
        with server.open("/v1/completions", greedy("holds", [30], 8000) | {"stream": True}):
            answer = thread.submit(ask, server, "waits")
            while server.metric("ctx2lora_requests_in_flight") < 2:
                assert not answer.done()
            threading.Event().wait(0.2)
            shutil.copyfile(files / "b" / WEIGHTS, folder / WEIGHTS)
        assert answer.result() == alone(files / "b")


def test_a_broken_or_half_copied_folder_fails_alone_until_it_is_whole(served, files):
    server, folder = served.server, shutil.copytree(files / "a", served.folder / "half")
    shutil.copytree(files / "b", served.folder / "whole")
    data = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).unlink()
    assert (ask(server, "half"), "half" in listed(server)) == (404, False)
    (folder / WEIGHTS).write_bytes(data[:-9])
    assert [ask(server, "half"), ask(server, "whole")] == [400, alone(files / "b")]

    (folder / WEIGHTS).write_bytes(bytes(len(data)))  # as a copy that takes its room first
    with (folder / WEIGHTS).open("r+b", buffering=0) as file, ThreadPoolExecutor(1) as thread:
        file.write(data[: len(data) // 2])
        answer = thread.submit(ask, server, "half")
        while not answer.done():
            file.write(data[file.tell() :][:1])
            threading.Event().wait(0.02)
        file.write(data[file.tell() :])
    assert [answer.result(), ask(server, "half")] == [503, alone(files / "a")]
    (folder / "adapter_config.json").write_text("{")
    assert ask(server, "half") == 400


def test_a_name_never_leads_outside(served, files):
    folder = served.folder
    (folder / "link").symlink_to(files / "a")
    shutil.copytree(files / "a", folder / ".hidden")
    shutil.copytree(files / "a", folder / "deep" / "er")
    (shutil.copytree(files / "a", folder / "linked file") / WEIGHTS).unlink()
    (folder / "linked file" / WEIGHTS).symlink_to(files / "a" / WEIGHTS)
    names = ["../a", str(files / "a"), "link", "linked file", ".hidden", "deep/er", "..", "", "\0"]
    assert {ask(served.server, name) for name in [*names, "n" * 999]} == {404}
    assert set(listed(served.server)).isdisjoint(names)
    (folder / "latest").symlink_to("deep/er")
    assert ask(served.server, "latest") == alone(files / "a")


def test_a_busy_model_does_not_keep_another_waiting(served, files):
    server, body = served.server, greedy("base", [30], 8000) | {"stream": True, "n": 4}
    shutil.copytree(files / "a", served.folder / "other")
    with server.open("/v1/completions", body) as busy:
        busy.readline()
        assert ask(server, "other") == alone(files / "a")
        assert server.metric("ctx2lora_preemptions_total") == 1
        assert server.metric("ctx2lora_requests_waiting") >= 2


def test_documents_outlive_a_restart_behind_a_second_key_and_are_not_logged(files, tmp_path):
    shutil.copytree(files / "a", tmp_path / "own")
    options = [files / "model", f"--adapter-dir={tmp_path}", "--api-key=user", "--admin-key=admin"]

    def post(server, key, route, **body):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key)
        try:
            answer = client.post(route, cast_to=object, body=body)
        except openai.APIStatusError as error:
            return error.status_code
        return answer["choices"][0]["token_ids"] if "completions" in route else 200

    def document(server, name, key="admin", **options):
        return post(server, key, "/documents", name=name, text=words(40), **options)

    options.append(f"--hypernetwork={files / 'hyper.bin'}")
    with serving(options) as server:
        assert [document(server, "doc", key) for key in ("?", "user", "admin")] == [401, 403, 200]
        assert [document(server, name, load_inplace=True) for name in ("own", "../x", "doc")] == [
            400,
            400,
            200,
        ]
        reset = f"http://127.0.0.1:{server.port}/reset_prefix_cache"
        assert [post(server, key, reset) for key in ("user", "admin")] == [403, 200]
        before = post(server, "user", "/completions", **greedy("doc", [30], 6))
        assert post(server, "admin", "/completions", model="x\ny", prompt="w31") == 404
        server.process.terminate()
        server.process.wait(30)
        lines = [line for line in server.log.read_text().splitlines() if " status=" in line]
    assert len(lines) == 10
    assert "/v1/completions status=200 model='doc' " in lines[-2]
    assert "prompt_tokens=1 completion_tokens=6 finish='length'" in lines[-2]
    assert not any(word in line for line in lines for word in ("w31", words(40)[:9], "admin"))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["doc", "own"]

    with serving(options) as server:
        assert post(server, "user", "/completions", **greedy("doc", [30], 6)) == before
        assert before == alone(tmp_path / "doc")
        unloads = [
            post(server, "admin", "/unload_lora_adapter", lora_name=n)
            for n in ("own", "doc", "doc")
        ]
        assert (unloads, [each.name for each in tmp_path.iterdir()]) == ([400, 200, 404], ["own"])
