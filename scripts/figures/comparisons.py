"""What each figure shows. A figure is a function that gives its charts and tables, in order."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from charts import Chart, Dots
from markdown_tables import cost, number, percent, ratio, span, table
from saved_runs import SavedRuns, Workload

Parts = Iterator[Chart | str]
Models = dict[str, list[str]]  # the runs on each model

PHASES = ("prefill", "decode")
ENGINES = ("llama.cpp", "OpenVINO")
FLOAT_MODELS: Models = {
    "SmolLM2-135M": ["llama-cpp-135m", "openvino-135m"],
    "SmolLM2-1.7B": ["llama-cpp-1.7b", "openvino-1.7b"],
    "Granite 3.1 1B MoE": ["llama-cpp-granite"],
    "OLMo 2 1B": ["llama-cpp-olmo"],
    "Qwen3.5-0.8B, random": ["llama-cpp-qwen3.5"],
    "gpt-oss-20b, 2 random layers": ["llama-cpp-gpt-oss"],
    "Gemma 4 E2B, 10 random layers": ["llama-cpp-gemma-4"],
}
QUANTISED_MODELS: Models = {
    "SmolLM2-1.7B, Q4_0": ["llama-cpp-1.7b-q4_0", "openvino-1.7b-int4"],
    "SmolLM2-1.7B, Q4_K_M": ["llama-cpp-1.7b-q4_k_m"],
    "SmolLM2-1.7B, Q8_0": ["llama-cpp-1.7b-q8_0"],
    "Granite 3.1 1B MoE, Q4_0": ["llama-cpp-granite-q4_0"],
}


def by_batch(runs: SavedRuns, names: list[str]) -> dict[str, dict[str, Workload]]:
    """By batch and phase, with the peers of all these runs. Our own time is the first run's."""
    batches: dict[str, dict[str, Workload]] = defaultdict(dict)
    for workload in (each for name in names for each in runs.workloads(name)):
        phase, batch = workload.name.split()
        first = batches[batch].get(phase, workload)
        batches[batch][phase] = first._replace(ratios=workload.ratios | first.ratios)
    return batches


def against(runs: SavedRuns, models: Models, peers: dict[str, str], name: str, title: str) -> Parts:
    """A row for each model and batch. `peers` has each peer's heading, by its name in the JSON."""
    panels: dict[str, Dots] = defaultdict(dict)
    rows = []
    for model, names in models.items():
        for index, (batch, phases) in enumerate(by_batch(runs, names).items()):
            both = phases.values()
            timed = [peer for peer in peers if all(peer in each.ratios for each in both)]
            for phase, each in phases.items():
                dots = {peers[peer]: [each.ratios[peer]] for peer in timed}
                panels[phase.capitalize()][f"{model}, {batch}"] = dots
            cells = {peer: " / ".join(ratio(each.ratios[peer]) for each in both) for peer in timed}
            ours = " / ".join(number(each.milliseconds) for each in both)
            rows.append(["" if index else model, batch, ours, *(cells.get(p, "") for p in peers)])
    yield Chart(name, title, dict(panels))
    yield table(["Model", "Batch", "Ours, ms", *peers.values()], rows)


def machine(runs: SavedRuns) -> Parts:
    reports = map(runs.report, runs.names())
    facts = [each["machine"] for each in reports if "bfloat16" in each["title"]]
    ours = runs.report("peft")["machine"]
    versions = [f"{name} {ours['versions'][name]}" for name in ("torch", "transformers", "peft")]
    versions += [
        runs.report(f"{n}-135m")["path"].split("; ")[-1] for n in ("llama-cpp", "openvino")
    ]
    versions.append(runs.report("vllm")["title"].split(" in ")[-1].split(",")[0])
    memory = span((each["gigabytes_per_second"] for each in facts), number)
    arithmetic = span((each["gigaflops_per_second"] for each in facts), number)
    yield (
        f"It reached {memory} GB/s and {arithmetic} GFLOP/s in bf16. It has ctx2lora "
        f"{ours['versions']['ctx2lora']}, {', '.join(versions[:-1])} and {versions[-1]}."
    )


