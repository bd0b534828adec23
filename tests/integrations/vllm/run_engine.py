"""Reads a job as JSON, runs it in a real engine, and writes each request's tokens and logprobs."""

import json
import sys
from pathlib import Path

import torch

if __name__ == "__main__":  # vLLM's workers import this file
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    job = json.loads(Path(sys.argv[1]).read_text())
    options = {"dtype": "float32", "max_model_len": 128, "kv_cache_memory_bytes": 64 << 20}
    options |= {"enable_lora": True, "max_loras": 3, "max_lora_rank": 32, "max_num_seqs": 8}
    options |= {"enforce_eager": not torch.cuda.is_available(), "gpu_memory_utilization": 0.2}
    options |= {"enable_mixed_moe_lora_format": True}  # PEFT saves all experts in one tensor
    engine = LLM(job["model"], skip_tokenizer_init=True, **options | job["options"])
    params = SamplingParams(
        temperature=0, max_tokens=job["tokens"], ignore_eos=True, logprobs=0, detokenize=False
    )
    numbers, answers = {}, []
    for batch in job["batches"]:
        adapters = [
            folder
            and LoRARequest(
                folder, numbers.setdefault(folder, len(numbers) + 1), folder, is_3d_lora_weight=True
            )
            for folder, _ in batch
        ]
        prompts = [{"prompt_token_ids": prompt} for _, prompt in batch]
        for done in engine.generate(prompts, params, lora_request=adapters, use_tqdm=False):
            (own,) = done.outputs
            chosen = zip(own.token_ids, own.logprobs, strict=True)
            answers.append([(token, logprobs[token].logprob) for token, logprobs in chosen])
    Path(sys.argv[2]).write_text(json.dumps(answers))
