"""A real server process, with OpenAI's client."""

import json
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch
from hypernetworks import authors_tensors, save_as_authors, words
from tiny_models import oracle, save_adapter, tiny_model, word_tokenizer

from ctx2lora import Hypernetwork
from ctx2lora.bench.serving.server_process import serving
from ctx2lora.bench.serving.soak import greedy
from ctx2lora.cli import main
from ctx2lora.cli.loading import load_base
from ctx2lora.serve.server import bind

LONG = 6000  # tokens that take many seconds


def make():
    return tiny_model("llama", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("served"), word_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}w4 {{ m.content }} {% endfor %}w5"
    tokenizer.save_pretrained(root / "model")
    make().save_pretrained(root / "model")
    for seed, name in enumerate("abcd"):
        save_adapter(make(), root / "adapters" / name, seed, r=2 + 2 * seed)
    save_adapter(make(), root / "outside")
    (root / "adapters" / "link").symlink_to(root / "outside")
    (root / "adapters" / "linked template").mkdir()
    (root / "adapters" / "linked template" / "chat_template.jinja").symlink_to(root / "hyper.bin")
    save_as_authors(root / "hyper.bin", authors_tensors())
    return root


@pytest.fixture(scope="module")
def served(files):
    arguments = [files / "model", "--name=base", f"--adapter-root={files / 'adapters'}"]
    arguments += [f"--adapter={name}={files / 'adapters' / name}" for name in "abcd"]
    with serving(
        [*arguments, f"--hypernetwork={files / 'hyper.bin'}", "--body-bytes=99999"]
    ) as server:
        yield SimpleNamespace(server=server, client=client_for(server))


def client_for(server, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key, max_retries=0)


def text_alone(folder, prompt, tokens):
    tokenizer = word_tokenizer()
    ids = torch.tensor([tokenizer.encode(prompt)])
    out = oracle(make(), folder).generate(ids, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(out[0, ids.shape[1] :], skip_special_tokens=True)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_completions_and_chat_whole_and_streamed(served, files):
    client, options = served.client, {"model": "a", "max_tokens": 8, "temperature": 0}
    expected = text_alone(files / "adapters" / "a", "w4 w30 w31 w5", 8)
    assert [(m.id, m.parent) for m in client.models.list()][:2] == [("base", None), ("a", "base")]

    done = client.completions.create(prompt="w4 w30 w31 w5", n=1, presence_penalty=0, **options)
    assert (done.choices[0].text, done.choices[0].finish_reason) == (f" {expected}", "length")
    assert (done.usage.prompt_tokens, done.usage.completion_tokens, done.usage.total_tokens) == (
        4,
        8,
        12,
    )
    messages = [{"role": "user", "content": [{"type": "text", "text": "w30 w31"}]}]
    assert (
        client.chat.completions.create(messages=messages, **options).choices[0].message.content
        == expected
    )

    *chunks, last = client.chat.completions.create(
        messages=messages, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, len(chunks), last.usage) == (
        "assistant",
        8,
        done.usage,
    )

    stop = " ".join(expected.split()[3:5])[1:-1]  # it starts and ends inside tokens
    chunks = list(
        client.completions.create(prompt=[4, 30, 31, 5], stop=[stop], stream=True, **options)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == f" {expected.partition(stop)[0]}"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_fields_that_ask_for_nothing_change_nothing(served):
    turns = [{"role": role, "content": "w30"} for role in ("user", "assistant", "user")]
    body = {"model": "a", "messages": turns, "max_tokens": 4, "temperature": 0}
    expected = served.server.call("/v1/chat/completions", body)[1]["choices"]
    turns[1] |= {"tool_calls": [], "annotations": [], "refusal": None}
    body |= {"min_p": 0.0, "stop_token_ids": [], "tool_choice": "auto", "logprobs": False}
    body |= {"metadata": {"run": "7"}, "service_tier": "flex", "add_special_tokens": False}
    assert served.server.call("/v1/chat/completions", body)[1]["choices"] == expected

    options = {"include_usage": True, "continuous_usage_stats": False}
    body |= {"stream": True, "stream_options": options}
    lines = served.server.call("/v1/chat/completions", body)[1].splitlines()
    *chunks, last = (json.loads(line[6:]) for line in lines if "{" in line)
    assert [chunk["usage"] for chunk in chunks] == [None] * 4
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)


def test_an_adapter_brings_its_template_and_end_token(served, files):
    folder = shutil.copytree(files / "adapters" / "a", files / "adapters" / "own")
    first, *rest = text_alone(folder, "w6 w30", 8).split()
    second = next(word for word in rest if word != first)
    (folder / "chat_template.jinja").write_text("w6 {{ messages[0].content }}")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {second[1:]}}}')
    body = {"lora_name": "own", "lora_path": "own", "load_inplace": True}
    assert served.server.call("/v1/load_lora_adapter", body)[0] == 200
    (folder / "tokenizer.json").write_text("{")
    status, refusal = served.server.call("/v1/load_lora_adapter", body)
    assert (status, "its tokenizer" in refusal["error"]["message"]) == (400, True)
    (choice,) = served.client.chat.completions.create(
        model="own", messages=[{"role": "user", "content": "w30"}], temperature=0
    ).choices
    assert (choice.message.content, choice.finish_reason) == (
        " ".join([first, *rest[: rest.index(second)]]),
        "stop",
    )


