"""Many requests at once, with disconnects, bad requests and adapter swaps among them."""

import random
import statistics
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import psutil
import torch

from ctx2lora.bench.server_process import Server
from ctx2lora.model.wrapper import MultiLoraModel

TIE = 1e-4
SWAPPED = "swapped"
# From an adapter, a prompt and an answer: whether the answer is the one that it gets alone.
Judge = Callable[[str | None, tuple[int, ...], tuple[int, ...]], bool]


class Outcome(NamedTuple):
    kinds: Counter[str]
    lost: int  # no answer, an answer of the wrong kind, or a place that was not freed
    wrong: int
    memory_growth: float  # of the server, from the second quarter of the requests to the last


def judge_by(model: MultiLoraModel) -> Judge:
    """Each token must be the likeliest after those before it, unless that is a tie."""

    @cache
    def judge(adapter: str | None, prompt: tuple[int, ...], answer: tuple[int, ...]) -> bool:
        ids = torch.tensor([prompt + answer], device=model.device)
        logits = model(input_ids=ids[:, :-1], adapter_names=[adapter]).logits[0, len(prompt) - 1 :]
        chosen = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
        return bool((logits.amax(1) - chosen <= TIE).all())

    return judge


def greedy(adapter: str, prompt: Sequence[int], tokens: int) -> dict[str, Any]:
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"model": adapter, "prompt": list(prompt), "max_tokens": tokens} | options


def soak(
    server: Server,
    judge: Judge,
    adapters: Sequence[str],
    prompts: Sequence[tuple[int, ...]],
    *,
    requests: int,
    clients: int,
) -> Outcome:
    """The adapters' names are also their folders' below the server's adapter root."""
    swapping, process = threading.Lock(), psutil.Process(server.process.pid)
    # What the one name has stood for: a swap is listed when it starts, and counted when it ends.
    history, swaps_done = [adapters[0]], [1]
    answers: list[tuple[list[str], tuple[int, ...], tuple[int, ...]]] = []
    sizes = [0] * requests

    def swap(adapter: str) -> bool:
        body = {"lora_name": SWAPPED, "lora_path": adapter, "load_inplace": True}
        return server.call("/v1/load_lora_adapter", body)[0] == 200

    def one(number: int) -> tuple[str, bool]:
        draw = random.Random(number)
        kind = draw.choices(["plain", SWAPPED, "swap", "disconnect", "bad"], [60, 15, 5, 10, 10])[0]
        adapter, prompt = draw.choice(adapters), draw.choice(prompts)
        sizes[number] = process.memory_info().rss
        if kind == "swap":
            with swapping:
                history.append(adapter)
                is_done = swap(adapter)
                swaps_done[0] += 1
                return kind, is_done
        if kind == "disconnect":
            with server.open(
                "/v1/completions", greedy(adapter, prompt, 64) | {"stream": True}
            ) as r:
                return kind, r.readline().startswith(b"data: ")
        if kind == "bad":
            fault: Any = draw.choice(
                [{"model": "?"}, {"prompt": [-1]}, {"n": 2}, {"max_tokens": 10**9}]
            )
            status, _ = server.call("/v1/completions", greedy(adapter, prompt, 4) | fault)
            return kind, status in (400, 404)
        earliest = swaps_done[0] - 1
        status, body = server.call(
            "/v1/completions", greedy(kind if kind == SWAPPED else adapter, prompt, 4)
        )
        if status == 200:
            allowed = history[earliest:] if kind == SWAPPED else [adapter]
            answers.append((allowed, prompt, tuple(body["choices"][0]["token_ids"])))
        return kind, status == 200 and len(body["choices"][0]["token_ids"]) == 4

    swap(adapters[0])
    with ThreadPoolExecutor(clients) as threads:
        results = list(threads.map(one, range(requests)))
    server.call("/v1/completions", greedy(SWAPPED, prompts[0], 4))  # by now, all have been dropped
    held = int(server.metric("ctx2lora_requests_in_flight"))
    wrong = sum(not any(judge(a, *each) for a in allowed) for allowed, *each in answers)
    quarter = max(requests // 4, 1)
    growth = statistics.median(sizes[-quarter:]) / statistics.median(
        sizes[quarter:][:quarter] or sizes
    )
    lost = held + sum(not is_right for _, is_right in results)
    return Outcome(Counter(kind for kind, _ in results), lost, wrong, growth)
