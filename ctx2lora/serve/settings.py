"""The server's limits, and who may do what."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    admin_key: str | None = None  # for the routes that change adapters
    adapter_root: Path | None = None  # from which clients may load
    adapter_dir: Path | None = None  # whose folders are all served
    private_paths: tuple[str, ...] = ()  # others that the server was given, and no client may see


@dataclass(frozen=True)
class Limits:
    batch_size: int = 64  # requests in a step
    batch_tokens: int = 512  # in a step; a longer prompt is taken in chunks
    cache_tokens: int | None = 16_384  # for all running requests; None follows the free memory
    max_length: int | None = None  # of a prompt with its answer
    queue: int = 192  # requests that may wait beside those that run
    body_bytes: int = 1 << 20
    pool_bytes: int = 1 << 30
