"""Small routing traces, and plain loops that score a layout."""

import io
import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest

# `make test-real-data` names the folder, and then a missing file fails its test.
GIVEN_DATA = os.environ.get("REAL_DATA")
REAL_DATA = Path(GIVEN_DATA or Path(__file__).parents[3] / "shared" / "data")


def shared_file(name):
    if not GIVEN_DATA and not (REAL_DATA / name).exists():
        pytest.skip(f"{name} is not distributed with the project")
    return REAL_DATA / name


def choices(seed, tokens=10, layers=2, experts=12, k=3):
    """[tokens, layers, k], skewed and correlated in the same way for every seed."""
    shape = np.random.default_rng(99).standard_normal((layers, 3, experts))
    random = np.random.default_rng(seed)
    states = np.concatenate([np.ones((tokens, 1)), random.standard_normal((tokens, 2))], 1)
    scores = np.einsum("ts,lse->tle", states, shape) + random.standard_normal((tokens, 1, experts))
    return np.argsort(-scores)[:, :, :k]


def steps(ids, first_layer=0):
    return [{str(first_layer + n): row for n, row in enumerate(token)} for token in ids.tolist()]


def records(count=12, first_seed=0, first_layer=0, **shape):
    return [
        {
            "dataset": "ab"[seed % 2],
            "prefill_steps": steps(choices(1000 + seed, **shape | {"tokens": 4}), first_layer),
            "decode_steps": steps(choices(seed, **shape), first_layer),
        }
        for seed in range(first_seed, first_seed + count)
    ]


def write_archive(path, members):
    """`members` are records, or a map from name to bytes."""
    if not isinstance(members, dict):
        members = {f"m/x_req{n:05}.json": json.dumps(r).encode() for n, r in enumerate(members)}
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def counts_of(requests, phase="decode", experts=12):
    layers = sorted(requests[0][f"{phase}_steps"][0], key=int)
    counts = np.zeros((len(layers), experts))
    for request in requests:
        for step in request[f"{phase}_steps"]:
            for row, layer in enumerate(layers):
                counts[row, step[layer]] += 1
    return counts


def candidates(row, expert, home, gpus, nodes, dispatch):
    """The GPUs that share one choice of a token."""
    holders = [slot // (len(row) // gpus) for slot, held in enumerate(row) if held == expert]
    if dispatch == "nearest":
        if home in holders:
            return [home]
        near = [gpu for gpu in holders if gpu // (gpus // nodes) == home // (gpus // nodes)]
        if 0 < len(near) < len(holders):
            return near[:1]
    return holders


def has_repeats(plan):
    gpus = plan.layout.reshape(-1, plan.slots // plan.gpus)
    return any(len(set(gpu)) < len(gpu) for gpu in gpus.tolist())
