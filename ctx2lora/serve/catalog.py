"""The names that a request can ask for: those that were loaded, and the adapter folder's."""

import shutil
import threading
import time
from pathlib import Path

from ctx2lora.adapters.adapter import Adapter
from ctx2lora.adapters.directory import AdapterDirectory, Look, is_folder_name
from ctx2lora.adapters.mixture import Mixture, Name, mixture_of
from ctx2lora.adapters.pool import Registration
from ctx2lora.adapters.sources import CONFIG_FILE
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.io.writing import adding_to
from ctx2lora.model.runtime import LoraRuntime
from ctx2lora.serve.protocol import ApiError, Model, no_such_model

# A folder that changed more recently may be in the middle of a copy.
QUIET_SECONDS, LOOKS = 0.5, 5
_DOCUMENT_MARK = ".ctx2lora-document"  # in the only folders that we replace or delete


class Catalog:
    """Any thread may call it. It reads the disk, and `resolve` may wait."""

    def __init__(self, runtime: LoraRuntime, base_name: str, folder: Path | None) -> None:
        self._runtime, self._pool, self.base_name = runtime, runtime.pool, base_name
        self.directory = None if folder is None else AdapterDirectory(folder)
        self._followed: dict[str, tuple[Look, Registration]] = {}
        self._lock, self._writing = threading.Lock(), threading.Lock()

    def names(self) -> list[str]:
        loaded = (name for name in self._pool.names if self.is_loaded(name))
        stored = self.directory.names() if self.directory else ()
        return list(dict.fromkeys([self.base_name, *loaded, *stored]))

    def has(self, name: str) -> bool:
        return name == self.base_name or self.is_loaded(name) or self._look(name) is not None

    def is_loaded(self, name: str) -> bool:
        """By an option or a route, which hides a folder of that name."""
        with self._lock:
            _, followed = self._followed.get(name, (None, None))
            return self._pool.get(name) not in (None, followed)

    def resolve(self, model: Model | None) -> Name | None:
        """What the pool calls it, up to date with the folder. None is the base model."""
        if model is None or model in (self.base_name, BASE_NAME):
            return None
        try:
            name = model if isinstance(model, str) else mixture_of(model)
            for part in _parts_of(name):
                if not self.is_loaded(part):
                    self._follow(part)
        except Ctx2LoraError as error:
            raise ApiError(400, str(error), "model") from None
        return name

    def has_changed(self, name: Name) -> bool:
        """Since `resolve`."""
        looks = ((part, self._look(part)) for part in _parts_of(name) if not self.is_loaded(part))
        return any(look is None or not self._is_current(part, look) for part, look in looks)

    def check_can_keep(self, name: str) -> None:
        assert self.directory is not None
        if not is_folder_name(name) or len(name.encode()) > 255:
            raise ApiError(400, f"{name!r} cannot name a folder; set keep to false", "name")
        if (self.directory.root / name).exists() and not self._is_document(name):
            raise ApiError(400, f"the folder {name!r} was not made from a document", "name")

    def keep(self, adapter: Adapter, name: str) -> None:
        assert self.directory is not None
        if (size := self._runtime.bytes_for(adapter)) > (self._pool.budget_bytes or size):
            raise Ctx2LoraError(f"the adapter's {size:,} bytes do not fit; raise --pool-mb")
        with self._writing, adding_to(self.directory.root / name, CONFIG_FILE) as new:
            adapter.save(new)
            (new / _DOCUMENT_MARK).touch()
        self._register(name, self._look(name), over_a_loaded_one=True)

    def remove(self, name: str) -> None:
        if self.is_loaded(name):
            self._pool.delete(name)
        elif self.directory and self._is_document(name):
            shutil.rmtree(self.directory.root / name)
            self._register(name, None)
        elif self._look(name):
            raise ApiError(400, f"{name!r} is served for as long as its folder exists", "lora_name")
        else:
            raise no_such_model(name, "lora_name")

    def _look(self, name: str) -> Look | None:
        return self.directory.look(name) if self.directory else None

    def _is_document(self, name: str) -> bool:
        if self.directory is None or not is_folder_name(name):
            return False
        folder = self.directory.root / name
        return self.directory.below(name) == folder and (folder / _DOCUMENT_MARK).exists()

    def _follow(self, name: str) -> None:
        if (look := self._look(name)) is None:
            with self._writing:  # we may be replacing it ourselves
                look = self._look(name)
        for _ in range(LOOKS):
            if look is None or self._is_current(name, look):
                break
            # The folder's clock may be ahead of ours.
            time.sleep(min(max(look.last_change + QUIET_SECONDS - time.time(), 0), QUIET_SECONDS))
            before, look = look, self._look(name)
            if look == before:
                break
        else:
            raise being_written(name)
        self._register(name, look)
        if look is None:
            raise no_such_model(name)

    def _is_current(self, name: str, look: Look) -> bool:
        seen, registration = self._followed.get(name, (None, None))
        return seen is not None and seen[:2] == look[:2] and self._pool.get(name) is registration

    def _register(self, name: str, look: Look | None, over_a_loaded_one: bool = False) -> None:
        with self._lock:
            if look is not None and self._is_current(name, look):
                return
            _, followed = self._followed.pop(name, (None, None))
            if (present := self._pool.get(name)) not in (None, followed) and not over_a_loaded_one:
                return
            try:
                if look is not None:
                    self._runtime.register(look.folder, name, follows_its_files=True)
                    self._followed[name] = look, self._pool.find(name)
            finally:
                if present is not None and self._pool.get(name) is present:  # it is gone or broken
                    self._pool.delete(name)


def being_written(name: str) -> ApiError:
    return ApiError(503, f"the adapter {name!r} is being written; try again", "model")


def _parts_of(name: Name) -> list[str]:
    return list(dict(name)) if isinstance(name, Mixture) else [name]
