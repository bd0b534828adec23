"""Forces the candidate kernels on, which otherwise run only where `tune` has seen them win."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.tuning_table import Card, current_card

# It has few multiprocessors, because the interpreter pays for each split.
HOPPER = Card("no card", 4, 227 << 10, 90)

# For each candidate, whether a choice of the tuning module uses it.
CANDIDATES = {
    "one launch": lambda choice: (
        getattr(choice, "path", "") == "one launch"
        or (isinstance(choice, tuning.ProjectionTile) and choice != tuning.SEPARATE_PRODUCTS)
    ),
    "flash attention": lambda choice: getattr(choice, "uses_flash", False),
    "decoding in registers": lambda choice: getattr(choice, "in_registers", False),
    "dependent launch": lambda choice: getattr(choice, "is_chained", False),
}


@contextmanager
def forcing(*names, card=HOPPER):
    """Takes the first choice that uses the most of these candidates. Each must have been used."""
    if not names:
        yield
        return
    if folder := os.environ.get("DEFER_CANDIDATES_TO"):
        # A fault on a card fails every later test of its process, so `make gpu-check` runs each
        # candidate's tests apart.
        with Path(folder, " and ".join(sorted(names))).open("a") as tests:
            print(os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0], file=tests)
        pytest.skip("it runs later, in another process")
    used, card = set(), current_card() if torch.cuda.is_initialized() else card

    def uses(choice):
        return {name for name in names if CANDIDATES[name](choice)}

    def choose(key, choices):
        best = max(choices, key=lambda choice: len(uses(choice)))
        used.update(uses(best))
        return best

    with patch.object(tuning, "choose", choose), patch.object(tuning, "current_card", lambda: card):
        yield
    if used != set(names) and card.architecture != HOPPER.architecture:
        pytest.skip(f"this card is not offered {set(names) - used}")
    assert used == set(names)
