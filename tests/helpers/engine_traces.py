"""One routing, written as each engine and logger writes it. Layer 0 of the three is dense."""

import base64
import io
import json

import numpy as np
import torch
from safetensors.numpy import save_file
from traces import choices, steps

# Two of them are at the same position in every step.
LENGTHS = [(4, 9), (6, 12), (4, 9), (2, 5), (7, 8), (3, 0)]
ROUTING = [(choices(100 + n, a), choices(n, b)) for n, (a, b) in enumerate(LENGTHS)]
SLOTS = np.array([[*np.random.default_rng(n).permutation(12), 3, 5, 5, 0] for n in range(3)])
CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
}


def write_lines(path, values):
    path.write_text("".join(f"{v if isinstance(v, str) else json.dumps(v)}\n" for v in values))
    return path


def write_config(folder, **changes):
    return write_lines(folder / "config.json", [CONFIG | changes])


def as_records():
    return [{"prefill_steps": steps(a, 1), "decode_steps": steps(b, 1)} for a, b in ROUTING]


def rows_of(prompt, output):
    return np.insert(np.concatenate([prompt, output]), 0, 0, axis=1)


def usage_of(prompt, output):
    return {"prompt_tokens": len(prompt), "completion_tokens": len(output) + 1}


def vllm_choice(rows):
    np.save(file := io.BytesIO(), rows.astype(np.uint8))
    return {"text": "é", "routed_experts": base64.b64encode(file.getvalue()).decode()}


def vllm_response(prompt, output, start=0):
    choice = vllm_choice(rows_of(prompt, output)[start:])
    return {"choices": [choice], "usage": usage_of(prompt, output)}


def sglang_response(prompt, output, start=0, is_openai=False):
    data = base64.b64encode(rows_of(prompt, output)[start:].astype("<i4").tobytes()).decode()
    if is_openai:
        usage = usage_of(prompt, output)
        return {"choices": [{"text": ""}], "usage": usage, "sglext": {"routed_experts": data}}
    return {"text": "", "meta_info": usage_of(prompt, output) | {"routed_experts": data}}


def tokens():
    """The request, phase, position and [layers, k] of each."""
    for request, (prompt, output) in enumerate(ROUTING):
        for position, ids in enumerate([*prompt.tolist(), *output.tolist()]):
            yield request, int(position >= len(prompt)), position, ids


def token_rows():
    for request, phase, position, ids in tokens():
        for layer, experts in enumerate(ids, 1):
            yield request, ("prefill", "decode")[phase], position, layer, experts


def route_lines():
    """Prefill comes layer by layer, and decode token by token."""
    rows = [
        (turn, phase, step, layer, slot, expert)
        for turn, phase, step, ids in tokens()
        for layer, experts in enumerate(ids, 1)
        for slot, expert in enumerate(experts)
    ]
    rows.sort(key=lambda row: (*row[:2], 0 if row[1] else row[3]))
    return [
        "# route_trace v1",
        "# model=a,b.gguf arch=x n_layer=3 n_expert=12 n_expert_used=3",
        *(f"# layer={n} expert_bytes=1" for n in range(40)),
        "turn,phase,step,layer,slot,expert,weight,dropped",
        *(",".join(map(str, row)) + ",nan,0" for row in rows),
    ]


def prompt_chunks(routing):
    """For each pass of eight tokens, the first position and the choices of each run."""
    chunks, start = [[] for _ in range(4)], 0
    for prompt, _ in routing:
        for number, runs in enumerate(chunks):
            first = max(8 * number - start, 0)
            if len(run := prompt[first : max(8 * number + 8 - start, 0)]):
                runs.append((first, run))
        start += len(prompt)
    return list(filter(None, chunks))


def passes(routing, rank):
    """Prompts come in chunks, and then all requests decode together."""
    random = np.random.default_rng(rank)

    def record(mode, runs):
        ids = np.concatenate([each for _, each in runs])
        slots = np.full((3, len(ids), 8), -1, np.int32)
        for (token, layer, place), expert in np.ndenumerate(ids):
            slots[layer + 1, token, place] = random.choice(
                np.nonzero(SLOTS[layer + 1] == expert)[0]
            )
        counts = [np.bincount(each[each >= 0], minlength=16) for each in slots]
        return {
            "rank": rank,
            "forward_mode": mode,
            "positions": [start + n for start, each in runs for n in range(len(each))],
            "extend_seq_lens": [len(each) for _, each in runs] if mode == 1 else None,
            "topk_ids_of_layer": torch.tensor(slots),
            "global_physical_count": torch.tensor(np.array(counts)).int(),
        }

    made = [record(1, runs) for runs in prompt_chunks(routing)]
    made.append(record(4, [(0, routing[0][0][:0])]))
    for n in range(max(len(b) for _, b in routing)):
        made.append(record(2, [(len(a) + n, b[n : n + 1]) for a, b in routing if len(b) > n]))
    return [each | {"forward_pass_id": number} for number, each in enumerate(made)]


def write_dumps(folder, by_rank, keys=None):
    for rank, routing in enumerate(by_rank):
        made = [{key: p[key] for key in keys or p} for p in passes(routing, rank)]
        dump = {"records": made, "last_physical_to_logical_map": torch.tensor(SLOTS)}
        torch.save(dump, folder / f"expert_distribution_recorder_17.{rank}_{rank}.pt")
    return folder


def write_statistics(folder, by_rank):
    """From counts of [ranks, steps, layers, experts]."""
    meta = {"num_experts": by_rank.shape[3], "num_experts_per_token": 3}
    write_lines(folder / "meta_info.json", [meta])
    for rank, counts in enumerate(by_rank):
        vectors = {
            f"{100 + step}_{layer}": counts[step, layer].astype(np.int64)
            for step, layer in np.argwhere(by_rank.any((0, 3)))
        }
        save_file(vectors, folder / f"rank{rank}.safetensors")
    return folder
