"""`ctx2lora serve`."""

from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.console import notice
from ctx2lora.cli.loading import LoadOptions, load_base, with_adapters
from ctx2lora.cli.option_groups import with_groups
from ctx2lora.cli.options import MODEL_HELP, AdaptersOption, parse_adapters
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.serve.settings import Access, Limits

POOL_MB = Limits.pool_bytes >> 20


@with_groups
def serve(
    *,
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    adapter: AdaptersOption = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="Of the base model. Default: MODEL.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="CTX2LORA_API_KEY", help="Guards all but /health.")
    ] = None,
    admin_key: Annotated[
        str | None,
        typer.Option(envvar="CTX2LORA_ADMIN_KEY", help="Guards the routes that change adapters."),
    ] = None,
    adapter_dir: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Serve each folder in it, under its name."),
    ] = None,
    adapter_root: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Let clients load adapters from below it."),
    ] = None,
    hypernetwork: Annotated[str | None, typer.Option(help="Let clients post documents.")] = None,
    pool_mb: Annotated[int, typer.Option(min=1, help="MiB for adapters.")] = POOL_MB,
    cache_tokens: Annotated[
        int | None, typer.Option(min=2, help="Of the key-value cache.")
    ] = Limits.cache_tokens,
    batch_size: Annotated[int, typer.Option(min=1, help="Requests a step.")] = Limits.batch_size,
    batch_tokens: Annotated[int, typer.Option(min=1, help="Tokens a step.")] = Limits.batch_tokens,
    max_length: Annotated[
        int | None, typer.Option(min=2, help="Of prompt and answer. Default: what fits.")
    ] = None,
    queue: Annotated[int, typer.Option(min=0, help="Requests that may wait.")] = Limits.queue,
    body_bytes: Annotated[int, typer.Option(min=1, help="Of a request.")] = Limits.body_bytes,
    drain_seconds: Annotated[int, typer.Option(min=0, help="To finish after SIGTERM.")] = 300,
    load: LoadOptions,
) -> None:
    """Serve a model and its adapters behind OpenAI's API.

    On a GPU, the pool, the cache and the batch follow the free memory unless they are given.
    """
    adapters, name = parse_adapters(adapter or []), name or model
    if name in adapters:
        raise Ctx2LoraError(f"{name!r} names both the base model and an adapter")
    if "" in (api_key, admin_key):
        raise Ctx2LoraError(f"the {'API' if api_key == '' else 'admin'} key is empty")
    try:
        from ctx2lora.serve.server import bind, for_device, run
    except ModuleNotFoundError as error:
        raise Ctx2LoraError(f"serving needs {error.name}; install ctx2lora[serve]") from error
    from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer

    with bind(host, port) as listener:
        base, hyper = load_base(model, hypernetwork, load)
        limits = Limits(
            batch_size=batch_size,
            batch_tokens=batch_tokens,
            cache_tokens=cache_tokens,
            max_length=max_length,
            queue=queue,
            body_bytes=body_bytes,
            pool_bytes=pool_mb << 20,
        )
        sources = {name: context.get_parameter_source(name) for name in context.params}
        unset = {name for name, source in sources.items() if source and source.name == "DEFAULT"}
        limits = for_device(limits, base, unset)
        run(
            with_adapters(base, adapters, limits.pool_bytes),
            load_tokenizer(base),
            listener,
            name=name,
            limits=limits,
            access=Access(
                api_key, admin_key, adapter_root, adapter_dir, (model, *adapters.values())
            ),
            hyper=hyper,
            drain_seconds=drain_seconds,
            announce=notice,
        )
