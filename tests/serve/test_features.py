"""Scoring, choices, schemas, tools and mixtures, through OpenAI's client."""

import json
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from types import SimpleNamespace
from typing import Annotated, Literal

import openai
import pydantic
import pytest
import torch
from tiny_models import (
    BYTE_VOCABULARY,
    byte_tokenizer,
    oracle,
    save_adapter,
    tiny_model,
    word_tokenizer,
)

from ctx2lora import MultiLoraModel
from ctx2lora.bench.serving.server_process import serving
from ctx2lora.bench.serving.soak import KINDS, greedy, judge_by, soak

HI = [{"role": "user", "content": "Hi"}]
CALL = '{"name": "Feed", "arguments": {"times": 2}}'
TEMPLATE = {
    "start_anchor": "<s>assistant: ",
    "fields": {
        "content": {"close": "</s>", "content": "text"},
        "tool_calls": {"open": "<pad>", "close": "<s>", "repeats": True, "content": "json"},
    },
}


class Place(pydantic.BaseModel):
    city: Annotated[str, pydantic.Field(max_length=6)]


class Travel(pydantic.BaseModel):
    to: Place
    by: Literal["train", "ship"] | None


class Feed(pydantic.BaseModel):
    times: Annotated[int, pydantic.Field(ge=1, le=3)]


TOOLS = [openai.pydantic_function_tool(each) for each in (Travel, Feed)]


def make():
    return tiny_model("llama", vocab_size=BYTE_VOCABULARY)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    make().save_pretrained(root / "model")
    byte_tokenizer().save_pretrained(root / "model")
    for seed, name in enumerate("abcd"):
        save_adapter(make(), root / "adapters" / name, seed, r=2 + 2 * seed)
    folders = [f"--adapter-{kind}={root / 'adapters'}" for kind in ("root", "dir")]
    with serving([root / "model", "--name=base", "--batch-tokens=64", *folders]) as server:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="x")
        yield SimpleNamespace(server=server, client=client, adapters=root / "adapters")


@torch.no_grad()
def logprobs_of(folder, ids):
    return oracle(make(), folder)(input_ids=torch.tensor([ids])).logits[0].log_softmax(1)


