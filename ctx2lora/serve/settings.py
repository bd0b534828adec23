"""The server's limits, and who may do what."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    admin_key: str | None = None  # for the routes that change adapters
    adapter_root: Path | None = None  # from which clients may load
    adapter_dir: Path | None = None  # whose folders are all served
    private_paths: tuple[str, ...] = ()  # others that the server was given, and no client may see


@dataclass(frozen=True)
class Limits:
    """Each field is an option of `ctx2lora serve`. A size of None follows what fits."""

    batch_size: Annotated[int, Option(min=1, help="The most answers in one step.")] = 64
    batch_tokens: Annotated[int, Option(min=1, help="The most tokens in one step.")] = 512
    cache_tokens: Annotated[
        int | None, Option(min=2, help="The tokens that the KV cache holds.")
    ] = 16_384
    pool_mb: Annotated[int, Option(min=1, help="The memory for adapters, in MiB.")] = 1024
    max_length: Annotated[
        int | None,
        Option(min=2, help="The most tokens in a prompt and its answer. Default: what fits."),
    ] = None
    queue: Annotated[int, Option(min=0, help="The most answers that may wait for a place.")] = 192
    body_bytes: Annotated[int, Option(min=1, help="The largest body of a request.")] = 1 << 20
    drain_seconds: Annotated[
        int, Option(min=0, help="The time that requests get to finish after SIGTERM.")
    ] = 300
    logprobs_mode: Annotated[
        Literal["raw", "processed"],
        Option(help="Report the model's raw logprobs, or those after temperature and cutoffs."),
    ] = "raw"
