"""Starting the server, and stopping it once its requests are done."""

import asyncio
import signal
import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import uvicorn

from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork
from ctx2lora.engine.memory import GPU_POOL_FRACTION, default_batch, free_bytes
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.serve.api.protocol import ApiError, CompletionBody
from ctx2lora.serve.drain import Drain
from ctx2lora.serve.log import RequestLog
from ctx2lora.serve.routes.app import make_app
from ctx2lora.serve.routes.management import Management
from ctx2lora.serve.service import Service
from ctx2lora.serve.settings import Access, Limits
from ctx2lora.wrapper import MultiLoraModel

FAREWELL_SECONDS = 5  # after the drain, to end the step in hand and tell the clients


class _DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, drain: Drain) -> None:
        super().__init__(config)
        self._drain = drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._drain.begin()
        await super().shutdown(sockets)


def bind(host: str, port: int) -> socket.socket:
    """Call this before loading the model, so that a port in use shows at once."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    with _at_address(listener, host, port):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    return listener


@contextmanager
def _at_address(listener: socket.socket, host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        listener.close()
        raise Ctx2LoraError(f"cannot listen on {host}, port {port}: {error.strerror}") from error


def for_device(limits: Limits, model: Any, unset: Collection[str]) -> Limits:
    """The usual limits suit a CPU. On a GPU, the options that are `unset` follow its memory."""
    if model.device.type != "cuda":
        return limits
    batch_size, batch_tokens = default_batch(model.device)
    pool_mb = max(int(GPU_POOL_FRACTION * free_bytes(model.device)) >> 20, limits.pool_mb)
    fitted = replace(
        limits, batch_size=batch_size, batch_tokens=batch_tokens, cache_tokens=None, pool_mb=pool_mb
    )
    return replace(limits, **{name: size for name, size in vars(fitted).items() if name in unset})


def run(
    model: MultiLoraModel,
    tokenizer: Any,
    listener: socket.socket,
    *,
    name: str,
    limits: Limits,
    access: Access,
    hyper: Hypernetwork | None,
    announce: Callable[[str], object],
) -> None:
    with (
        asyncio.Runner() as loop,  # it closes last, since the engine's thread reports to it
        closing(RequestLog()) as log,
        closing(Service(model, tokenizer, name, limits, access.adapter_dir)) as service,
        closing(Management(service, access.adapter_root, hyper)) as management,
    ):
        loop.run(_try_a_request(service))
        app = log.around(make_app(service, management, access, limits.body_bytes))
        patience = limits.drain_seconds + FAREWELL_SECONDS
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=patience)
        server = _DrainingServer(config, service.drain)
        # uvicorn drains, puts this handler back, and raises the signal again.
        signal.signal(signal.SIGTERM, server.handle_exit)
        host, port = listener.getsockname()[:2]
        with _at_address(listener, host, port):  # two servers that are starting can both bind
            listener.listen(config.backlog)
        announce(f"The model runs on {service.path}")
        if service.graphs_summary:
            announce(f"Captured {service.graphs_summary}")
        announce(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")
        loop.run(server.serve([listener]))


async def _try_a_request(service: Service) -> None:
    """A model that cannot answer should stop the start-up, and not fail each client."""
    body = CompletionBody(model=service.catalog.base_name, prompt=[0], max_tokens=1, temperature=0)
    try:
        _, updates = await service.start(body, asyncio.Event().wait)
        async for _update in updates:
            pass
    except ApiError as error:
        raise Ctx2LoraError(f"cannot serve this model: {error}") from error