def joined(chunks):
    """A stream's choices, as a whole answer has them."""
    choices = defaultdict(lambda: {"text": "", "logprobs": defaultdict(list)})
    for part in (choice for chunk in chunks for choice in chunk.choices):
        choice = choices[part.index]
        choice["text"] += part.text
        choice |= {"index": part.index, "finish_reason": part.finish_reason}
        for name, values in part.logprobs.model_dump().items():
            choice["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)]


def test_echo_scores_several_prompts_whole_or_streamed(served):
    prompts = ["é the 😀 " * 12, "x"]
    options = {"model": "a", "prompt": prompts, "echo": True, "logprobs": 2, "n": 2, "seed": 1}
    options |= {"max_tokens": 3, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
    done = served.client.completions.create(**options)
    extras = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    chunks = list(served.client.completions.create(**options, **extras))
    for choice, streamed in zip(done.choices, joined(chunks), strict=True):
        prompt, found = prompts[choice.index // 2], choice.logprobs
        ids = byte_tokenizer().encode(prompt) + choice.token_ids
        expected = logprobs_of(served.adapters / "a", ids)[:-1]
        own = expected[range(len(ids) - 1), ids[1:]].tolist()
        for each in (found.token_logprobs, streamed["logprobs"]["token_logprobs"]):
            assert (each[0], each[1:]) == (None, pytest.approx(own, abs=1e-4))
        best = [max(each.values()) for each in found.top_logprobs[1:]]
        assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
        assert (choice.text.startswith(prompt), found.text_offset[-3]) == (True, len(prompt))
        assert streamed["text"] == choice.text
        assert streamed["logprobs"]["text_offset"] == found.text_offset
    assert done.choices[0].logprobs.tokens[:4] == ["\ufffd", "\ufffd", " the", " "]
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (12 * 9 + 1, 12)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts, counts[-1]) == (sorted(counts), 12)


def test_echo_with_no_new_token_and_with_an_end_token(served):
    def score(**options):
        options |= {"model": "a", "prompt": [1, 40, 41], "echo": True, "logprobs": 0}
        (choice,) = served.client.completions.create(**options).choices
        return choice.text, choice.logprobs.tokens, choice.finish_reason

    assert score(max_tokens=0) == ("<s>FG", ["<s>", "F", "G"], "length")
    assert score(logit_bias={"2": 100}) == ("<s>FG", ["<s>", "F", "G", "</s>"], "stop")


def test_chat_logprobs_give_the_bytes_of_the_answer(served):
    options = {"model": "b", "messages": HI, "logprobs": True, "top_logprobs": 3, "seed": 0}
    options["extra_body"] = {"structured_outputs": {"regex": "[é😀a-z]{9}é"}}
    (choice,) = served.client.chat.completions.create(**options).choices
    entries = choice.logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes).decode() == choice.message.content
    best = [each.logprob for each in entries[0].top_logprobs]
    assert (len(best), best) == (3, sorted(best, reverse=True))
    chunks = served.client.chat.completions.create(**options, stream=True)
    streamed = [each.bytes for chunk in chunks for each in chunk.choices[0].logprobs.content]
    assert streamed == [each.bytes for each in entries]


def test_a_schema_and_forced_calls_whole_or_streamed(served):
    chat, options = (
        served.client.chat.completions,
        {"model": "a", "messages": HI, "seed": 0, "n": 6},
    )
    for choice in chat.parse(**options, response_format=Travel).choices:
        assert isinstance(choice.message.parsed, Travel)

    def calls(**wishes):
        whole = chat.parse(**options, tools=TOOLS, **wishes).choices
        with chat.stream(**options, tools=TOOLS, **wishes) as stream:
            streamed = stream.get_final_completion().choices
        found = [
            [[c.function.parsed_arguments for c in each.message.tool_calls] for each in both]
            for both in (whole, streamed)
        ]
        assert found[0] == found[1]
        assert {each.message.content for each in whole} == {None}
        kinds = {type(call) for each in found[0] for call in each}
        return {each.finish_reason for each in whole}, kinds, max(map(len, found[0])) > 1

    assert calls(tool_choice="required", stop="name") == ({"tool_calls"}, {Travel, Feed}, True)
    assert not calls(tool_choice="required", parallel_tool_calls=False)[2]
    named = {"type": "function", "function": {"name": "Travel"}}
    assert calls(tool_choice=named) == ({"stop"}, {Travel}, False)
    cut = chat.create(**options, tools=TOOLS, tool_choice=named, max_tokens=3).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls[0].function.name) == ("length", "Travel")


def test_auto_parses_with_the_adapters_response_template(served):
    """The model is random, so the call is given to it up to the last token."""
    folder = shutil.copytree(served.adapters / "a", served.adapters / "caller")
    byte_tokenizer(response_template=TEMPLATE).save_pretrained(folder)
    messages = [*HI, {"role": "assistant", "content": f"<pad>{CALL}"}]
    options = {"messages": messages, "tools": TOOLS, "logit_bias": {"1": 100}, "max_tokens": 1}
    options["extra_body"] = {"continue_final_message": True}
    (choice,) = served.client.chat.completions.create(model="caller", **options).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("Feed", {"times": 2})
    with pytest.raises(openai.BadRequestError, match="response template"):
        served.client.chat.completions.create(model="a", **options)
    assert served.client.chat.completions.create(model="a", tool_choice="none", **options).choices


@pytest.mark.parametrize(
    ("change", "param"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
            "response_format",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (
            {
                "response_format": {"type": "json_object"},
                "tools": TOOLS,
                "tool_choice": "none",
                "structured_outputs": {"regex": "a"},
            },
            "response_format",
        ),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs"),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
        ),
        ({"tools": TOOLS * 2, "tool_choice": "required"}, "tools"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages.0"),
    ],
)
def test_a_chat_that_cannot_be_honoured_is_refused(served, change, param):
    status, body = served.server.call(
        "/v1/chat/completions", {"model": "a", "messages": HI} | change
    )
    assert (status, body["error"]["param"]) == (400, param)