def test_a_second_turn_reports_its_cached_prefix(served):
    def cached(model):
        done = served.client.completions.create(
            model=model, prompt=list(range(3, 43)), max_tokens=1
        )
        return done.usage.prompt_tokens_details.cached_tokens

    assert [cached(model) for model in ("a", "a", "b")] == [0, 32, 0]


def test_an_answer_ends_at_the_end_token_and_a_seed_repeats(served):
    def sample(seed):
        options = {"temperature": 2, "top_p": 0.99, "seed": seed, "max_tokens": 2000}
        return served.client.completions.create(model="base", prompt="w30", **options).choices[0]

    with ThreadPoolExecutor(4) as threads:
        first, second, again, _ = threads.map(sample, [1, 2, 1, 3])
    assert first.text == again.text != second.text
    assert first.finish_reason == "stop"


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"model": "nobody"}, 404, "model"),
        ({"n": 129}, 400, "n"),
        ({"n": 128, "prompt": ["w30"] * 3}, 400, "prompt"),
        ({"best_of": 2}, 400, "best_of"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"logprobs": 20, "echo": True, "n": 100, "prompt": [5] * 999}, 400, "logprobs"),
        ({"frequency_penalty": 2.5}, 400, "frequency_penalty"),
        ({"logit_bias": {"97": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"5": 101}}, 400, "logit_bias"),
        ({"extra_body": {"min_tokens": 17}}, 400, "min_tokens"),
        ({"extra_body": {"stop_token_ids": [97]}}, 400, "stop_token_ids"),
        ({"extra_body": {"bad_words": ["w5"]}}, 400, "bad_words"),
        ({"extra_body": {"structured_outputs": {"regex": "a"}}}, 400, "structured_outputs"),
        ({"model": {"a": 1, "nobody": 1}}, 404, "model"),
        ({"model": dict.fromkeys("abcdefghi", 1)}, 400, "model"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": 8192}, 400, "prompt"),
        ({"prompt": ""}, 400, "prompt"),
        ({"prompt": [97]}, 400, "prompt"),
        ({"prompt": ["w30", ""]}, 400, "prompt"),
        ({"stop": ""}, 400, "stop"),
        ({"prompt": "w" * 100_000}, 413, None),
    ],
)
def test_what_cannot_be_honoured_is_refused(served, change, status, param):
    with pytest.raises(openai.APIStatusError) as caught:
        served.client.completions.create(**{"model": "a", "prompt": "w30"} | change)
    assert (caught.value.status_code, caught.value.param) == (status, param)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"model": "a", "prompt": "\\ud800"}']
)
def test_broken_bodies_and_unknown_routes_get_an_error_body(served, body):
    for path, status in (("/v1/completions", 400), ("/v1/embeddings", 404)):
        answer = served.server.call(path, body)
        assert (answer[0], set(answer[1]["error"])) == (
            status,
            {"message", "type", "param", "code"},
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_place(served, stream):
    server, name = served.server, 'ctx2lora_requests_finished_total{reason="cancelled"}'
    body, before = json.dumps(greedy("a", [30], LONG) | {"stream": stream}), server.metric(name)
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        head = f"Host: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        tokens = server.metric("ctx2lora_generated_tokens_total")
        link.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("ctx2lora_generated_tokens_total") > tokens)
    wait_until(lambda: server.metric("ctx2lora_requests_in_flight") == 0)
    assert server.metric(name) == before + 1


def test_unloading_lets_a_running_request_finish(served):
    call, body = served.server.call, greedy("brief", [30], 300)
    assert call("/v1/load_lora_adapter", {"lora_name": "brief", "lora_path": "b"})[0] == 200
    assert call("/v1/load_lora_adapter", {"lora_name": "brief", "lora_path": "c"})[0] == 400
    with served.server.open("/v1/completions", body | {"stream": True}) as response:
        lines = [response.readline()]
        assert call("/v1/unload_lora_adapter", {"lora_name": "brief"})[0] == 200
        assert call("/v1/completions", body)[0] == 404
        events = [json.loads(line[6:]) for line in lines + response.readlines() if b"{" in line]
    tokens = [token for event in events for token in event["choices"][0]["token_ids"]]
    assert tokens == call("/v1/completions", body | {"model": "b"})[1]["choices"][0]["token_ids"]
    assert call("/v1/unload_lora_adapter", {"lora_name": "brief"})[0] == 404


def test_adapters_load_only_from_below_the_root(served, files):
    for path in (
        "../outside",
        str(files / "outside"),
        "link",
        "linked template",
        "someone/adapter",
        "a\0",
    ):
        status, body = served.server.call(
            "/v1/load_lora_adapter", {"lora_name": "x", "lora_path": path}
        )
        assert (status, body["error"]["param"]) == (400, "lora_path")
    body = {"lora_name": "base", "lora_path": str(files / "adapters" / "a")}
    assert served.server.call("/v1/load_lora_adapter", body)[0] == 400
    assert served.server.call("/v1/load_lora_adapter", body | {"lora_name": "x"})[0] == 200


