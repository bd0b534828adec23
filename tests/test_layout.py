"""What the check of imports in `make lint` cannot see."""

import ast
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "benchmarks", ROOT / "kernels", ROOT / "scripts"]
PACKAGES += [path.parent for path in ROOT.glob("ctx2lora/*/__init__.py")]
# Our classes have some of these too.
OTHERS = {*vars(torch.nn.Module()), *dir(torch.nn.Module), *dir(NamedTuple("Record", []))}
OTHERS |= {"_experts_implementation"}


def underscore_names(package):
    """Those that it defines, and those that it reads from something other than `self`."""
    defined, used = set(), set()
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    defined.add(name)
                case ast.Attribute(ast.Name("self"), name):
                    defined.add(name)
                case ast.Attribute(_, name) | ast.alias(name):
                    used.add(name)
    return defined, {name for name in used if name[0] == "_" and name[-2:] != "__"}


def test_no_package_uses_the_underscore_names_of_another():
    names = {package.name: underscore_names(package) for package in PACKAGES}
    ours = set().union(*(defined for defined, _ in names.values())) - OTHERS
    borrowed = {package: used & ours - defined for package, (defined, used) in names.items()}
    assert {package: each for package, each in borrowed.items() if each} == {}
