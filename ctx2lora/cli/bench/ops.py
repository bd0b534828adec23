"""The benchmarks of single ops, which take the user's shapes and kernels."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.bench.options import Harness, PeerOptions, RoundsOption, sweep_option, swept
from ctx2lora.cli.option_groups import with_groups
from ctx2lora.cli.options import ActivationsOption

MOST_RANK, MOST_ROWS = 512, 1 << 16


class WeightFormat(StrEnum):
    int4 = "int4"
    int8 = "int8"
    q4_k = "q4_k"
    q6_k = "q6_k"
    gptq = "gptq"
    nf4 = "nf4"
    mxfp4 = "mxfp4"
    fp8 = "fp8"


class Spread(StrEnum):
    distinct = "distinct"
    zipf = "zipf"
    identical = "identical"


FormatOption = Annotated[
    WeightFormat | None,
    typer.Option(case_sensitive=False, help="Quantise our base weights in this format."),
]
ModelOption = Annotated[str | None, typer.Option(help="Take the shapes from this model's config.")]
BackwardOption = Annotated[
    bool, typer.Option("--backward", help="Time a forward and a backward pass, as in training.")
]


@with_groups
def lora(
    peers: PeerOptions,
    harness: Harness,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="A layer as INPUTSxOUTPUTS, or smollm2-attention, smollm2-up, "
            "mistral-attention, mistral-up or mistral-down. Default: all five.",
        ),
    ] = None,
    model: ModelOption = None,
    rank: Annotated[
        list[str] | None,
        sweep_option("The adapters' rank. Default: 16, or 64 for Mistral's shapes."),
    ] = None,
    rows: Annotated[
        list[str] | None, sweep_option("The rows in a batch. Default: 1 and 32.")
    ] = None,
    tokens: Annotated[
        list[str] | None, sweep_option("The tokens in each row. Default: 1 and 16.")
    ] = None,
    adapters: Annotated[
        list[str] | None, sweep_option("The number of adapters. Default: one for each row.")
    ] = None,
    spread: Annotated[
        list[Spread] | None,
        typer.Option(help="How rows choose their adapters. Default: all three ways."),
    ] = None,
    quantize: FormatOption = None,
    activations: ActivationsOption = None,
    lowra: Annotated[
        Path | None, typer.Option(help="A subset of LoWRA-Bench, in place of random weights.")
    ] = None,
    delta_only: Annotated[
        bool, typer.Option("--delta-only", help="Leave out the base product.")
    ] = False,
    backward: BackwardOption = False,
    rounds: RoundsOption = 7,
) -> None:
    """Time a linear layer with an adapter on each row."""
    if lowra and any([shape, model, rank, rows, tokens, adapters, spread, quantize, activations]):
        raise typer.BadParameter("--lowra brings its own shapes and weights")
    if delta_only and quantize:
        raise typer.BadParameter("--delta-only has no base weights to --quantize")
    if backward and any([lowra, delta_only, activations, peers.peer, harness.profile]):
        raise typer.BadParameter(
            "--backward takes none of --lowra, --delta-only, --activations, --peer and --profile"
        )
    sizes = (
        swept("--rank", rank, most=MOST_RANK),
        swept("--rows", rows, most=MOST_ROWS),
        swept("--tokens", tokens),
        swept("--adapters", adapters, most=MOST_ROWS),
    )
    from ctx2lora.bench.harness.quantization import Quantization
    from ctx2lora.bench.ops import lora as on_shapes, lowra as on_subset

    if lowra:
        measure = partial(on_subset.run, lowra, delta_only)
    else:
        sweep = on_shapes.Sweep(shape or [], model, *sizes, spread or [])
        quantization = Quantization(quantize, bool(activations))
        measure = partial(on_shapes.run, sweep, quantization, delta_only, backward)
    harness.run(measure, rounds, peers)


@with_groups
def moe(
    peers: PeerOptions,
    harness: Harness,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="A layer as EXPERTSxTOP_KxHIDDENxWIDTH, or granite, qwen3-30b-a3b or "
            "qwen3-235b-a22b. Default: the first two.",
        ),
    ] = None,
    model: ModelOption = None,
    tokens: Annotated[
        list[str] | None, sweep_option("The tokens in a batch. Default: 1, 8 and 128.")
    ] = None,
    adapters: Annotated[
        list[str] | None,
        sweep_option(
            "Put this many adapters on the experts, which the tokens take in turns. "
            "Default: none, or 8 with --rank."
        ),
    ] = None,
    rank: Annotated[list[str] | None, sweep_option("The adapters' rank. Default: 16.")] = None,
    trace: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Take the routing from this trace. Repeatable."),
    ] = None,
    phase: Annotated[
        str | None,
        typer.Option(help="The trace's tokens to use: prefill or decode. Default: decode."),
    ] = None,
    quantize: FormatOption = None,
    activations: ActivationsOption = None,
    backward: BackwardOption = False,
    rounds: RoundsOption = 7,
) -> None:
    """Time the routing, the sorting and the experts of one MoE layer."""
    if phase and not trace:
        raise typer.BadParameter("--phase needs --trace")
    if backward and any([activations, peers.peer, harness.profile]):
        raise typer.BadParameter("--backward takes none of --activations, --peer and --profile")
    counts = swept("--tokens", tokens)
    lora = swept("--adapters", adapters, most=MOST_ROWS), swept("--rank", rank, most=MOST_RANK)
    from ctx2lora.bench.harness.quantization import Quantization
    from ctx2lora.bench.ops.moe import Sweep, run

    sweep = Sweep(shape or [], model, counts, trace or [], phase, *lora, backward)
    harness.run(partial(run, sweep, Quantization(quantize, bool(activations))), rounds, peers)


@with_groups
def attention(
    peers: PeerOptions,
    harness: Harness,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="A layer as HEADSxKEY_HEADSxHEAD_DIM, or smollm2 or llama-8b. Default: both.",
        ),
    ] = None,
    model: ModelOption = None,
    rows: Annotated[list[str] | None, sweep_option("The sequences in a batch.")] = None,
    tokens: Annotated[
        list[str] | None, sweep_option("The new tokens in each sequence; 1 is decode.")
    ] = None,
    context: Annotated[
        list[str] | None, sweep_option("The cached tokens before the new ones.")
    ] = None,
    window: Annotated[
        int, typer.Option(min=0, max=1 << 30, help="The keys that a token sees; 0 for all.")
    ] = 0,
    rounds: RoundsOption = 7,
) -> None:
    """Time causal attention on a paged cache."""
    sizes = swept("--rows", rows), swept("--tokens", tokens), swept("--context", context, least=0)
    from ctx2lora.bench.ops.attention import Sweep, run

    harness.run(partial(run, Sweep(shape or [], model, *sizes, window)), rounds, peers)
