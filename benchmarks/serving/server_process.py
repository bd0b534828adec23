"""A server in a process of its own on loopback, and a plain client for it."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ctx2lora.errors import Ctx2LoraError

TIMEOUT_SECONDS = 600


class Server:
    def __init__(self, process: "subprocess.Popen[bytes]", port: int, log: Path) -> None:
        self.process, self.port, self.log = process, port, log

    @contextmanager
    def open(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        """Leaving the block hangs up."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT_SECONDS)) as link:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            link.request(
                "GET" if body is None else "POST", path, data, {"Content-Type": "application/json"}
            )
            with link.getresponse() as response:
                yield response

    def call(self, path: str, body: Any = None) -> tuple[int, Any]:
        with self.open(path, body) as response:
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()

    def metric(self, name: str) -> float:
        match = re.search(rf"^{re.escape(name)} (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        return float(match[1]) if match else 0.0


@contextmanager
def serving(arguments: Sequence[object]) -> Iterator[Server]:
    command = [sys.executable, "-P", "-m", "ctx2lora", "serve", *map(str, arguments), "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"Serving on \S+:(\d+)\n", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise Ctx2LoraError(f"the server did not start: {Path(log.name).read_text()}")
                time.sleep(0.1)
            yield Server(process, int(found[1]), Path(log.name))
        finally:
            process.kill()
