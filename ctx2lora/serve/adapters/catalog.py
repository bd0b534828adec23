"""The names that a request can ask for: those that were loaded, and the adapter folder's."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from ctx2lora.adapters.adapter import Adapter
from ctx2lora.adapters.directory import AdapterDirectory, FolderState, is_folder_name
from ctx2lora.adapters.mixture import Name, checked_mixture
from ctx2lora.adapters.pool import Registration
from ctx2lora.engine.text.fair_share import FairSemaphore, adapters_in
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.model.runtime import LoraRuntime
from ctx2lora.serve.adapters import document_folders
from ctx2lora.serve.api.protocol import ApiError, Model, no_such_model

# A folder that changed more recently may be in the middle of a copy.
QUIET_SECONDS, LOOKS = 0.5, 5
_NOT_OURS = "is a folder of --adapter-dir that the server did not write, or that has changed"


@dataclass
class _Version:
    """The state of a folder that the pool knows."""

    state: FolderState
    is_outdated: bool = False  # the folder has changed since, and has not come to rest


class Catalog:
    """Keeps the pool in step with the adapter folder.

    Any thread may call it. It reads the disk, and `resolve` may wait.
    """

    def __init__(self, runtime: LoraRuntime, base_name: str, folder: Path | None) -> None:
        self._runtime, self._pool, self.base_name = runtime, runtime.pool, base_name
        self.directory = None if folder is None else AdapterDirectory(folder)
        self._versions = WeakKeyDictionary[Registration, _Version]()
        self._changing, self._writing = threading.Lock(), threading.Lock()
        self._updates = FairSemaphore(total=1, each=1)
        # A file may be in a wider dtype than the pool, and hold copies of both token tables.
        budget, table = self._pool.budget_bytes, runtime.model.get_input_embeddings().weight
        self.max_weights_bytes = budget and 4 * budget + 8 * table.numel()

    def names(self) -> list[str]:
        loaded = (name for name in self._pool.names if self.is_loaded(name))
        stored = self.directory.names() if self.directory else ()
        return list(dict.fromkeys([self.base_name, *loaded, *stored]))

    def has(self, name: str) -> bool:
        return name == self.base_name or self.is_loaded(name) or self._is_stored(name)

    def is_loaded(self, name: str) -> bool:
        """Whether an option or a route loaded this name, which then hides a folder of that name."""
        registration = self._pool.get(name)
        return registration is not None and registration not in self._versions

    def resolve(self, model: Model | None) -> Name | None:
        """Registers the current files of a model, and returns its name in the pool, or None."""
        if model is None or model in (self.base_name, BASE_NAME):
            return None
        name = model if isinstance(model, str) else checked_mixture(model)
        for part in adapters_in(name):
            if not self.is_loaded(part):
                self._follow(part)
        return name

    def has_changed(self, name: Name) -> bool:
        """Whether an adapter's folder has changed since `resolve`."""
        return not all(
            self.is_loaded(part) or self._is_current(part, self._look(part))
            for part in adapters_in(name)
        )

    def check_can_keep(self, name: str) -> None:
        assert self.directory is not None
        if not is_folder_name(name) or len(name.encode()) > 255:
            raise ApiError(
                400,
                f"{name!r} cannot name a folder; choose a printable name of up to 255 bytes, "
                "with no slash and no dot at its start",
                "name",
            )
        if not document_folders.may_write(self.directory.root / name):
            raise ApiError(400, f"{name!r} {_NOT_OURS}; choose another name", "name")

    def keep(self, adapter: Adapter, name: str) -> None:
        """Writes a document's adapter into the adapter folder, and serves it from there."""
        assert self.directory is not None
        if (size := self._runtime.bytes_for(adapter)) > (self._pool.budget_bytes or size):
            raise Ctx2LoraError(f"the adapter's {size:,} bytes do not fit; raise --pool-mb")
        with self._writing:
            self.check_can_keep(name)  # again, since the document took a while
            document_folders.write(adapter, self.directory.root / name)
            state = self._look(name)
        if state is None or not self._register(name, state, over_a_loaded_one=True):
            raise being_written(name)

    def remove(self, name: str) -> None:
        if self.is_loaded(name):
            self._pool.delete(name)
        elif self.directory is None or not self._is_stored(name):
            raise no_such_model(name, "lora_name")
        elif document_folders.delete(self.directory.root / name):
            self._drop(name)
        else:
            message = f"{name!r} {_NOT_OURS}; to unload it, delete the folder"
            raise ApiError(400, message, "lora_name")

    def _look(self, name: str) -> FolderState | None:
        return self.directory.look(name) if self.directory else None

    def _is_stored(self, name: str) -> bool:
        return self.directory is not None and self.directory.has(name)

    def _version(self, name: str) -> _Version | None:
        registration = self._pool.get(name)
        return None if registration is None else self._versions.get(registration)

    def _held_version(self, name: str) -> _Version | None:
        """The version, if its weights are in the pool and so outlive any change to its files."""
        registration = self._pool.get(name)
        return self._versions.get(registration) if registration and registration.resident else None

    def _is_current(self, name: str, state: FolderState | None) -> bool:
        version = self._version(name)
        return version is not None and version.state.has_same_files(state)

    def _follow(self, name: str) -> None:
        """Brings the pool up to date with the folder, once that is at rest."""
        if (state := self._look(name)) is None or not state.is_whole:
            with self._writing:  # we may be replacing it ourselves
                state = self._look(name)
        held = self._held_version(name)
        # In a training that never pauses, only the first requests wait for the full time.
        for _ in range(1 if held and held.is_outdated else LOOKS):
            if self._is_current(name, state):
                return
            if state is None or not (state.is_whole or held):
                break
            # The folder's clock may be ahead of ours.
            time.sleep(min(max(state.last_change + QUIET_SECONDS - time.time(), 0), QUIET_SECONDS))
            before, state = state, self._look(name)
            if state != before:
                continue
            if state is None or not state.is_whole:
                break
            if self._update(name, state):
                return
        else:
            if (held := self._held_version(name)) is None:
                raise being_written(name)
            held.is_outdated = True
            return
        self._drop(name)
        raise no_such_model(name)

    def _update(self, name: str, state: FolderState) -> bool:
        """Returns False, and keeps the previous version, if the folder changed during the read."""
        try:
            if self._held_version(name) is None:
                return self._register(name, state)
            with self._updates.acquire(name):
                return self._register(name, state, reads_weights=True)
        except Ctx2LoraError:
            if not state.has_same_files(self._look(name)):
                return False
            self._drop(name)
            raise

    def _register(
        self,
        name: str,
        state: FolderState,
        *,
        reads_weights: bool = False,
        over_a_loaded_one: bool = False,
    ) -> bool:
        """Gives the folder to the pool. Returns False if its files changed while they were read."""
        if self._is_current(name, state):
            return True
        with prefixed(f"cannot load the adapter {name!r}"):
            state.require_sizes(self.max_weights_bytes)
            registration = self._runtime.stored(state.folder, is_dispensable=True)
            registration.origin.text_files()
            fitted = registration.origin.read() if reads_weights else None
            # A file may have become a link meanwhile, and then we must not show what we read.
            if not state.has_same_files(self._look(name)):
                return False
            with self._changing:
                is_hidden = self.is_loaded(name) and not over_a_loaded_one
                if is_hidden or self._is_current(name, state):
                    return True
                self._versions[registration] = _Version(state)
                if fitted is None:
                    self._pool.register(name, registration)
                else:
                    self._pool.put(name, registration, fitted, wait=False)
        return True

    def _drop(self, name: str) -> None:
        """Forgets the adapter of a folder that is gone or broken."""
        if self._version(name) is not None:  # so that an unknown name never waits for the lock
            with self._changing:
                if self._version(name) is not None:
                    self._pool.delete(name)


def being_written(name: str) -> ApiError:
    return ApiError(503, f"the adapter {name!r} is being written; try again", "model")
