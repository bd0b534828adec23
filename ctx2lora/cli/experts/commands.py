"""The `experts` commands: record routing, and report on, plan, score and replay layouts."""

import json
import os
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from ctx2lora.cli.console import activity, as_text, notice, print_json
from ctx2lora.cli.experts import options as shared
from ctx2lora.cli.experts.options import Dispatch
from ctx2lora.cli.experts.output import (
    print_assumptions,
    print_plan,
    print_replay,
    print_report,
    print_scores,
    print_scores_as_json,
    print_times,
)
from ctx2lora.cli.loading import LoadOptions, load_base
from ctx2lora.cli.option_groups import with_groups
from ctx2lora.cli.options import MODEL_HELP, Dtype, JsonOption, is_given, start_torch
from ctx2lora.errors import Ctx2LoraError, require_choice

app = typer.Typer(help="Profile and plan where MoE experts sit on GPUs.")

BASELINES = "contiguous, round-robin, remap, duplicate, eplb or eplb-hierarchical"
StatedGpus = Annotated[
    int | None, typer.Option(min=1, help="The number of GPUs, if no plan's file states it.")
]
StatedNodes = Annotated[
    int | None, typer.Option(min=1, help="The number of nodes, if no plan's file states it.")
]


@app.command()
@with_groups
def record(
    *,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompts: Annotated[
        Path,
        typer.Option(
            help="A text with one prompt a line, a table with the column prompt, or an index"
            " into shards of tokens."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .tar.gz or the folder to write.")
    ],
    decode_steps: Annotated[
        int, typer.Option(min=0, help="The tokens to generate for each prompt.")
    ] = 64,
    batch_size: Annotated[int, typer.Option(min=1, help="The prompts in a batch.")] = 8,
    limit: Annotated[int | None, typer.Option(min=1, help="Record only this many prompts.")] = None,
    max_prompt_tokens: Annotated[
        int | None, typer.Option(min=1, help="Cut longer prompts to this length.")
    ] = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template.")] = True,
    shard_tokenizer: Annotated[
        str, typer.Option(help="The tokenizer that token shards were made with.")
    ] = "openai-community/gpt2",
    load: LoadOptions,
    as_json: JsonOption = False,
) -> None:
    """Record which experts a model chooses on your prompts."""
    from ctx2lora.placement.traces.prompt_sets import read_prompt_set

    if not prompts.is_fifo():  # a pipe can be read only once
        next(read_prompt_set(prompts), None)  # a wrong file shows before the model is loaded
    loaded, _ = load_base(model, None, load)
    from ctx2lora import patch, placement
    from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer

    patch(loaded)
    with activity() as show:
        count = placement.record(
            loaded,
            load_tokenizer(model),
            prompts,
            output,
            decode_steps=decode_steps,
            batch_size=batch_size,
            limit=limit,
            max_prompt_tokens=max_prompt_tokens,
            chat=chat,
            shard_tokenizer=shard_tokenizer,
            progress=show,
        )
    result = {"requests": count, "output": str(output)}
    print(json.dumps(result) if as_json else as_text(f"Wrote {output}. Requests: {count}."))


@app.command()
@with_groups
def report(
    *,
    context: typer.Context,
    traces: shared.Traces,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, help="The expert-parallel size. Default: that of --current, or 8."),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option("--html", "-o", help="Write the report as a web page to this file."),
    ] = None,
    test: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Score on this trace, not on a held-out quarter."),
    ] = None,
    layout: shared.LayoutOptions,
    reading: shared.TraceOptions,
    timing: shared.TimeOptions,
    measuring: shared.MeasureOptions,
    as_json: JsonOption = False,
) -> None:
    """Say from which batch size rebalancing pays."""
    from ctx2lora import placement

    if html is not None:
        shared.check_output(html, [*traces, *(test or [])])
    trace, keywords = layout.read(traces, gpus, reading, timing)
    keywords["groups"] = shared.groups_for(context, trace, keywords["nodes"])
    if not is_given(context, "batch_size"):
        del keywords["batch_size"]  # the verdict then chooses its own sizes
    other = reading.read(test, trace.experts) if test else None
    keywords |= {"measure": measuring.measure, "device": measuring.checked_device()}
    with measuring.activity() as show:
        found = placement.report(trace, **keywords, test=other, html=html, progress=show)
    if as_json:
        print(json.dumps(found))
    else:
        print_report(found)


