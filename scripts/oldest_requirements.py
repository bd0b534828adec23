"""Prints a pin of each named package at the lowest version that pyproject.toml allows."""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def main(names: list[str]) -> None:
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    texts = project["project"]["dependencies"] + project["project"]["optional-dependencies"]["dev"]
    allowed = {each.name: each.specifier for each in map(Requirement, texts)}
    for name in names:
        (lowest,) = (each.version for each in allowed[name] if each.operator == ">=")
        print(f"{name}=={lowest}")


if __name__ == "__main__":
    main(sys.argv[1:])
