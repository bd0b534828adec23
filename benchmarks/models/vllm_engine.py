"""A decode step inside vLLM: with our LoRA kernels, with its own, and with no adapters."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import torch

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.processes import spawned
from ctx2lora.bench.harness.random_adapters import body_sites, random_adapter, random_prompts
from ctx2lora.bench.harness.report import Report, dtype_name
from ctx2lora.bench.harness.samplers import Sampler
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models import vllm_process
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.wrapper import MultiLoraModel

RANK, PROMPT_TOKENS, STEPS = 16, 16, 12
STOCK, BARE = "vLLM's kernels", "no adapters"


def run(
    name: str,
    batches: Sequence[int],
    dtype: torch.dtype,
    rounds: int,
    show: Callable[[str], object],
) -> Report:
    if find_spec("vllm") is None:
        raise Ctx2LoraError("vLLM is not installed here; install ctx2lora in its environment")
    most = max(batches)
    common = {"dtype": dtype_name(dtype), "max_model_len": 128, "max_num_seqs": most}
    common |= {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.2}
    common |= {"enforce_eager": not torch.cuda.is_available()}
    with_lora = common | {"enable_lora": True, "max_loras": most, "max_lora_rank": RANK}
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        folders = [str(Path(root, str(seed))) for seed in range(most)]
        vocabulary, engines = _save_adapters(name, folders), {}
        for peer, options in ((OURS, with_lora), (STOCK, with_lora), (BARE, common)):
            show(f"Starting vLLM with {peer}")
            engines[peer] = process = stack.enter_context(spawned())
            plugins = "lora" if peer == OURS else ""
            version = process.submit(vllm_process.start, name, plugins, options).result()
        show("Timing")
        targets = [t for n in batches for t in _step(engines, folders[:n], vocabulary, rounds)]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return Report.of(f"{name} in vLLM {version}", "the lora plug-in", targets, dtype, device)


def _save_adapters(name: str, folders: Sequence[str]) -> int:
    model = MultiLoraModel.from_pretrained(name)
    for seed, folder in enumerate(folders):
        random_adapter(body_sites(model), RANK, seed).save(folder)
    return int(model.config.get_text_config().vocab_size)


def _step(
    engines: dict[str, ProcessPoolExecutor], folders: list[str], vocabulary: int, rounds: int
) -> Iterator[Target]:
    prompts = random_prompts(vocabulary, len(folders), PROMPT_TOKENS).tolist()
    tokens: dict[str, list[int]] = {}

    def sampler(peer: str) -> Sampler:
        def sample() -> dict[str, float]:
            job = prompts, None if peer == BARE else folders, STEPS
            seconds, tokens[peer] = engines[peer].submit(vllm_process.generate, *job).result()
            return {"decode": seconds}

        return sample

    timings = compare({peer: {"": sampler(peer)} for peer in engines}, rounds, False)["decode"]
    label = f"batch of {len(folders)}"
    for peer, timing in timings.items():
        yield timing.time(f"{label}: ms with {peer}")
    yield timings[STOCK].over_ours(f"{label}: speed over {STOCK}", 2)
    yield timings[BARE].ours_over_this(f"{label}: time over {BARE}", 1.3, True)
    for peer in (STOCK, BARE):  # this shows that the adapters ran
        same = sum(a == b for a, b in zip(tokens[OURS], tokens[peer], strict=True))
        yield Target(f"{label}: first tokens as with {peer}", same)
