"""Many requests at once, of every kind, with disconnects, bad requests and swaps among them."""

import random
import re
import shutil
import statistics
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from ctx2lora.bench.serving.server_process import Server
from ctx2lora.wrapper import MultiLoraModel

TIE = 1e-4
SWAPPED = "swapped"
KINDS = {"plain": 35, SWAPPED: 10, "swap": 5, "disconnect": 10, "bad": 10}
KINDS |= {"choices": 5, "scores": 5, "mixture": 5, "folder": 10, "pattern": 5}
FAULTS: list[dict[str, Any]] = [{"model": "?"}, {"prompt": [-1]}, {"n": 999}, {"max_tokens": 10**9}]
FAULTS += [{"model": "../0"}, {"structured_outputs": {"regex": "("}}, {"logit_bias": {"x": 1}}]
Adapter = str | tuple[tuple[str, float], ...]
# From an adapter, a prompt and an answer: whether the answer is the one that it gets alone.
Judge = Callable[[Adapter, tuple[int, ...], tuple[int, ...]], bool]


class SoakOutcome(NamedTuple):
    kinds: Counter[str]
    lost: int  # no answer, an answer of the wrong kind, or a request that the server still holds
    wrong: int
    memory_growth: float  # of the server, from the second quarter of the requests to the last


def judge_by(model: MultiLoraModel) -> Judge:
    """Each token must be the likeliest after those before it, unless that is a tie."""

    @cache
    def judge(adapter: Adapter, prompt: tuple[int, ...], answer: tuple[int, ...]) -> bool:
        ids = torch.tensor([prompt + answer], device=model.device)
        names = [adapter if isinstance(adapter, str) else dict(adapter)]
        logits = model(input_ids=ids[:, :-1], adapter_names=names).logits[0, len(prompt) - 1 :]
        chosen = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
        return bool((logits.amax(1) - chosen <= TIE).all())

    return judge


def greedy(adapter: Any, prompt: Sequence[int], tokens: int) -> dict[str, Any]:
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"model": adapter, "prompt": list(prompt), "max_tokens": tokens} | options


def takes_grammars(server: Server) -> bool:
    """Whether the server takes a grammar, which it does not with every tokenizer."""
    body = greedy("__base__", [0], 1) | {"structured_outputs": {"regex": "a"}}
    return server.call("/v1/completions", body)[0] == 200


def soak(
    server: Server,
    judge: Judge,
    root: Path,
    adapters: Sequence[str],
    prompts: Sequence[tuple[int, ...]],
    *,
    requests: int,
    clients: int,
) -> SoakOutcome:
    """`root` is the server's adapter root and folder, and has the adapters under their names."""
    swapping, process = threading.Lock(), psutil.Process(server.process.pid)
    # The adapters that SWAPPED has named. A swap is listed when it starts, and counted at its end.
    history, swaps_done = [adapters[0]], [1]
    answers: list[tuple[Sequence[Adapter], tuple[int, ...], tuple[int, ...]]] = []
    sizes, has_grammars = [0] * requests, takes_grammars(server)

    def swap(adapter: str) -> bool:
        body = {"lora_name": SWAPPED, "lora_path": adapter, "load_inplace": True}
        return server.call("/v1/load_lora_adapter", body)[0] == 200

    def one(number: int) -> tuple[str, bool]:
        draw = random.Random(number)
        kind = draw.choices([*KINDS], [*KINDS.values()])[0]
        adapter, prompt = draw.choice(adapters), draw.choice(prompts)
        sizes[number] = process.memory_info().rss
        if kind == "swap":
            with swapping:
                history.append(adapter)
                is_done = swap(adapter)
                swaps_done[0] += 1
                return kind, is_done
        body, expected = greedy(adapter, prompt, 4), list[Adapter]([adapter])
        if kind == "disconnect":
            body |= {"max_tokens": 64, "stream": True, "n": draw.randint(1, 2)}
            with server.open("/v1/completions", body) as response:
                return kind, response.readline().startswith(b"data: ")
        if kind == "bad":
            return kind, server.call("/v1/completions", body | draw.choice(FAULTS))[0] in (400, 404)
        if kind == "pattern" and has_grammars:
            pattern = f"[0-9]{{2}}[a-{draw.choice('bcdefgh')}]"
            status, done = server.call(
                "/v1/completions", body | {"structured_outputs": {"regex": pattern}}
            )
            return kind, status == 200 and bool(re.fullmatch(pattern, done["choices"][0]["text"]))
        asked, count, earliest = [prompt], 1, swaps_done[0] - 1
        if kind == SWAPPED:
            body["model"] = SWAPPED
        elif kind == "choices":
            asked, count = [prompt, draw.choice(prompts)], 2
            body |= {"prompt": asked, "n": count, "cache_salt": str(draw.randrange(2))}
        elif kind == "scores":
            body |= {"echo": True, "logprobs": 2}
        elif kind == "mixture":
            body["model"] = {adapter: 1.0} | {draw.choice(adapters): draw.choice([0.5, -0.25])}
            expected = [tuple(body["model"].items())]
        elif kind == "folder":
            body["model"] = copied = f"copy of {adapter}"
            with swapping:
                if not (root / copied).exists():
                    shutil.copytree(root / adapter, root / copied)
        status, done = server.call("/v1/completions", body)
        if status != 200:
            return kind, False
        rows = [tuple(choice["token_ids"]) for choice in done["choices"]]
        allowed = history[earliest:] if kind == SWAPPED else expected
        answers.extend((allowed, asked[at // count], row) for at, row in enumerate(rows))
        return kind, [*map(len, rows)] == [4] * count * len(asked)

    swap(adapters[0])
    with ThreadPoolExecutor(clients) as threads:
        results = list(threads.map(one, range(requests)))
    server.call("/v1/completions", greedy(SWAPPED, prompts[0], 4))  # by now, all have been dropped
    held = int(server.metric("ctx2lora_requests_in_flight"))
    wrong = sum(not any(judge(a, *each) for a in allowed) for allowed, *each in answers)
    quarter = max(requests // 4, 1)
    second, last = sizes[quarter:][:quarter] or sizes, sizes[-quarter:]
    growth = statistics.median(last) / statistics.median(second)
    lost = held + sum(not is_right for _, is_right in results)
    return SoakOutcome(Counter(kind for kind, _ in results), lost, wrong, growth)
