"""Lets SGLang's real modules import on a CPU, with empty stand-ins for torchvision."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

from transformers.utils import is_torchvision_available

ABSENT = {"torchvision"}


class StandIns(MetaPathFinder, Loader):
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(name=f"{module.__name__}.{name}")

        module.__getattr__ = attribute


assert not is_torchvision_available()  # which transformers remembers
sys.meta_path.append(StandIns())
