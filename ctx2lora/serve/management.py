"""Adding and removing adapters while the server runs."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ctx2lora.adapters.adapter import Adapter, contents_of
from ctx2lora.adapters.directory import AdapterDirectory
from ctx2lora.adapters.text_files import read_text_files
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.hypernet.hypernetwork import Hypernetwork, adapter_with_notes
from ctx2lora.io.locations import Location
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.model.wrapper import runtime_of
from ctx2lora.serve.protocol import ApiError, LoadAdapter, PostDocument, UnloadAdapter
from ctx2lora.serve.service import Service


class Management:
    def __init__(self, service: Service, root: Path | None, hyper: Hypernetwork | None) -> None:
        self._service, self._model, self._hyper = service, service.model, hyper
        self._root = None if root is None else AdapterDirectory(root)
        self._catalog = service.catalog
        self._arriving: set[str] = set()
        # One load at a time, and never on the threads that read prompts.
        self._loader = ThreadPoolExecutor(1, "ctx2lora loader")
        # A document's adapter that is not kept lies in a folder too, so that it can be evicted.
        self._documents: dict[str, TemporaryDirectory[str]] = {}

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)
        for name in list(self._documents):
            self._forget_document(name)

    async def load(self, body: LoadAdapter) -> str:
        folder = self._below_root(body.lora_path)
        with self._adding(body.lora_name, body.load_inplace, "lora_name"):
            await asyncio.wrap_future(self._loader.submit(self._load, folder, body.lora_name))
            self._forget_document(body.lora_name)
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    async def unload(self, body: UnloadAdapter) -> str:
        if self._root is None and self._hyper is None:
            raise _switched_off("--adapter-root")
        await asyncio.wrap_future(self._loader.submit(self._catalog.remove, body.lora_name))
        self._forget_document(body.lora_name)
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."

    async def internalize(self, body: PostDocument) -> dict[str, Any]:
        if (hyper := self._hyper) is None:
            raise _switched_off("--hypernetwork")

        read = partial(adapter_with_notes, hyper, body.text)
        is_kept = self._catalog.directory is not None
        with self._adding(body.name, body.load_inplace, "name"):
            if is_kept:
                self._catalog.check_can_keep(body.name)
            adapter, notes = await asyncio.wrap_future(self._service.engine.between_steps(read))
            store = self._catalog.keep if is_kept else self._hold
            folder = await asyncio.wrap_future(self._loader.submit(store, adapter, body.name))
            self._forget_document(body.name)
            if folder is not None:
                self._documents[body.name] = folder
        rank = contents_of(adapter).config.fields["r"]
        return {"id": body.name, "object": "model", "rank": rank, "warnings": notes}

    def _load(self, folder: Path, name: str) -> None:
        """It never waits for room: an adapter that finds none is read again on first use."""
        with prefixed(f"cannot load the adapter {name!r}"):
            self._service.inputs.rule_book.rules_for(read_text_files(Location(folder)))
        runtime_of(self._model).load(folder, name, wait=False)

    def _hold(self, adapter: Adapter, name: str) -> "TemporaryDirectory[str]":
        """If this fails, the folder goes with its object."""
        folder = TemporaryDirectory(prefix="ctx2lora-document-")
        adapter.save(folder.name)
        self._load(Path(folder.name), name)
        return folder

    def _forget_document(self, name: str) -> None:
        if (folder := self._documents.pop(name, None)) is not None:
            folder.cleanup()

    def _below_root(self, path: str) -> Path:
        """One answer for all that is not there, so that it tells nothing about other folders."""
        if self._root is None:
            raise _switched_off("--adapter-root")
        if (folder := self._root.below(path)) is not None:
            return folder
        raise ApiError(400, "lora_path is not a folder below the adapter root", "lora_path")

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
        with self._service.places.one():
            self._arriving.add(name)
            try:
                yield
            except Ctx2LoraError as error:
                raise ApiError(400, str(error)) from None
            finally:
                self._arriving.remove(name)


def _switched_off(option: str) -> ApiError:
    return ApiError(403, f"this route is off; start the server with {option}")
