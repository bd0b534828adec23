"""Starting the server, and stopping it once its requests are done."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import uvicorn

from ctx2lora.engine.text import TextGenerator
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.hypernet.hypernetwork import Hypernetwork
from ctx2lora.serve.app import make_app
from ctx2lora.serve.management import Management
from ctx2lora.serve.protocol import Completion
from ctx2lora.serve.service import Service
from ctx2lora.serve.settings import Limits


def bind(host: str, port: int) -> socket.socket:
    """Done before the model is loaded, so that a port in use shows at once."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise Ctx2LoraError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def run(
    generator: TextGenerator,
    listener: socket.socket,
    *,
    name: str,
    limits: Limits,
    api_key: str | None,
    adapter_root: Path | None,
    hyper: Hypernetwork | None,
    drain_seconds: int,
    announce: Callable[[str], object],
) -> None:
    with closing(Service(generator, name, limits)) as service:
        asyncio.run(_try_a_request(service))
        app = make_app(
            service, Management(service, adapter_root, hyper), api_key, limits.body_bytes
        )
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=drain_seconds)
        server = uvicorn.Server(config)
        # uvicorn drains, puts this handler back, and raises the signal again.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        announce(f"Running {service.path}")
        announce(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run([listener])


async def _try_a_request(service: Service) -> None:
    body = Completion(model=service.base_name, prompt=[0], max_tokens=1, temperature=0)
    async for update in (await service.start(body, asyncio.Event().wait)).updates:
        if update.finish == "error":
            raise Ctx2LoraError(f"cannot serve this model: {update.text}")
