"""A program written against a release keeps working: things may be added, and nothing changed."""

import re
import tomllib
from pathlib import Path

import pytest
import surface

ROOT = Path(__file__).parents[2]
# One run answers for every release.
on_the_oldest_files = pytest.mark.parametrize("released", ["0.1.0"], indirect=True)


def breaks(old, new):
    """Why a call with the `old` parameters could fail or differ under the `new`."""
    gone = [each for each in old if each not in new]
    required = [each for each in new if each not in old and "=" not in each and "VAR_" not in each]
    before, after = ([each for each in both if "POSITIONAL" in each] for both in (old, new))
    return gone + required + ([] if after[: len(before)] == before else ["the order"])


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (["POSITIONAL a", "POSITIONAL b=1", "POSITIONAL c=0", "KEYWORD_ONLY d=2"], False),
        (["POSITIONAL a", "POSITIONAL c=0", "POSITIONAL b=1"], True),
        (["POSITIONAL a", "POSITIONAL b=2"], True),
        (["POSITIONAL a", "POSITIONAL b=1", "KEYWORD_ONLY d"], True),
    ],
)
def test_what_counts_as_a_break(new, is_broken):
    assert bool(breaks(["POSITIONAL a", "POSITIONAL b=1"], new)) == is_broken


@pytest.mark.parametrize(
    ("part", "describe"), [("python", surface.python_names), ("commands", surface.command_flags)]
)
def test_names_and_parameters(released, part, describe):
    now = describe()
    assert released[part].keys() <= now.keys()
    found = {name: breaks(old or [], now[name] or []) for name, old in released[part].items()}
    assert {name: causes for name, causes in found.items() if causes} == {}


@pytest.mark.slow
@on_the_oldest_files
def test_json_keys(released, surfaces):
    now = {command: set(surface.json_keys(command)) for command in surface.JSON_COMMANDS}
    missing = [(c, set(keys) - now[c]) for old in surfaces for c, keys in old["json"].items()]
    assert [each for each in missing if each[1]] == []


@on_the_oldest_files
def test_routes_and_metrics(released, surfaces):
    now = {name: set(parts) for name, parts in surface.routes().items()}
    missing = [(n, set(parts) - now[n]) for old in surfaces for n, parts in old["routes"].items()]
    assert [each for each in missing if each[1]] == []


def test_targets_extras_variables_and_paths():
    makefile = (ROOT / "Makefile").read_text()
    targets = {"build", "demo", "test", "test-gpu-code", "gpu-check", "lint", "format", "clean"}
    assert targets | {"PYTHON", "VENV"} <= set(re.findall(r"^([\w-]+)(?::| \?=)", makefile, re.M))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {"serve", "dev", "llama-cpp"} <= project["optional-dependencies"].keys()
    assert all(
        f'environ.get("{name}")' in (ROOT / "setup.py").read_text()
        for name in ("CTX2LORA_BUILD_CUDA", "TORCH_CUDA_ARCH_LIST")
    )
    paths = [f"ctx2lora/demo_adapters/{name}" for name in ("pirate", "json", "verse")]
    paths += [f"benchmarks/data/granite-{name}.tar.gz" for name in ("train", "test")]
    paths += [f"scripts/{name}.py" for name in ("write_needles", "train_demo_adapters")]
    assert [p for p in [*paths, "ctx2lora/demo_hypernetwork"] if not (ROOT / p).exists()] == []
