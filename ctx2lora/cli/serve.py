"""`ctx2lora serve`."""

from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.console import notice
from ctx2lora.cli.loading import LoadOptions, load_base, with_adapters
from ctx2lora.cli.option_groups import with_groups
from ctx2lora.cli.options import MODEL_HELP, AdaptersOption, is_given, parse_adapters
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.serve.settings import Access, Limits


@with_groups
def serve(
    *,
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    adapter: AdaptersOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes any free one.")
    ] = 8000,
    name: Annotated[
        str | None,
        typer.Option(help="The name that clients use for the base model. Default: MODEL."),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar="CTX2LORA_API_KEY", help="Require this key on every route but /health."
        ),
    ] = None,
    admin_key: Annotated[
        str | None,
        typer.Option(
            envvar="CTX2LORA_ADMIN_KEY",
            help="Require this key on the routes that change adapters or the cache.",
        ),
    ] = None,
    adapter_dir: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="Serve each adapter in this directory, under its folder's name.",
        ),
    ] = None,
    adapter_root: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="Let clients load adapters from below this directory.",
        ),
    ] = None,
    hypernetwork: Annotated[
        str | None,
        typer.Option(help="Let clients post documents, which this checkpoint turns into adapters."),
    ] = None,
    limits: Limits,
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
        unset = {option for option in context.params if not is_given(context, option)}
        limits = for_device(limits, base, unset)
        run(
            with_adapters(base, adapters, limits.pool_mb << 20),
            load_tokenizer(base),
            listener,
            name=name,
            limits=limits,
            access=Access(
                api_key, admin_key, adapter_root, adapter_dir, (model, *adapters.values())
            ),
            hyper=hyper,
            announce=notice,
        )