@app.command()
@with_groups
def plan(
    *,
    context: typer.Context,
    traces: shared.Traces,
    gpus: Annotated[int, typer.Option(min=1, help="The expert-parallel size.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    file_format: Annotated[
        str,
        typer.Option(
            "--format",
            help="The file's format: ctx2lora, sglang, tensorrt-llm, vllm or vllm-ascend.",
        ),
    ] = "ctx2lora",
    method: Annotated[
        str, typer.Option(help=f"Our planner, or a baseline: {BASELINES}.")
    ] = "ctx2lora",
    layout: shared.LayoutOptions,
    reading: shared.TraceOptions,
    timing: shared.TimeOptions,
    as_json: JsonOption = False,
) -> None:
    """Plan where the experts sit, for us or for an engine."""
    from ctx2lora import placement
    from ctx2lora.placement.plans.plan_files import WRITERS
    from ctx2lora.placement.plans.planning import GROUP_KEEPERS, METHODS
    from ctx2lora.placement.plans.scoring import spare_slots_cost
    from ctx2lora.placement.reports.verdict import WORTH_SAVING

    require_choice("--format", file_format, WRITERS)
    require_choice("--method", method, METHODS)
    shared.check_output(output, traces)
    trace, keywords = layout.read(traces, gpus, reading, timing)
    if method in GROUP_KEEPERS:
        keywords["groups"] = shared.groups_for(context, trace, keywords["nodes"])
    with activity() as show:
        show("Planning")
        made = placement.plan(trace, **keywords, method=method)
    made.save(output, file_format)
    if (share := spare_slots_cost(made, trace)) >= WORTH_SAVING:
        notice(
            f"At this batch size, the contiguous layout with no spare slots takes an estimated "
            f"{share:.0%} less time than this plan, which has more to read. Leave out --slots."
        )
    print_plan(made, trace, keywords["current"], output, file_format, layout.dispatch, as_json)


@app.command()
@with_groups
def score(
    *,
    context: typer.Context,
    traces: shared.Traces,
    plan: Annotated[
        list[str],
        typer.Option(
            metavar="TEXT", help=f"A file in any format, or a baseline: {BASELINES}. Repeatable."
        ),
    ],
    train: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="Make the baselines from this trace. Default: the scored one."
        ),
    ] = None,
    held_out: Annotated[
        bool,
        typer.Option(
            "--held-out/--in-sample", help="Leave out the requests that the plans were made from."
        ),
    ] = True,
    by_label: Annotated[
        bool, typer.Option("--by-label", help="Fill each batch with requests of one label.")
    ] = False,
    gpus: StatedGpus = None,
    slots: Annotated[
        int | None,
        typer.Option(
            min=1, help="The slots of the baselines. Default: those of the first plan's file."
        ),
    ] = None,
    nodes: StatedNodes = None,
    groups: shared.Groups = 1,
    batch_size: shared.BatchSize = 32,
    dispatch: shared.DispatchOption = Dispatch.even,
    phase: shared.PhaseOption = None,
    reading: shared.TraceOptions,
    timing: shared.TimeOptions,
    measuring: shared.MeasureOptions,
    as_json: JsonOption = False,
) -> None:
    """Compare plans' imbalance and estimated time on a trace."""
    from ctx2lora.placement import Plan
    from ctx2lora.placement.cost.assumptions import assumptions
    from ctx2lora.placement.cost.time_model import unit_costs
    from ctx2lora.placement.plans import planning, scoring
    from ctx2lora.placement.traces.trace import checked_phase

    time_model, device = timing.model(nodes), measuring.checked_device()
    paths = [name for name in plan if name not in planning.BASELINES]
    files = {name: Plan.load(name, gpus=gpus, nodes=nodes) for name in paths}
    if (first := next(iter(files.values()), None)) is not None:
        # An engine's file does not state the nodes, so it gets those of the others.
        nodes = max(each.nodes for each in files.values())
        for name in paths:
            if files[name].origin is None and files[name].nodes == 1 < nodes:
                files[name] = Plan.load(name, gpus=gpus, nodes=nodes)
        gpus, slots = first.gpus, slots or first.slots
    if gpus is None:
        raise Ctx2LoraError("baselines need --gpus")
    known = reading.read(train or traces, first.experts if first else None)
    trace = reading.read(traces, known.experts) if train else known
    chosen, costs = checked_phase(trace, phase), unit_costs(time_model, trace)
    groups = shared.groups_for(context, trace, nodes or 1)
    with measuring.activity() as show:
        show("Scoring")
        plans = {
            name: files.get(name)
            or planning.plan_baseline(name, known, gpus, slots, nodes or 1, groups, chosen)
            for name in plan
        }
        scoring_set = scoring.compare(plans, trace, chosen, held_out)
        scored = scoring.scores(scoring_set, batch_size, dispatch, costs, by_label)
        by_plan = (assumptions(costs, each.gpus, each.nodes) for each in plans.values())
        meter, assumed = None, [*dict.fromkeys(chain(*zip(*by_plan, strict=True)))]
        if device is not None:
            from ctx2lora.placement.plans.measuring import Meter

            meter = Meter(scoring_set.plans, scoring_set.trace, dispatch, costs, device, show)
            assumed.insert(0, meter.note)
        steps = scoring.usual_steps(chosen, batch_size)
        by_size = scoring.by_batch_size(scoring_set, steps, dispatch, costs, by_label, meter)
    scores = {
        name: asdict(each) | {"slots": plans[name].slots} for name, (each, _) in scored.items()
    }
    if as_json:
        print_scores_as_json(scores, by_size, meter.description if meter else None)
    else:
        print_scores(scores, scoring_set.basis)
        print_times(by_size, len(trace.layers))
        print_assumptions(assumed)