def test_a_posted_document_becomes_a_model(served, files, tmp_path):
    status, body = served.server.call("/v1/documents", {"name": "doc", "text": words(40)})
    assert (status, body["rank"]) == (200, 4)
    Hypernetwork.load(files / "hyper.bin", files / "model").adapter(words(40)).save(tmp_path)
    done = served.client.completions.create(model="doc", prompt="w30", max_tokens=6, temperature=0)
    assert done.choices[0].text.strip() == text_alone(tmp_path, "w30", 6)
    assert served.server.call("/v1/documents", {"name": "none", "text": " "})[0] == 400


def test_a_key_a_full_queue_and_draining(files):
    with serving(
        [files / "model", "--name=base", "--api-key=secret", "--batch-size=1", "--queue=0"]
    ) as server:
        assert server.call("/health") == (200, {"status": "ok"})
        assert [server.call(path)[0] for path in ("/metrics", "/v1/models")] == [401, 401]
        with pytest.raises(openai.AuthenticationError):
            client_for(server, "wrong").completions.create(model="base", prompt="w30")
        client = client_for(server, "secret")
        for route, body in (
            ("load_lora_adapter", {"lora_name": "a", "lora_path": "a"}),
            ("unload_lora_adapter", {"lora_name": "a"}),
            ("documents", {"name": "a", "text": "w30"}),
        ):
            with pytest.raises(openai.PermissionDeniedError):
                client.post(f"/{route}", cast_to=str, body=body)

        options = {"model": "base", "prompt": "w30", "max_tokens": 1000}
        running = client.completions.create(**options, stream=True, extra_body={"ignore_eos": True})
        with pytest.raises(openai.RateLimitError):
            client.completions.create(**options)
        server.process.send_signal(signal.SIGTERM)
        assert list(running)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == 0


def test_a_full_pool_and_the_end_of_the_drain(files, tmp_path):
    for seed, name in enumerate("ab"):  # the pool holds one
        save_adapter(make(), tmp_path / name, seed, r=160)
    hyper = save_as_authors(tmp_path / "hyper.bin", authors_tensors(rank=200))
    options = ["--pool-mb=1", "--drain-seconds=1", f"--hypernetwork={hyper}"]
    with (
        serving([files / "model", f"--adapter-root={tmp_path}", *options]) as server,
        socket.create_connection(("127.0.0.1", server.port)) as upload,
        ThreadPoolExecutor(8) as threads,
    ):

        def load(name, path="b"):
            return server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})[0]

        def text(name):
            return server.call("/v1/completions", greedy(name, [30], 4))[1]["choices"][0]["text"]

        assert load("a", "a") == 200
        with server.open("/v1/completions", greedy("a", [30], LONG) | {"stream": True}):
            assert set(threads.map(load, map(str, range(16)))) == {200}
            for number in range(5):  # together they are larger than the pool
                body = {"name": f"doc{number}", "text": words(9, number)}
                assert server.call("/v1/documents", body)[0] == 200
            assert server.metric("ctx2lora_requests_in_flight") == 1
        assert text("15").strip() == text_alone(tmp_path / "b", "w30", 4)
        reader = Hypernetwork.load(hyper, files / "model")
        for number in (*range(5), 0):
            reader.adapter(words(9, number)).save(tmp_path / "doc")
            assert text(f"doc{number}").strip() == text_alone(tmp_path / "doc", "w30", 4)

        head = "Host: x\r\nContent-Type: application/json\r\nContent-Length: 99"
        upload.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{{".encode())
        with server.open("/v1/completions", greedy("a", [30], LONG) | {"stream": True}) as stream:
            others = [  # one runs, and one waits for room
                threads.submit(server.call, "/v1/completions", greedy(name, [30], LONG))
                for name in ("__base__", "0")
            ]
            wait_until(lambda: server.metric("ctx2lora_requests_in_flight") == 3)
            server.process.send_signal(signal.SIGTERM)
            assert upload.recv(99).startswith(b"HTTP/1.1 503")
            *_, error, end = filter(None, stream.read().decode().splitlines())
        assert end == "data: [DONE]"
        for status, body in (each.result() for each in others):
            assert (status, body) == (503, json.loads(error[6:]))
        assert server.process.wait(30) == 0


def test_of_two_servers_that_start_on_one_port_the_slower_gives_up(files, capsys, monkeypatch):
    def listen_and_load(*arguments, **options):
        faster.listen()
        return load_base(*arguments, **options)

    monkeypatch.setattr("ctx2lora.cli.serve.load_base", listen_and_load)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with bind("127.0.0.1", 0) as faster:
        port = faster.getsockname()[1]
        assert main(["serve", str(files / "model"), f"--port={port}", "--device=cpu"]) != 0
    assert f"port {port}: Address already in use" in capsys.readouterr().err
