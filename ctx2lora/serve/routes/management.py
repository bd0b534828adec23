"""Adding and removing adapters while the server runs."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ctx2lora.adapters.directory import AdapterDirectory, FolderState
from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.serve.api.protocol import ApiError, LoadAdapter, PostDocument, UnloadAdapter
from ctx2lora.serve.service import Service


class Management:
    def __init__(self, service: Service, root: Path | None, hyper: Hypernetwork | None) -> None:
        self._service, self._runtime, self._hyper = service, service.model.runtime, hyper
        self._root = None if root is None else AdapterDirectory(root)
        self._catalog = service.catalog
        self._arriving: set[str] = set()
        # One load at a time, and never on the threads that read prompts.
        self._loader = ThreadPoolExecutor(1, "ctx2lora loader")

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    async def load(self, body: LoadAdapter) -> str:
        state = self._below_root(body.lora_path)
        with self._adding(body.lora_name, body.load_inplace, "lora_name"):
            await asyncio.wrap_future(self._loader.submit(self._load, state, body))
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    async def unload(self, body: UnloadAdapter) -> str:
        if self._root is None and self._hyper is None:
            raise _switched_off("--adapter-root")
        await asyncio.wrap_future(self._loader.submit(self._catalog.remove, body.lora_name))
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."

    async def internalize(self, body: PostDocument) -> dict[str, Any]:
        if (hyper := self._hyper) is None:
            raise _switched_off("--hypernetwork")

        read = partial(hyper.adapter_with_notes, body.text)
        is_kept = self._catalog.directory is not None
        with self._adding(body.name, body.load_inplace, "name"):
            if is_kept:
                self._catalog.check_can_keep(body.name)
            adapter, notes = await asyncio.wrap_future(self._service.engine.between_steps(read))
            store = self._catalog.keep if is_kept else partial(self._runtime.load, wait=False)
            await asyncio.wrap_future(self._loader.submit(store, adapter, body.name))
        rank = adapter.config.fields["r"]
        return {"id": body.name, "object": "model", "rank": rank, "warnings": notes}

    def _load(self, state: FolderState, body: LoadAdapter) -> None:
        """It never waits for room: an adapter that finds none is read again on first use."""
        with prefixed(f"cannot load the adapter {body.lora_name!r}"):
            state.require_sizes(self._catalog.max_weights_bytes)
            registration = self._runtime.stored(state.folder)
            self._service.processors.rule_book.rules_for(registration.origin.text_files())
            fitted = registration.origin.read()
            if not state.has_same_files(self._below_root(body.lora_path)):
                raise Ctx2LoraError("its files changed while they were being read")
            self._runtime.pool.put(body.lora_name, registration, fitted, wait=False)

    def _below_root(self, path: str) -> FolderState:
        """Every bad path gets the same error, so that it tells nothing about other folders."""
        if self._root is None:
            raise _switched_off("--adapter-root")
        if (state := self._root.below(path)) is not None:
            return state
        message = (
            "lora_path, taken from the adapter root, is not a folder below it, or has links that "
            "leave it"
        )
        raise ApiError(400, message, "lora_path")

    @contextmanager
    def _adding(self, name: str, may_replace: bool, param: str) -> Iterator[None]:
        if name in (self._catalog.base_name, BASE_NAME):
            raise ApiError(400, f"{name!r} is the base model's name", param)
        if name in self._arriving:
            raise ApiError(409, f"the adapter {name!r} is being loaded", param)
        if self._catalog.has(name) and not may_replace:
            raise ApiError(
                400, f"the adapter {name!r} exists; set load_inplace to replace it", param
            )
        with self._service.limiter.one((name,)):
            self._arriving.add(name)
            try:
                yield
            except Ctx2LoraError as error:
                raise ApiError(400, str(error)) from None
            finally:
                self._arriving.remove(name)


def _switched_off(option: str) -> ApiError:
    return ApiError(403, f"this route is off; start the server with {option}")
