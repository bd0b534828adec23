"""Keeps the tables complete that a part checks against the engine when it starts."""

import ast
import re
from enum import Enum
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from ctx2lora import integrations
from ctx2lora.integrations.activation import PARTS
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.lora.slot_table import SlotArgs, SlotTable

ROOT = Path(integrations.__file__).parent
ENGINES = ["vllm", "sglang"]
# The attributes of everything else that a part handles.
NOT_THE_ENGINES = {
    *(
        name
        for kind in (torch.Tensor, np.ndarray, Segments, SlotArgs, SlotTable)
        for name in dir(kind)
    ),
    *(name for kind in (str, list, dict) for name in dir(kind)),
    *vars(Enum).keys() & {"name", "value"},
    "__name__",
} - {"__init__"}
# We define these ourselves, and no engine does. A method of ours is checked as an override.
OURS = {
    *("args", "tokens", "logits", "slot_ranks", "pairs"),
    *("_activation", "slot_table", "setter"),
}


def sources_of(engine, part):
    """The part's module, and the engine's helper modules that it imports."""
    tree = ast.parse((ROOT / engine / f"{part}.py").read_text())
    package = f"ctx2lora.integrations.{engine}."
    modules = [node.module for node in tree.body if isinstance(node, ast.ImportFrom)]
    helpers = [name.removeprefix(package) for name in modules if name.startswith(package)]
    return [tree, *(ast.parse((ROOT / engine / f"{name}.py").read_text()) for name in helpers)]


def declared_by(engine, trees):
    """For each name in the tables that the part checks, the parameters, or None for no call."""
    uses, declared = import_module(f"ctx2lora.integrations.{engine}.uses"), {}
    checks = [
        node
        for node in ast.walk(trees[0])
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "check_uses"
    ]
    for table in re.findall(r"uses\.(\w+)", " ".join(map(ast.unparse, checks))):
        for entry in (entry for entries in getattr(uses, table).values() for entry in entries):
            name, *parameters = re.findall(r"\w+", entry)
            declared[name] = parameters if entry.endswith(")") else None
    return declared


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def undeclared(engine, trees, declared):
    """Yields each use of what may be the engine's that the start-up check would not see."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    from_the_engine, from_elsewhere = set(), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                is_engines = getattr(node, "module", alias.name).startswith(engine)
                (from_the_engine if is_engines else from_elsewhere).add(alias.asname or alias.name)
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    members = [each for kind in classes for each in kind.body]
    methods = {each.name for each in members if isinstance(each, ast.FunctionDef)}

    def is_engines(node):
        if isinstance(node, ast.Name):
            return node.id in from_the_engine
        if not isinstance(node, ast.Attribute) or root_of(node) in from_elsewhere:
            return False
        is_inherited = ast.unparse(node.value) == "super()"
        return is_inherited or node.attr not in NOT_THE_ENGINES | OURS | methods

    for member in members:  # a class attribute is a setting that the engine must still read
        if isinstance(member, ast.Assign) and member.targets[0].id not in declared:
            yield member.targets[0].id
    for node in nodes:
        match node:
            case ast.Attribute(attr=name) if is_engines(node) and name not in declared:
                yield name
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                if name not in OURS and name not in declared:
                    yield name
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name) as callee, args, keywords):
                parameters = declared.get(name)
                if is_engines(callee) and (
                    parameters is None
                    or len(args) + len(keywords) > len(parameters)
                    or any(each.arg not in parameters for each in keywords)
                ):
                    yield f"{name}()"


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_part_checks_every_name_that_it_uses(engine, part):
    trees = sources_of(engine, part)
    assert set(undeclared(engine, trees, declared_by(engine, trees))) == set()


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("self._update_base_metadata(a, b)", {"_update_base_metadata", "_update_base_metadata()"}),
        ("config.parallel.use_batches", {"parallel", "use_batches"}),
        ("getattr(config, 'use_batches', False)", {"use_batches"}),
        ("manager.get_adapter(1, True)", {"get_adapter()"}),
        ("manager.get_adapter(name=1)", {"get_adapter()"}),
        ("super().add_shrink", {"add_shrink"}),
        ("from vllm.distributed import get_group\nget_group()", {"get_group()"}),
        ("class Ours(Theirs):\n    is_fast = True", {"is_fast"}),
        ("manager.get_adapter(1).rank + x.flatten().shape[0]", set()),
    ],
)
def test_a_new_use_is_noticed(code, found):
    trees = sources_of("vllm", "lora")
    assert set(undeclared("vllm", [*trees, ast.parse(code)], declared_by("vllm", trees))) == found