@app.command()
@with_groups
def replay(
    *,
    context: typer.Context,
    traces: shared.Traces,
    plan: Annotated[Path, typer.Option(help="The plan's file, in any format.")],
    nodes: StatedNodes = None,
    batch_size: shared.BatchSize = 32,
    dispatch: shared.DispatchOption = Dispatch.even,
    phase: shared.PhaseOption = None,
    batches: Annotated[int, typer.Option(min=1, help="The number of batches to run.")] = 8,
    hidden: Annotated[
        int, typer.Option(min=1, help="The model's width, unless --model or the trace gives it.")
    ] = 1024,
    intermediate: Annotated[
        int, typer.Option(min=1, help="An expert's width, unless --model or the trace gives it.")
    ] = 512,
    dtype: Annotated[Dtype, typer.Option(help="The dtype of the random experts.")] = Dtype.bfloat16,
    device: Annotated[
        str | None, typer.Option(help="Either cpu or cuda. Default: cuda if there is a GPU.")
    ] = None,
    reading: shared.TraceOptions,
    as_json: JsonOption = False,
) -> None:
    """Time a trace under a plan, with a process for each GPU.

    Start it as: torchrun --nproc-per-node GPUS -m ctx2lora experts replay ...
    """
    from ctx2lora import placement

    ranks = os.environ.get("WORLD_SIZE")
    is_first = os.environ.get("RANK", "0") == "0"
    loaded = placement.Plan.load(plan, gpus=int(ranks) if ranks else None, nodes=nodes)
    trace = reading.read(traces, loaded.experts)
    if not is_given(context, "hidden"):
        hidden = trace.expert_size.hidden or hidden
    if not is_given(context, "intermediate"):
        intermediate = trace.expert_size.intermediate or intermediate
    if device is not None:
        start_torch(device)
    with activity() as show:
        result = placement.replay(
            loaded,
            trace,
            batch_size=batch_size,
            dispatch=dispatch,
            phase=phase,
            batches=batches,
            hidden=hidden,
            intermediate=intermediate,
            dtype=dtype.resolve(),
            device=device,
            progress=show if is_first else None,
        )
    if is_first and as_json:
        print_json(result)
    elif is_first:
        print_replay(result)
