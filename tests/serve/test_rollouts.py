"""What a trainer asks of the server: token ids, the logprobs that were drawn from, and versions."""

import json
from functools import partial

import pytest
import torch
from tiny_models import BYTE_VOCABULARY, byte_tokenizer, oracle, save_adapter, tiny_model

from ctx2lora.bench.serving.server_process import serving

PROMPT = list(range(10, 50))
make = partial(tiny_model, "llama", vocab_size=BYTE_VOCABULARY)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("rollouts")
    make().save_pretrained(root / "model")
    byte_tokenizer().save_pretrained(root / "model")
    for seed in range(2):
        save_adapter(make(), root / f"step{seed}", seed)
    return root


@pytest.fixture(scope="module")
def server(root):
    options = "--name=base", "--logprobs-mode=processed", f"--adapter-root={root}"
    with serving([root / "model", *options]) as server:
        yield server


def complete(server, model="base", **fields):
    status, answer = server.call("/v1/completions", {"model": model, "prompt": PROMPT} | fields)
    assert status == 200
    return answer


def test_each_version_has_its_fingerprint_and_its_logprobs(server, root):
    fingerprints = [complete(server)["system_fingerprint"]]
    for folder in (root / "step0", root / "step1"):
        load = {"lora_name": "policy", "lora_path": str(folder), "load_inplace": True}
        assert server.call("/v1/load_lora_adapter", load)[0] == 200
        fields = {"return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": 0}
        answer = complete(server, "policy", temperature=0.7, **fields)
        (choice,), ids = answer["choices"], answer["choices"][0]["token_ids"]
        assert choice["prompt_token_ids"] == PROMPT
        assert choice["logprobs"]["tokens"] == [f"token_id:{each}" for each in ids]
        logits = oracle(make(), folder)(torch.tensor([PROMPT + ids])).logits[0]
        expected = (logits[len(PROMPT) - 1 :] / 0.7).log_softmax(1)[range(len(ids)), ids]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
        assert complete(server, "policy")["system_fingerprint"] == answer["system_fingerprint"]
        fingerprints.append(answer["system_fingerprint"])
    assert len(set(fingerprints)) == 3


def test_a_chat_gives_its_prompts_ids_once(server):
    chat = {"model": "base", "messages": [{"role": "user", "content": "w31"}]}
    expected = server.call("/tokenize", chat)[1]["tokens"]
    chat |= {"return_token_ids": True, "max_tokens": 4, "ignore_eos": True}
    assert server.call("/v1/chat/completions", chat)[1]["prompt_token_ids"] == expected
    events = server.call("/v1/chat/completions", chat | {"stream": True})[1].split("data: ")[1:-1]
    first, *others = (json.loads(each).get("prompt_token_ids") for each in events)
    assert (first, any(others)) == (expected, False)


def test_the_prefix_cache_can_be_reset(server):
    def cached():
        return complete(server)["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 32
    assert server.call("/reset_prefix_cache", b"") == (200, {"success": True})
    assert [cached(), cached()] == [0, 32]
