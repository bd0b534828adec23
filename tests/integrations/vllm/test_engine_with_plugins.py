"""A real vLLM engine against PEFT. On a CPU, vLLM's own kernels get these batches wrong."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from tiny_models import oracle, save_adapter, tiny_model

NEW_TOKENS = 6
SIZES = {"hidden_size": 128, "vocab_size": 128, "tie_word_embeddings": False}
MODELS = {
    "dense": partial(tiny_model, "llama", **SIZES, intermediate_size=96, initializer_range=0.08),
    "MoE": partial(
        tiny_model, "qwen3_moe", **SIZES, moe_intermediate_size=64, head_dim=32,
        initializer_range=0.08,
    ),
}  # fmt: skip
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
ADAPTERS = {
    "dense": [
        {"r": 4},
        {"r": 32, "target_modules": ["v_proj", "up_proj", "embed_tokens", "lm_head"]},
        {"r": 16, "use_rslora": True},
        {"r": 24},
    ],
    "MoE": [
        {"r": 4, "target_modules": ATTENTION, **EXPERTS},
        {"r": 32, "target_modules": [], **EXPERTS},
        {"r": 8, "target_modules": ATTENTION, "target_parameters": []},
        {"r": 24, "target_modules": ATTENTION, **EXPERTS},
    ],
}
# The second batch puts a fourth adapter, of a higher rank, into one of the three slots.
BATCHES = [[0, None, 1, 2, 0], [3, 2, 1], [None, None]]
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
THREADS = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


@torch.no_grad()
def greedy(model, prompt):
    answer = []
    for _ in range(NEW_TOKENS):
        ids = torch.tensor([prompt + [token for token, _ in answer]])
        logprob, token = model(input_ids=ids).logits[0, -1].log_softmax(0).max(0)
        answer.append((int(token), float(logprob)))
    return answer


@pytest.fixture(scope="module", params=MODELS)
def job(request, tmp_path_factory):
    make, root = MODELS[request.param], tmp_path_factory.mktemp("job")
    make().save_pretrained(root / "model")
    folders = {
        n: str(save_adapter(make(), root / str(n), n, saves_tables=False, **options))
        for n, options in enumerate(ADAPTERS[request.param])
    }
    torch.manual_seed(1)
    batches = [
        [
            (folders.get(n), torch.randint(3, 128, (5 + 4 * row,)).tolist())
            for row, n in enumerate(ns)
        ]
        for ns in BATCHES
    ]
    expected = [greedy(oracle(make(), each), prompt) for b in batches for each, prompt in b]
    return {"model": str(root / "model"), "batches": batches, "expected": expected}


def run(job, folder, parts, **options):
    (folder / "job.json").write_text(json.dumps(job | {"tokens": NEW_TOKENS, "options": options}))
    environment = os.environ | LOOPBACK | QUIET | THREADS | {"CTX2LORA_PLUGINS": parts}
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(folder.parent)}
    script = Path(__file__).with_name("run_engine.py")
    return subprocess.run(
        [sys.executable, script, folder / "job.json", folder / "answers.json"],
        env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600,
    )  # fmt: skip


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "fully_sharded_loras": True}],
    ids=["one rank", "two ranks", "fully sharded"],
)
def test_a_mixed_batch_gives_pefts_tokens(job, options, tmp_path):
    if 0 < torch.cuda.device_count() < options.get("tensor_parallel_size", 1):
        pytest.skip("there is one GPU")
    done = run(job, tmp_path, "lora,experts,placement", **options)
    assert done.returncode == 0, done.stdout[-6000:]
    for part in ("lora", "experts", "placement"):
        assert f"ctx2lora plug-in active: {part}" in done.stdout
    answers = torch.tensor(json.loads((tmp_path / "answers.json").read_text()))
    # vLLM's own GPU kernels multiply float32 as TF32.
    tolerance = 2e-2 if torch.cuda.is_available() else 1e-3
    torch.testing.assert_close(answers, torch.tensor(job["expected"]), rtol=0, atol=tolerance)
