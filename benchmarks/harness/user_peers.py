"""Loading the kernels that `--peer` names."""

import importlib.util
import os
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from itertools import count
from pathlib import Path
from types import ModuleType

from ctx2lora.bench.harness.user_checks import Kernel
from ctx2lora.errors import Ctx2LoraError, first_line, prefixed
from ctx2lora.io.files import user_path

_FORMS = "FILE.py:FUNCTION or PACKAGE.MODULE:FUNCTION"
_MODULE_NAME = re.compile(r"\w+(\.\w+)*")
_numbers = count()


def load_peers(specifications: Sequence[str]) -> dict[str, Kernel]:
    """Returns the kernels by name. A name includes the folder only where two would clash."""
    kernels, import_file = {}, cache(partial(_imported, helpers=[]))
    for specification in specifications:
        file, _, name = specification.rpartition(":")
        if not file or not name.isidentifier():
            raise Ctx2LoraError(f"--peer takes {_FORMS}, not {specification!r}")
        with prefixed(file):
            path = user_path(file)
            is_file = path.is_file() or not _MODULE_NAME.fullmatch(file) or file.endswith(".py")
            module = import_file(path.resolve()) if is_file else _imported_by_name(file)
            kernel = getattr(module, name, None)
            if not callable(kernel):
                raise Ctx2LoraError(f"it has no function {name}")
        kernels[specification] = kernel
    short = {each: Path(each).name for each in kernels}
    uses = Counter(short.values())
    return {short[each] if uses[short[each]] == 1 else each: kernels[each] for each in kernels}


def _imported(path: Path, helpers: list[str]) -> ModuleType:
    """Imports a file so that it finds the modules beside it.

    `helpers` names those beside the previous file, which are forgotten first.
    """
    if not path.is_file():
        raise Ctx2LoraError("there is no such file")
    loader = SourceFileLoader(f"ctx2lora_peer_{next(_numbers)}", str(path))
    specification = importlib.util.spec_from_loader(loader.name, loader)
    assert specification is not None
    sys.modules[loader.name] = module = importlib.util.module_from_spec(specification)
    for name in [name for name in sys.modules if name.partition(".")[0] in helpers]:
        del sys.modules[name]
    sys.path.insert(0, folder := str(path.parent))
    beside = [each.name for each in pkgutil.iter_modules([folder])]
    helpers[:] = [name for name in beside if name not in sys.modules]
    try:
        with _reporting_errors():
            loader.exec_module(module)
    finally:  # from now on, they must not hide an installed package
        sys.path.remove(folder)
        sys.path.append(folder)
    return module


def _imported_by_name(name: str) -> ModuleType:
    """Imports a module that is installed, or else that lies in the working folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with _reporting_errors():
        return importlib.import_module(name)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Ctx2LoraError(f"importing it raised {cause}") from error
