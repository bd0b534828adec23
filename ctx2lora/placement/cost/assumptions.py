"""What a time rests on, in words, each with the options that change it."""

from ctx2lora.placement.cost.time_model import Costs


def assumptions(costs: Costs, gpus: int, plan_nodes: int) -> list[str]:
    model, expert = costs.model, costs.expert
    per_node = costs.gpus_per_node(gpus, plan_nodes)
    nodes = -(-gpus // per_node)
    size = f"Experts are {expert.hidden} x {expert.intermediate} in {expert.dtype}."
    cluster = (
        f"The {gpus} GPUs are on {nodes} nodes of {per_node}."
        if nodes > 1
        else f"The {gpus} GPUs are on one node."
        if gpus > 1
        else "There is one GPU."
    )
    if costs.is_size_assumed:
        size += " That size is assumed; --model gives the real one."
    if model.nodes is None and plan_nodes == 1 < nodes:
        cluster += " That is taken from their number; --nodes sets it."
    network = f", and {model.network_bandwidth:g} GB/s between nodes" if nodes > 1 else ""
    return [
        "Times are for the MoE layers alone, with nothing overlapped. They are estimates unless "
        "they are marked as measured.",
        size,
        cluster,
        f"A GPU peaks at {model.memory_bandwidth:g} GB/s and {model.tflops:g} TFLOP/s "
        f"(--card {model.card}).",
        f"The kernels are taken to reach {model.memory_share:.0%} and {model.compute_share:.0%} of "
        f"those, in tiles of {model.tile} tokens, after {model.launch:g} µs to launch "
        "(--memory-share, --compute-share, --tile, --launch).",
        f"An exchange is taken to start in {model.latency:g} µs (--latency). It sends "
        f"{model.link_bandwidth:g} GB/s within a node{network}.",
    ]