def test_one_adapters_slow_grammars_hold_up_no_other_adapters(served):
    def ask(name, regex):
        body = greedy(name, [5], 4) | {"structured_outputs": {"regex": regex}}
        return served.server.call("/v1/completions", body)[0]

    assert ask("b", "warm") == 200
    with ThreadPoolExecutor(16) as threads:
        slow = [threads.submit(ask, "a", "a?" * (30_000 + number)) for number in range(16)]
        next(as_completed(slow))
        assert ask("b", "new") == 200
        assert not all(each.done() for each in slow)
        assert {each.result() for each in slow} == {400}


def test_tokenize_gives_what_a_chat_gets_with_the_adapters_tokenizer(served):
    call = served.server.call
    made = {"id": "1", "type": "function", "function": {"name": "Feed", "arguments": '{"a":1}'}}
    messages = [*HI, {"role": "assistant", "content": None, "tool_calls": [made]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "ok"})
    body = {
        "model": "a",
        "messages": messages,
        "tools": TOOLS,
        "chat_template_kwargs": {"greeting": "Ho"},
    }
    found = call("/tokenize", body)[1]
    assert call("/detokenize", {"tokens": found["tokens"]})[1]["prompt"] == (
        'Ho[Travel][Feed]<s>user: Hi</s><s>assistant: {"a": 1}</s><s>tool: ok</s><s>assistant: '
    )
    done = call("/v1/chat/completions", body | {"tool_choice": "none", "max_tokens": 1})[1]
    assert done["usage"]["prompt_tokens"] == found["count"]

    word_tokenizer().save_pretrained(
        shutil.copytree(served.adapters / "a", served.adapters / "words")
    )
    found = call("/tokenize", {"model": "words", "prompt": "w7 w9", "return_token_strs": True})[1]
    assert found == {
        "count": 2,
        "max_model_len": 2048,
        "tokens": [7, 9],
        "token_strs": ["w7", "w9"],
    }
    assert call("/detokenize", {"model": "words", "tokens": [7, 9]})[1] == {"prompt": "w7 w9"}
    ends = [call(f"/tokenizer_info{query}")[1]["eos_token"] for query in ("", "?model=words")]
    assert ends == ["</s>", "w2"]
    assert call("/tokenize", {"prompt": ""})[1]["tokens"] == []
    refused = [("/tokenize", {}), ("/detokenize", {"tokens": [-1]}), ("/tokenizer_info?model=x",)]
    assert [call(*each)[0] for each in refused] == [400, 400, 404]


def steps_that_requests_shared(server):
    """No request of the soak has more than four answers, so a larger step holds several."""
    small = server.metric('ctx2lora_batch_size_bucket{le="4.0"}')
    assert small, "the start-up's trial request ran alone, so the bucket's name is wrong"
    return server.metric("ctx2lora_batch_size_count") - small


def test_a_thousand_mixed_requests(served):
    server, model = served.server, MultiLoraModel(make())
    shared_before = steps_that_requests_shared(server)
    for name in "abcd":
        model.load_adapter(served.adapters / name, name)
    prompts, options = (
        [(30,), (31, 32, 33), tuple(range(10, 90))],
        {"requests": 1000, "clients": 16},
    )
    outcome = soak(server, judge_by(model), served.adapters, "abcd", prompts, **options)
    assert (outcome.lost, outcome.wrong, outcome.kinds.keys()) == (0, 0, KINDS.keys())
    assert outcome.memory_growth < 1.05
    idle = ("requests_running", "requests_waiting", "cache_usage_ratio")
    assert [server.metric(f"ctx2lora_{name}") for name in idle] == [0, 0, 0]
    hits, queries = (server.metric(f"ctx2lora_prefix_cache_{n}_total") for n in ("hits", "queries"))
    assert 0 < hits < queries == server.metric("ctx2lora_prompt_tokens_total")
    assert steps_that_requests_shared(server) > shared_before