def fastest_engine(runs: SavedRuns) -> dict[str, dict[str, list[tuple[float, str]]]]:
    """By model and phase, the ratio and the name of each batch's fastest other engine."""
    return {
        model: {
            phase: [
                min((value, peer) for peer, value in each[phase].ratios.items() if peer in ENGINES)
                for each in by_batch(runs, names).values()
            ]
            for phase in PHASES
        }
        for model, names in (FLOAT_MODELS | QUANTISED_MODELS).items()
    }


def headline_chart(runs: SavedRuns) -> Parts:
    panels: dict[str, Dots] = defaultdict(lambda: defaultdict(dict))
    for model, phases in fastest_engine(runs).items():
        for phase, fastest in phases.items():
            for engine in ENGINES:
                dots = [value for value, peer in fastest if peer == engine]
                panels[phase.capitalize()][model][engine] = dots
    yield Chart(
        "headline",
        "With a different adapter on every row, against the fastest engine that we timed with none",
        {phase: dict(dots) for phase, dots in panels.items()},
        "Its time over ours, on 2 CPU cores. A dot is one batch size. Right of the line, we win.",
    )


def headline_table(runs: SavedRuns) -> Parts:
    fastest = fastest_engine(runs)
    either, alone = "The faster of llama.cpp and OpenVINO", "llama.cpp"
    rows = []
    for peer, label, models in (
        (either, "SmolLM2 in bf16", FLOAT_MODELS),
        (either, "SmolLM2-1.7B in Q4_0", QUANTISED_MODELS),
        (alone, "Granite, OLMo, Qwen3.5, gpt-oss and Gemma in bf16", FLOAT_MODELS),
        (alone, "SmolLM2-1.7B and Granite from other GGUF files", QUANTISED_MODELS),
    ):
        engines = 2 if peer == either else 1  # each has a run of its own
        chosen = [fastest[model] for model, names in models.items() if len(names) == engines]
        spans = (span((v for each in chosen for v, _ in each[p]), ratio) for p in PHASES)
        rows.append([f"{peer}, with no adapter", label, *spans])
    peft = by_batch(runs, ["peft"]).values()
    spans = (span((each[phase].ratios["PEFT"] for each in peft), ratio) for phase in PHASES)
    rows.append(["PEFT", "SmolLM2-135M", *spans])
    in_vllm = span(runs.figures("vllm", "speed over"), ratio)
    rows.append(["vLLM's LoRA kernels, in its CPU build", "SmolLM2-135M", "Not timed", in_vllm])
    yield table(["Our speed over", "Models", "Prefill", "Decode"], rows)


def float_weights(runs: SavedRuns) -> Parts:
    title = "bf16 weights: an adapter on every row, against engines with none"
    yield from against(runs, FLOAT_MODELS, {each: each for each in ENGINES}, "floats", title)
    names = [name for each in FLOAT_MODELS.values() for name in each]
    memory = span((runs.figure(name, "resident memory") for name in names), cost)
    second_turn = percent(runs.figure("llama-cpp-135m", "second turn"))
    yield (
        f"Our process takes {memory} the memory of the weights, the adapters and the cache in use. "
        f"After a first turn of 2,000 tokens, a short second turn starts in {second_turn} of the "
        "first one's time."
    )


def quantised_weights(runs: SavedRuns) -> Parts:
    peers = {each: each for each in ENGINES} | {"ours in floats": "Our own bf16"}
    title = "Quantised weights: an adapter on every row, against engines with none"
    models = QUANTISED_MODELS | {"SmolLM2-1.7B, Q4_0, exact": ["exact-int4"]}
    return against(runs, models, peers, "quantised", title)


def peft(runs: SavedRuns) -> Parts:
    peers = {"PEFT": "PEFT", "no adapter": "transformers"}
    title = "An adapter on every row, against PEFT, and transformers with none"
    yield from against(runs, {"SmolLM2-135M": ["peft"]}, peers, "peft", title)
    moe, encoder = runs.workloads("transformers-moe"), runs.workloads("encoder")

    def over(workloads: list[Workload], peer: str) -> list[float]:
        return [each.ratios[peer] for each in workloads]

    yield (
        "On Granite's MoE with no adapter, transformers takes "
        f"{span(over(moe, 'transformers'), ratio)} our time. Rank-8 adapters on every expert add "
        f"{span((each - 1 for each in over(moe, 'ours with adapters')), percent)} to ours."
    )
    with_adapters = (1 / each - 1 for each in over(encoder, "ours with no adapter"))
    yield (
        f"On the encoder MiniLM with 16 adapters, PEFT takes {span(over(encoder, 'PEFT'), ratio)} "
        f"our time, and transformers with none {span(over(encoder, 'transformers'), ratio)}. The "
        f"adapters add {span(with_adapters, percent)} to ours."
    )


