import os
import sys

import pytest
import torch

# Triton reads this when a kernel is defined, so it comes before any import of ours.
if os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1") == "1":
    try:
        import interpreter
    except ModuleNotFoundError:
        pass
    else:
        interpreter.install()


@pytest.fixture(autouse=True)
def _without_the_card_check(request, monkeypatch):
    """In the interpreter it takes seconds for each runner, so only tests with the mark get it."""
    runner = sys.modules.get("ctx2lora.runner.runner")
    if runner and not request.node.get_closest_marker("card_check"):
        monkeypatch.setattr(runner.Runner, "check_on_card", lambda *_: None)


@pytest.fixture(autouse=True)
def _seeded():
    """A rare draw, such as a sum that cancels, would fail a test that cannot then be repeated."""
    torch.default_generator.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption(
        "--shard", default="0/1", help="I/N runs every N-th test, starting at the I-th"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--shard").split("/"))
    items[:] = items[index::count]
