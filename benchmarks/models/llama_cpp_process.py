"""What runs in llama.cpp's process. It loads no torch, whose threads and OpenMP would interfere."""

import statistics
import time
from functools import cache
from itertools import pairwise
from typing import Any

import llama_cpp
import numpy as np

from ctx2lora.errors import Ctx2LoraError

_quiet = llama_cpp.llama_log_callback(lambda *_: None)
_contexts: dict[tuple[str, int, int], dict[bool, Any]] = {}  # of the latest workload only


def generate(
    path: str, prompts: list[list[int]], steps: int, flash_attention: bool, threads: int
) -> tuple[dict[str, float], Any]:
    """Decodes greedily. Returns the seconds of each phase, and the prefill's logits."""
    rows, length = len(prompts), len(prompts[0])
    context = _context(path, rows, length + steps, flash_attention, threads)
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
    batch = llama_cpp.llama_batch_init(rows * length, 0, 1)
    tokens, seconds, first = prompts, [], None
    for start, end in pairwise([0, *range(length, length + steps + 1)]):
        _fill(batch, tokens, start)  # not timed, since C would do it in no time
        began = time.perf_counter()
        logits = _decode(path, context, batch, rows)
        tokens = logits.argmax(1)[:, None].tolist()
        seconds.append(time.perf_counter() - began)
        first = logits.copy() if end == length else first
    llama_cpp.llama_batch_free(batch)
    return {"prefill": seconds[0], "decode": statistics.median(seconds[1:])}, first


def all_logits(path: str, prompts: list[list[int]], threads: int) -> Any:
    """The logits after every token, [rows, tokens, vocabulary]."""
    rows, length = len(prompts), len(prompts[0])
    context = _context(path, rows, length, False, threads)
    batch = llama_cpp.llama_batch_init(rows * length, 0, 1)
    _fill(batch, prompts, 0)
    for token in range(rows * length):
        batch.logits[token] = True
    logits = _decode(path, context, batch, rows * length).reshape(rows, length, -1).copy()
    llama_cpp.llama_batch_free(batch)
    return logits


def _decode(path: str, context: Any, batch: Any, outputs: int) -> Any:
    if status := llama_cpp.llama_decode(context, batch):
        raise Ctx2LoraError(f"llama.cpp failed with status {status}")
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(_model(path)))
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (outputs, vocabulary))


@cache
def _model(path: str) -> Any:
    llama_cpp.llama_log_set(_quiet, None)
    llama_cpp.llama_backend_init()
    parameters = llama_cpp.llama_model_default_params()
    parameters.n_gpu_layers = 0
    if not (model := llama_cpp.llama_model_load_from_file(path.encode(), parameters)):
        raise Ctx2LoraError("llama.cpp cannot load this model")
    return model


def _context(path: str, rows: int, length: int, flash_attention: bool, threads: int) -> Any:
    model = _model(path)
    if (path, rows, length) not in _contexts:
        for context in _contexts.popitem()[1].values() if _contexts else ():
            llama_cpp.llama_free(context)
    contexts = _contexts.setdefault((path, rows, length), {})
    if flash_attention not in contexts:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = rows * -(-length // 256) * 256
        parameters.n_seq_max, parameters.flash_attn_type = rows, int(flash_attention)
        parameters.n_threads = parameters.n_threads_batch = threads
        if not (context := llama_cpp.llama_init_from_model(model, parameters)):
            raise Ctx2LoraError(f"llama.cpp cannot hold {rows} rows of {length} tokens")
        contexts[flash_attention] = context
    return contexts[flash_attention]


def _fill(batch: Any, tokens: list[list[int]], start: int) -> None:
    batch.n_tokens = 0
    for row, added in enumerate(tokens):
        for offset, token in enumerate(added):
            at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
            batch.token[at], batch.pos[at] = token, start + offset
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
            batch.logits[at] = offset == len(added) - 1