def vllm(runs: SavedRuns) -> Parts:
    dots: Dots = {}
    rows = []
    for size in (1, 8, 32):
        ours, stock, bare = (
            runs.figure("vllm", f"^batch of {size}: {name}")
            for name in ("ms with ctx2lora", "speed over", "time over")
        )
        dots[f"Batch of {size}"] = {"vLLM's kernels": [stock], "No adapters": [1 / bare]}
        rows.append([str(size), number(ours), ratio(stock), ratio(1 / bare)])
    yield Chart("vllm", "A decode step inside vLLM, with our LoRA kernels", {"": dots})
    yield table(["Rows", "Ours, ms", "vLLM's kernels", "No adapters"], rows)


def op_and_phase(run: str, workload: Workload) -> str:
    sizes = workload.parameters
    if run != "moe":
        phase = "decode" if sizes["tokens"] == 1 else "prefill"
        return f"{'LoRA' if run == 'lora' else 'Attention'}, {phase}"
    if sizes["op"] != "experts":
        return {"route": "Routing", "sort": "Sorting"}[sizes["op"]]
    return f"Experts, {'decode' if sizes['tokens'] <= 8 else 'prefill'}"


def ops(runs: SavedRuns) -> Parts:
    groups = defaultdict(list)
    for run in ("lora", "moe", "attention"):
        for workload in runs.workloads(run):
            groups[op_and_phase(run, workload)].append(workload)
    dots: Dots = {}
    rows = []
    for name, workloads in sorted(groups.items()):
        fastest = [min(each.ratios.values()) for each in workloads]
        dots[name] = {"A workload": fastest}
        has_products = name not in ("Routing", "Sorting")
        shares = span((each.share_of_roofline for each in workloads), percent)
        rows.append([name, shares if has_products else "", span(fastest, ratio)])
    yield Chart("ops", "Single ops, against the fastest way in stock PyTorch", {"": dots})
    yield table(["Op", "Of the roofline", "The fastest peer"], rows)


def training(runs: SavedRuns) -> Parts:
    rows = []
    for adapters, batch in (8, "2x128"), (32, "1x32"):
        ours, theirs, over_one = (
            runs.figure("train", f"^{adapters} adapters, {batch} each: {name}")
            for name in ("ms a step", "PEFT", "over one adapter")
        )
        rows.append([str(adapters), batch, number(ours / 1000), ratio(theirs), cost(over_one)])
    yield table(["Adapters", "Batch of each", "Ours, s", "PEFT", "Cost over one adapter"], rows)


def serving(runs: SavedRuns) -> Parts:
    def of_server(pattern: str) -> float:
        return runs.figure("serve", pattern)

    def percentiles(pattern: str) -> str:
        return " / ".join(number(of_server(f"{pattern}.*p{each}$")) for each in (50, 99))

    loading = (number(runs.figure("adapters", each)) for each in ("ms to load", "ms for PEFT"))
    rows = [
        ["Tokens a second", number(of_server("^tokens a second"))],
        ["Speed over PEFT's mixed batch", ratio(of_server("over PEFT"))],
        ["Speed over `Engine.generate`", ratio(of_server("over the engine"))],
        ["Speed with 1,000 adapters in a folder, over 32 loaded", ratio(of_server("in a folder"))],
        ["Speed with a JSON schema, over none", ratio(of_server("a schema"))],
        ["Speed with a seed, over none", ratio(of_server("a seed"))],
        ["At half load, ms to the first token (p50 / p99)", percentiles("first token")],
        ["At half load, ms between tokens (p50 / p99)", percentiles("between")],
        ["ms to load an adapter (ours / PEFT's)", " / ".join(loading)],
    ]
    yield table(["Figure", "Measured"], rows)


