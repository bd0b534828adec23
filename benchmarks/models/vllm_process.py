"""What runs in a process that holds one vLLM engine."""

import os
import statistics
import sys
import time
from typing import Any

_engine: Any = None


def start(model: str, parts: str, options: dict[str, Any]) -> str:
    """Starts the engine with these plug-ins of ours, and returns vLLM's version."""
    global _engine
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to standard output
    os.environ |= {"CTX2LORA_PLUGINS": parts, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM, __version__

    _engine = LLM(model, skip_tokenizer_init=True, **options).llm_engine
    return str(__version__)


def generate(
    prompts: list[list[int]], folders: list[str] | None, steps: int
) -> tuple[float, list[int]]:
    """Returns the seconds of a decode step of all rows, and each row's first token."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    params = SamplingParams(temperature=0, max_tokens=steps + 2, ignore_eos=True, detokenize=False)
    for row, prompt in enumerate(prompts):
        adapter = folders and LoRARequest(str(row), row + 1, folders[row])
        _engine.add_request(str(row), {"prompt_token_ids": prompt}, params, lora_request=adapter)
    seconds, first = [], dict[int, int]()
    while _engine.has_unfinished_requests():
        is_decode, began = len(first) == len(prompts), time.perf_counter()
        outputs = _engine.step()
        if is_decode and len(outputs) == len(prompts):
            seconds.append(time.perf_counter() - began)
        first |= {int(each.request_id): each.outputs[0].token_ids[0] for each in outputs}
    return statistics.median(seconds), [first[row] for row in range(len(prompts))]
