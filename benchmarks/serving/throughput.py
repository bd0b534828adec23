"""The server under load, against static batches of the same requests."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import Settings
from ctx2lora.bench.harness.random_adapters import body_sites, random_adapter, random_prompts
from ctx2lora.bench.harness.report import Report, dtype_name
from ctx2lora.bench.harness.samplers import Sampler, timed
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models.generation import Prompts, generate_sampler, generate_steps
from ctx2lora.bench.models.peers import peft_variants
from ctx2lora.bench.serving import traffic
from ctx2lora.bench.serving.server_process import Server, serving
from ctx2lora.bench.serving.soak import greedy, judge_by, soak, takes_grammars
from ctx2lora.engine.engine import Engine
from ctx2lora.wrapper import MultiLoraModel

CLIENTS, RANK, PROMPT_TOKENS, OUTPUT_TOKENS = 32, 16, 16, 64
REQUESTS_A_CLIENT = 3  # the requests of each client in a round of traffic
USUAL_LOAD = 0.5  # of what the server can take, for arrivals at no given rate


def run(
    name: str,
    requests: int,
    fleet: int,
    rate: float | None,
    settings: Settings,
    show: Callable[[str], object],
) -> Report:
    dtype, device, rounds = settings.dtype, settings.device, settings.rounds
    model = MultiLoraModel.from_pretrained(name, dtype=dtype).to(device)
    sites, vocabulary = body_sites(model), model.config.get_text_config().vocab_size
    prompts = random_prompts(vocabulary, CLIENTS, PROMPT_TOKENS)
    with tempfile.TemporaryDirectory() as root:
        folders = {str(seed): Path(root, str(seed)) for seed in range(CLIENTS)}
        for seed, (adapter, folder) in enumerate(folders.items()):
            random_adapter(sites, RANK, seed).save(folder)
            model.load_adapter(folder, adapter)
        bare = [name, f"--device={device}", f"--dtype={dtype_name(dtype)}"]
        arguments = [*bare, f"--adapter-root={root}", f"--adapter-dir={root}"]
        arguments += [f"--adapter={adapter}={folder}" for adapter, folder in folders.items()]
        show("Timing")
        with serving(arguments) as server:
            targets = list(_throughput(server, model, name, folders, prompts.to(device), rounds))
            show("Timing a folder of adapters, and schemas")
            size = model.runtime.bytes_for(random_adapter(sites, RANK, 0))
            bare.append(f"--pool-mb={math.ceil(size * max(fleet // 10, 1) / 2**20)}")
            targets += _traffic(server, bare, [*folders.values()], fleet, rounds, rate, vocabulary)
        show("Checking answers in float32")
        exact = MultiLoraModel.from_pretrained(name, dtype=torch.float32).to(device)
        for adapter, folder in folders.items():
            exact.load_adapter(folder, adapter)
        with serving([*arguments, "--dtype=float32"]) as server:
            targets += _exactness(server, exact, Path(root), prompts, requests)
    return settings.report(f"Serving {name}", Engine(model).path, targets)


def _all_at_once(server: Server, prompts: torch.Tensor) -> list[tuple[int, ...]]:
    bodies = [greedy(str(n), prompt, OUTPUT_TOKENS) for n, prompt in enumerate(prompts.tolist())]
    return list(map(tuple, traffic.answer_all(server, bodies, CLIENTS)))


def _traffic(
    resident: Server,
    arguments: Sequence[str],
    sources: Sequence[Path],
    fleet: int,
    rounds: int,
    rate: float | None,
    vocabulary: int,
) -> Iterator[Target]:
    """`arguments` are for a second server, whose pool holds a tenth of the `fleet`."""
    size, generator = CLIENTS * REQUESTS_A_CLIENT, torch.Generator().manual_seed(1)
    warming = fleet // 4  # requests, which fill the pool
    zipf = traffic.zipf_names(fleet, warming + size * rounds)
    resident_names = [str(number % CLIENTS) for number in range(size)]

    def bodies(names: Sequence[str], **options: Any) -> list[traffic.Body]:
        """The prompts are new each time, so that none is cached."""
        prompts = torch.randint(vocabulary, (len(names), PROMPT_TOKENS), generator=generator)
        pairs = zip(names, prompts.tolist(), strict=True)
        return [greedy(name, prompt, OUTPUT_TOKENS) | options for name, prompt in pairs]

    def peer(server: Server, names: Iterator[Sequence[str]], **options: Any) -> dict[str, Sampler]:
        return {"": traffic.seconds_a_token(server, (bodies(n, **options) for n in names), CLIENTS)}

    with tempfile.TemporaryDirectory() as root:
        traffic.fill_folder(Path(root), fleet, sources, zipf)
        with serving([*arguments, f"--adapter-dir={root}"]) as server:
            traffic.answer_all(server, bodies(zipf[:warming], max_tokens=1), CLIENTS)
            misses = server.metric("ctx2lora_pool_misses_total")
            by_round = (zipf[start : start + size] for start in range(warming, len(zipf), size))
            peers = {OURS: peer(resident, repeat(resident_names)), "folder": peer(server, by_round)}
            peers["seed"] = peer(resident, repeat(resident_names), seed=1)
            if takes_grammars(resident):
                schema = {"json": traffic.SCHEMA}
                peers["schema"] = peer(resident, repeat(resident_names), structured_outputs=schema)
            timings = compare(peers, rounds, screen=False)["token"]
            misses = server.metric("ctx2lora_pool_misses_total") - misses
    name = f"{fleet:,} adapters in a folder, over {CLIENTS} resident ones"
    yield timings["folder"].ours_over_this(name, 0.85)
    yield Target("the share of those requests that missed the pool", misses / (size * rounds))
    if "schema" in timings:
        yield timings["schema"].ours_over_this("a schema on each request, over none", 0.85)
    yield timings["seed"].ours_over_this("a seed on each request, over none")
    capacity = 1e3 / timings[OURS].milliseconds / OUTPUT_TOKENS
    yield from traffic.latencies(resident, bodies(resident_names), rate or USUAL_LOAD * capacity)


def _throughput(
    server: Server,
    model: MultiLoraModel,
    name: str,
    folders: Mapping[str, Path],
    prompts: torch.Tensor,
    rounds: int,
) -> Iterator[Target]:
    inputs = Prompts(prompts, list(folders)).inputs()

    def whole(call: Callable[[], object]) -> Sampler:
        return lambda: {"all": timed(call, prompts.device)}

    def static(each: Any) -> Sampler:
        return whole(lambda: generate_steps(each, inputs, OUTPUT_TOKENS, lambda _: None))

    # PEFT takes a minute a round, so its best variant is picked on a few steps.
    variants = peft_variants(name, folders, model.dtype, prompts.device)
    trials = {variant: generate_sampler(each, inputs, 3)() for variant, each in variants.items()}
    best = min(trials, key=lambda v: trials[v]["prefill"] + OUTPUT_TOKENS * trials[v]["decode"])
    generate = partial(Engine(model).generate, max_new_tokens=OUTPUT_TOKENS, ignore_eos=True)
    peers = {
        OURS: {"": whole(lambda: _all_at_once(server, prompts))},
        "engine": {"": whole(lambda: generate(prompts.tolist(), list(folders)))},
        "static": {"": static(model)},
        "PEFT": {best: static(variants[best])},
    }
    timings = compare(peers, rounds, screen=False)["all"]
    rates = [1e3 * CLIENTS * OUTPUT_TOKENS / each for each in timings[OURS].samples]
    yield Target.median("tokens a second", rates, better="higher")
    yield timings["PEFT"].over_ours("over PEFT's mixed batch", 6)
    yield timings["static"].over_ours("over our static batch", 0.8)
    yield timings["engine"].over_ours("over the engine's", 0.9)


def _exactness(
    server: Server, model: MultiLoraModel, root: Path, prompts: torch.Tensor, requests: int
) -> Iterator[Target]:
    judge, listed = judge_by(model), [tuple(prompt) for prompt in prompts.tolist()]
    answers = _all_at_once(server, prompts)
    differing = sum(not judge(str(n), listed[n], answer) for n, answer in enumerate(answers))
    name = f"of {CLIENTS} answers, those that differ from the request alone"
    yield Target(name, differing, 0, True)
    short = [listed[0][:3], listed[1][:6], listed[2][:9]]
    outcome = soak(server, judge, root, model.adapters, short, requests=requests, clients=CLIENTS)
    yield Target(f"of {requests:,} mixed requests, those lost", outcome.lost, 0, True)
    yield Target("those answered by the wrong adapter", outcome.wrong, 0, True)
    yield Target("memory in their last quarter, over the second", outcome.memory_growth, 1.05, True)
