"""The server's limits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    batch_size: int = 64  # requests in a step
    batch_tokens: int = 512  # in a step; a longer prompt is taken in chunks
    cache_tokens: int | None = 16_384  # for all running requests together; None for the engine's
    max_length: int | None = None  # of a prompt with its answer
    queue: int = 192  # requests that may wait beside those that run
    body_bytes: int = 1 << 20
    pool_bytes: int = 1 << 30