def placement(runs: SavedRuns) -> Parts:
    cases = {
        "Granite's 32 experts, from tokens": "^Granite, .*",
        "The same, from each step's counts": "^Granite's counts.*",
        "64 tokens of Qwen3-30B-A3B, 128 experts": r"route\.csv, one half.*",
        "256 experts, on a changed workload": "each on the other, even split.*",
        "The same, with `lp` on 16 or 32 GPUs": "best split, (16|32) GPUs.*",
        "The same, with `lp` on 48 to 144 GPUs": "best split, (48|72|144) GPUs.*",
    }
    removed = {n: runs.figures("placement", f"{p}: excess removed") for n, p in cases.items()}
    dots = {n.replace("`", ""): {"A cluster": [100 * x for x in xs]} for n, xs in removed.items()}
    title = "Our plan against EPLB's, on routing that neither has seen"
    yield Chart("placement", title, {"": dots}, "The share of excess load that we remove", False)
    yield table(["Routing", "Excess removed"], ([n, span(v, percent)] for n, v in removed.items()))

    def spanned(pattern: str, form: Callable[[float], str]) -> str:
        return span(runs.figures("placement", pattern), form)

    yield (
        "Less load is not always less time. By our estimate for an H100, at 4 to 1,024 tokens for "
        f"each GPU, a default plan takes {spanned('the default plan', cost)} the time of EPLB's. "
        f"With `--objective time`, it takes {spanned('--objective time', cost)} the time of the "
        "better of EPLB's and the contiguous layout."
    )
    yield (
        "Given this CPU's rates, the estimate's worst error against `--measure` is "
        f"{spanned('worst error', percent)}, by batch size. `--measure` in turn gives "
        f"{spanned('against a replay.*: ratio$', cost)} the time of a replay on two ranks, which "
        "compete for memory. Planning 75 layers of 256 experts takes "
        f"{spanned('75 x 256.*counts', number)} seconds from counts, and "
        f"{spanned('75 x 256.*covariance', number)} seconds from tokens."
    )


def documents(runs: SavedRuns) -> Parts:
    ways = {
        "own adapter": "Its own adapter",
        "no adapter": "No adapter",
        "another adapter": "Another paragraph's adapter",
        "in the prompt": "The text in the prompt",
    }
    ordered = sorted((runs.figure("distill", f"^{key}: recall"), way) for key, way in ways.items())
    yield table(["Answered with", "Recall"], ([way, f"{recall:.2f}"] for recall, way in ordered))
    gap = percent(runs.figure("distill", "part of the gap"))
    interval = span(runs.figures("distill", "95% interval"), percent)
    yield (
        f"The adapter brings {gap} of the prompt's gain, with a 95% interval of {interval}. Of the "
        "general questions that the model got right, "
        f"{percent(runs.figure('distill', 'stay right'))} stay right. The 8 paragraphs take "
        f"{number(runs.figure('distill', '^minutes'))} minutes, and PEFT's training step takes "
        f"{ratio(runs.figure('distill', 'PEFT'))} ours."
    )
    making, with_adapter, in_prompt = (
        runs.figure("doc", f"^1,000 tokens: {name}")
        for name in ("seconds", "ms to .* adapter", "ms to .* prompt")
    )
    yield (
        f"The demonstration hypernetwork, which runs 2 of the model's 30 layers, reads 1,000 "
        f"tokens in {number(1000 * making)} ms. A first token then takes {number(with_adapter)} "
        f"ms, against {number(in_prompt)} ms with the document in the prompt."
    )


def host(runs: SavedRuns) -> Parts:
    few, many = (span(runs.figures("host", f"for {rows} rows"), number) for rows in (32, 256))
    yield (
        f"On the CPU above, the host's work for a GPU step of 32 layers takes {few} ms at 32 rows "
        f"and {many} ms at 256, without the launches. It overlaps the GPU's previous step."
    )


FIGURES: dict[str, Callable[[SavedRuns], Parts]] = {
    each.__name__.replace("_", "-"): each
    for each in (
        *(machine, headline_chart, headline_table, float_weights, quantised_weights, peft, vllm),
        *(ops, training, serving, placement, documents, host),
    )
}
