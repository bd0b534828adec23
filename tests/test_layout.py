"""The rules of the layout that the check of imports in `make lint` cannot see."""

import ast
import pkgutil
import re
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

ROOT = Path(__file__).parents[1]
SOURCE_ROOTS = ("benchmarks", "csrc", "ctx2lora", "examples", "kernels", "scripts", "tests")
SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".inc", ".cu", ".cuh")
MAX_FILES = 20
# Each module at the top of ctx2lora, such as wrapper.py, counts as a package.
PACKAGES = [ROOT / name for name in ("benchmarks", "examples", "kernels", "scripts")]
PACKAGES += [path.parent for path in ROOT.glob("ctx2lora/*/__init__.py")]
PACKAGES += ROOT.glob("ctx2lora/*.py")
# These are PyTorch's, Python's and transformers', though our classes have some of them too.
OTHERS = {*vars(torch.nn.Module()), *dir(torch.nn.Module), *dir(NamedTuple("Record", []))}
OTHERS |= {"_experts_implementation"}


def underscore_names(package):
    """The names that a package defines, and the private ones that it reads from other objects."""
    defined, used = set(), set()
    for file in package.rglob("*.py") if package.is_dir() else [package]:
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
    names = {package: underscore_names(package) for package in PACKAGES}
    ours = set().union(*(defined for defined, _ in names.values())) - OTHERS
    borrowed = {package: used & ours - defined for package, (defined, used) in names.items()}
    assert {package: each for package, each in borrowed.items() if each} == {}


@pytest.mark.parametrize("root", SOURCE_ROOTS)
def test_no_folder_holds_too_many_source_files(root):
    files = (path for path in (ROOT / root).rglob("*") if path.suffix in SOURCE_SUFFIXES)
    counts = Counter(path.parent for path in files)
    assert counts
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}


@pytest.mark.parametrize("name", ["ctx2lora", "ctx2lora.placement", "ctx2lora_kernels"])
def test_no_module_shadows_a_public_function(name):
    """Importing such a module would replace the package's attribute of that name."""
    package = import_module(name)
    modules = {each.name for each in pkgutil.iter_modules(package.__path__)}
    assert modules & set(package.__all__) <= {"placement"}  # which is public as a module


def test_ctx2lora_takes_from_each_folder_of_kernels_only_what_it_exports():
    """Modules that need triton are the exception, since they are imported only when used."""
    deep_import = re.compile(r"from (ctx2lora_kernels\.\w+\.(?!triton_|gpu\b|padded\b)\w+) import")
    files = (ROOT / "ctx2lora").rglob("*.py")
    assert [name for file in files for name in deep_import.findall(file.read_text())] == []
